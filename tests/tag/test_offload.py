"""Tag offload, on a simulated device that matches tags."""

from collections import Counter
from functools import partial

import pytest

import pyucp
from pyucp.tag.match import PostedQueue
from pyucp.tag.offload import OffloadedQueue, OffloadMoved
from pyucp.testing import MatchingError, SimulatedBackend, SimulatedDevice, Simulation, TagMatchingMachine, explore
from pyucp.tracing.trace import ProtocolChosen
from pyucp.transports.simulated.tag_list import SimulatedTagList

CONFIG = {"TM_THRESH": "8", "TM_FORCE_THRESH": "500", "RNDV_THRESH": "3000"}
SEEN = Counter()


def devices(size=2):
    return [SimulatedDevice(tag_list_size=size, segment_size=1024)]


def connected(sim):
    sender, receiver = sim.create_worker(), sim.create_worker()
    endpoint = sender.connect(receiver.address)
    endpoint.ready().wait()
    return endpoint, receiver


def steps(sim):
    return [event.step for event in sim.events if isinstance(event, OffloadMoved)]


def calm(size=2):
    return Simulation(schedule={}, config=CONFIG, devices=devices(size))


@pytest.mark.parametrize(
    ("size", "sync", "protocol", "step"),
    [
        (0, False, "egr/offload/short", "matched"),
        (1000, False, "egr/offload/zcopy", "matched"),
        (100, True, "egrsnc/offload/bcopy", "matched"),
        (5000, False, "tag/rndv/offload_sw", "matched"),
        (2000, False, "egr/multi/", "withdrawn"),
    ],
)
def test_the_device_matches_every_message_that_begins_and_ends_in_one_frame(size, sync, protocol, step):
    sim = calm()
    endpoint, receiver = connected(sim)
    data, buffer = bytes(range(250)) * 20, bytearray(5000)
    info, _ = pyucp.wait_all([receiver.tag_recv(buffer, 7), endpoint.tag_send(data[:size], 7, sync=sync)])
    assert (info.sender_tag, buffer[: info.length]) == (7, data[:size])
    assert steps(sim) == ["posted", step]
    assert next(event for event in sim.events if isinstance(event, ProtocolChosen)).protocol.startswith(protocol)


def test_what_stays_in_software_and_why():
    sim = calm()
    _, receiver = connected(sim)
    receiver.tag_recv(bytearray(7), 1)
    receiver.tag_recv(bytearray(8), 1)
    receiver.tag_recv([bytearray(4), bytearray(4)], 2)
    wildcard = receiver.tag_recv(bytearray(8), 0, mask=0)
    receiver.tag_recv(bytearray(8), 3)
    wildcard.cancel()
    for tag in 4, 5, 6:
        receiver.tag_recv(bytearray(8), tag)
    assert steps(sim) == [
        *("below TM_THRESH", "behind a receive in software", "not contiguous host memory"),
        *("a wildcard", "behind a wildcard", "posted", "posted", "the list is full"),
    ]


def test_a_large_receive_takes_the_earlier_ones_to_the_device_in_order():
    sim = calm(size=3)
    endpoint, receiver = connected(sim)
    receives = [receiver.tag_recv(bytearray(size), 1) for size in (4, 8, 500)]
    for size in 1, 2, 3:
        endpoint.tag_send(bytes(size), 1)
    assert [info.length for info in pyucp.wait_all(receives)] == [1, 2, 3]
    assert steps(sim)[2:] == ["posted"] * 3 + ["matched"] * 3


def until_the_device_has_it(sim, buffer):
    while not any(buffer):
        sim.step()


def test_a_cancel_is_too_late_once_the_device_has_matched():
    sim = calm()
    endpoint, receiver = connected(sim)
    received = receiver.tag_recv(buffer := bytearray(8), 1)
    endpoint.tag_send(b"12345678", 1)
    until_the_device_has_it(sim, buffer)
    assert not received.done
    assert not received.cancel()
    assert receiver.pending_requests() == [received]
    assert received.wait().length == 8


