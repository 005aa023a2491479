"""These are the checks of a device that matches tags, against the contract in `pyucp/transports/tag_list.py`."""

from typing import Final

from pyucp.testing.conformance.rig import ConformanceError, Node, NotApplicable, Rig, Sender, require
from pyucp.transports.base import Capability, Origin
from pyucp.transports.tag_list import TagList

_TAG: Final = 2**63 + 1
_ID: Final = 2


class _Entry:
    """An entry is a receive that is posted to the device. It records its match among its node's frames, in order."""

    def __init__(self, node: Node, tag: int, size: int) -> None:
        self.tag = tag
        self.view = memoryview(bytearray(size))
        self._node = node

    def on_matched(self, am_id: int, header: bytes, length: int, origin: Origin) -> None:
        self._node.rig.note_call_up("on_matched", self._node)
        self._node.frames.append((am_id, b"%b matched %d: %b" % (header, length, bytes(self.view))))


def _tagged_pair(rig: Rig) -> tuple[Sender, Node, TagList]:
    """Connect two nodes as `Rig.pair` does, and also give the target's tag list."""
    if Capability.TAG_EAGER not in rig.device.capabilities:
        raise NotApplicable("it lacks TAG_EAGER")
    sender, target = rig.pair()
    if target.interface.tag_list is None:
        raise ConformanceError("the device has TAG_EAGER, and its interface no tag_list")
    return sender, target, target.interface.tag_list


def tag_matching(rig: Rig) -> None:
    """A tagged frame takes an entry with its tag, writes to it only if it fits, and is otherwise handled as usual."""
    sender, target, tag_list = _tagged_pair(rig)
    expected = []
    for tag, size, withdrawn, outcome in (
        (_TAG, 5, False, b"head matched 4: data\0"),
        (_TAG, 3, False, b"head matched 4: \0\0\0"),
        (_TAG ^ 1 << 63, 5, False, b"headdata"),
        (_TAG, 5, True, b"headdata"),
    ):
        require(tag_list.post(entry := _Entry(target, tag, size)), "an empty tag list refused an entry")
        require(not withdrawn or tag_list.withdraw(entry), "an entry that nothing had matched could not be withdrawn")
        sender.submit("tag_send", _TAG, _ID, b"head", b"data")
        expected.append((_ID, outcome))
        target.expect(expected)
        waiting = tag != _TAG
        require(tag_list.withdraw(entry) == waiting, f"withdraw did not give {waiting} after {outcome!r}")
    sender.finish()


def tag_order(rig: Rig) -> None:
    """The earliest entry is taken first, and matches and frames are reported in the order in which they came."""
    sender, target, tag_list = _tagged_pair(rig)
    if not (tag_list.post(_Entry(target, _TAG, 1)) and tag_list.post(_Entry(target, _TAG, 2))):
        raise NotApplicable("its list holds one entry")
    sender.submit("tag_send", _TAG, _ID, b"a", b"1")
    sender.send((_ID, b"between"))
    sender.submit("tag_send", _TAG, _ID, b"b", b"2")
    sender.submit("flush")
    sender.finish()
    require(len(target.frames) == 3, "a flush completed before every match had been reported")
    # Behind a frame that waits to be handled, a device may decline to match.
    second = b"b2" if target.frames[2][1] == b"b2" else b"b matched 1: 2\0"
    target.expect([(_ID, b"a matched 1: 1"), (_ID, b"between"), (_ID, second)])


CHECKS: Final = (tag_matching, tag_order)
