"""The reference, on cases worked out from UCP's rules."""

from pyucp.testing import MatchingModel


def test_a_message_takes_the_earliest_receive_exact_or_not():
    model = MatchingModel()
    for receive, tag, mask in ("other", 2, 3), ("wildcard", 9, 0), ("exact", 1, 2**64 - 1):
        assert model.post(receive, tag, mask) is None
    assert [model.arrive(number, 1) for number in range(3)] == ["wildcard", "exact", None]
    assert (model.posted, model.unexpected) == ([("other", 2, 3)], [(2, 1)])


def test_a_receive_takes_the_earliest_message_under_its_mask():
    model = MatchingModel()
    for message, tag in enumerate([0x21, 0x12, 0x13]):
        model.arrive(message, tag)
    assert [model.post("receive", 0x1F, 0xF0) for _ in range(3)] == [1, 2, None]
    assert model.post("any", 0, 0) == 0


def test_probe_removes_only_when_asked():
    model = MatchingModel()
    model.arrive("message", 2**63)
    assert model.probe(0) is None
    assert [model.probe(2**63), model.probe(2**63, remove=True), model.probe(2**63)] == ["message", "message", None]


def test_only_a_waiting_receive_can_be_canceled():
    model = MatchingModel()
    model.post("first", 1)
    model.post("second", 1)
    assert [model.cancel("first"), model.cancel("first")] == [True, False]
    assert model.arrive("message", 1) == "second"
    assert not model.cancel("second")