def test_closing_ends_a_receive_that_the_device_has_yet_to_report():
    sim = calm()
    endpoint, receiver = connected(sim)
    received = receiver.tag_recv(buffer := bytearray(8), 1)
    endpoint.tag_send(b"12345678", 1)
    until_the_device_has_it(sim, buffer)
    received.cancel()
    sim.crash(receiver)
    assert received.status == pyucp.Status.CANCELED
    buffer.clear()  # which it could not do while anything held a view


def test_a_message_by_another_lane_races_the_device_and_neither_is_lost():
    def race(sim):
        plain = [SimulatedDevice("plain")]
        receiver = sim.create_worker(devices=devices() + plain)
        endpoint, other = (sim.create_worker(devices=each).connect(receiver.address) for each in (devices(), plain))
        sim.run()
        buffers = bytearray(8), bytearray(8)
        receives = [receiver.tag_recv(buffer, 1) for buffer in buffers]
        endpoint.tag_send(b"a device", 1)
        other.tag_send(b"software", 1)
        pyucp.wait_all(receives)
        return buffers, steps(sim)[2:]

    found = explore(race, config=CONFIG, devices=devices())
    assert found.complete
    assert {tuple(map(bytes, outcome.value[0])) for outcome in found} == {
        (b"a device", b"software"),
        (b"software", b"a device"),
    }
    passed_over = ((b"a device", b"software"), ["withdrawn", "matched"])
    assert passed_over in [outcome.value for outcome in found]


@pytest.mark.parametrize("matching", ["sender", "receiver"])
def test_only_one_side_need_have_such_a_device(matching):
    with Simulation(config=CONFIG) as sim:
        sender, receiver = (
            sim.create_worker(devices=devices() if side == matching else None) for side in ("sender", "receiver")
        )
        endpoint = sender.connect(receiver.address)
        for size in 10, 5000:
            info, _ = pyucp.wait_all([receiver.tag_recv(bytearray(size), 1), endpoint.tag_send(bytes(size), 1)])
            assert info.length == size
        assert (type(receiver._tags.posted) is PostedQueue) == (matching == "sender")


class Offloading(SimulatedBackend):
    """Also lets the network run a little before each receive, which so meets every state of the device."""

    def start(self, seed):
        super().start(seed)
        self._seed = seed

    def recv(self, buffer, tag, mask):
        self._seed, pause = divmod(self._seed * 31 + 7, 4)
        for _ in range(pause):
            self._simulation.step()
        return super().recv(buffer, tag, mask)

    def close(self):
        SEEN.update(steps(self._simulation))
        super().close()


def machine(size=2, **arguments):
    return TagMatchingMachine.against(partial(Offloading, CONFIG, devices=devices(size), **arguments))


@pytest.mark.parametrize("budget", [60, pytest.param(1500, marks=[pytest.mark.slow, pytest.mark.timeout(900)])])
def test_offloaded_matching_agrees_with_the_model(budget):
    SEEN.clear()
    machine().check(max_examples=budget)
    assert {"matched", "withdrawn", "a wildcard", "behind a wildcard", "the list is full"} <= set(SEEN)


def test_and_in_the_unkind_mode():
    machine(size=64, unkind=True).check(max_examples=20)


def test_the_machine_would_notice_a_receive_offloaded_past_a_wildcard(monkeypatch):
    monkeypatch.setattr(OffloadedQueue, "_offload", OffloadedQueue._post)
    with pytest.raises(MatchingError):
        machine().check(max_examples=500)


def test_a_frame_that_the_host_has_not_seen_is_not_overtaken(monkeypatch):
    def program(sim):
        endpoint, receiver = connected(sim)
        endpoint.tag_send(b"first", 1)
        endpoint.tag_send(b"second", 1)
        sim.step()
        return receiver.tag_recv(bytearray(8), 1).wait().length

    def lengths():
        return {outcome.value for outcome in explore(program, config=CONFIG, devices=devices())}

    assert lengths() == {5}
    monkeypatch.setattr(SimulatedTagList, "_unmatched", property(lambda _: 0, lambda *_: None), raising=False)
    assert lengths() == {5, 6}
