"""The request of a tagged receive, and the result that it gives."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Final

import attrs

from pyucp.base.errors import Canceled, InvalidParam, MessageTruncated, UcpError
from pyucp.dt.generic import Generic
from pyucp.dt.iterator import DataIterator, finish
from pyucp.proto.request import Reclaim, Request
from pyucp.proto.stash import Stash
from pyucp.proto.transfer import NO_DATA
from pyucp.tag.match import TAG_MASK_FULL
from pyucp.tag.why import describe_receive, why_unmatched
from pyucp.tracing.trace import MessageMatched
from pyucp.transports.base import OriginWithCaveat

if TYPE_CHECKING:
    from pyucp.tag.receiver import TagReceiver

_new: Final = object.__new__


# The class is not frozen, because one is built for every message and a frozen one costs four times as much to build.
@attrs.define(unsafe_hash=True)
class TagInfo:
    """A message's tag, all 64 bits of it, and its length in bytes."""

    sender_tag: int
    length: int


def checked_tag(value: int, noun: str = "tag") -> int:
    """Give `value` as an int if it fits in 64 unsigned bits, and otherwise raise an error that calls it a `noun`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"a {noun} must be an integer, not {type(value).__name__}") from None
    if not 0 <= number <= TAG_MASK_FULL:
        raise InvalidParam(f"a {noun} must be from 0 to 2**64 - 1, not {number}")
    return number


class TagReceive(Request[TagInfo]):
    """A receive, from its posting until its message is in its buffer.

    It waits in the posted queue until it is `matched`. A message that is all here then ends it by `take`. Any other
    calls `accept` for the buffer, and `end` when the data is in.
    """

    __slots__ = ("_plain_room", "data", "mask", "matched", "number", "receiver", "tag")

    _value: TagInfo
    number: int  # This is its message's place in the order of arrival, in case it has to give that back.

    def __init__(self, receiver: TagReceiver, data: DataIterator, tag: int, mask: int) -> None:
        Request.__init__(self, receiver.engine)
        self.receiver = receiver
        self.data = data
        self.tag = tag
        self.mask = mask
        self.matched = False
        # The result and the size that `take` may simply copy are prepared now, so that less is left for the arrival.
        self._value = _new(TagInfo)  # The match fills in its fields.
        self._plain_room = len(data) if isinstance(data, memoryview) else -1

    def fits(self, length: int) -> bool:
        return length <= len(self.data)

    def accept(self, tag: int, length: int) -> DataIterator | None:
        """Note the match, and give the buffer for the data. If the message does not fit, fail and give None."""
        self.matched, self._value.sender_tag, self._value.length = True, tag, length
        self.number = next(self.receiver.numbers)
        trace = self._engine.trace
        if trace is not None:
            trace.emit(MessageMatched, trace.number(self), tag, length)
        if length <= len(self.data):
            return self.data
        self.end(
            MessageTruncated(
                f"the message with tag {tag:#x} has {length} bytes, and the buffer holds {len(self.data)};"
                " the message is consumed. Probe first to learn its length",
                tag,
                length,
            )
        )
        return None

    def take(self, tag: int, payload: bytes | memoryview) -> None:
        """Receive a message that is all here. Plain memory that is large enough needs only one copy."""
        length = len(payload)
        if length <= self._plain_room:
            info = self._value
            info.sender_tag = tag
            info.length = length
            if (trace := self._engine.trace) is not None:
                trace.emit(MessageMatched, trace.number(self), tag, length)
            self.data[:length] = payload
            self.data = NO_DATA
            self._finish(info, None)
        elif (data := self.accept(tag, length)) is not None:
            data[:length] = payload
            self.end(None)

    def end(self, error: UcpError | None) -> None:
        """Let go of the buffer, and finish the request. Only the first call counts."""
        if not self.done:
            data, self.data = self.data, NO_DATA
            self._finish(self._value, error if isinstance(data, memoryview) else finish(data, error))
        self.receiver.receiving.pop(self, None)

    def _cancel(self) -> bool:
        if self.done or self.matched:
            return False
        self.receiver.posted.remove(self, self.tag, self.mask)
        if self.matched:  # A device has matched it, and had yet to say so.
            return False
        self.end(Canceled(f"the {self._describe()} was canceled"))
        self._engine.driver.settle()
        return True

    def _prepare_to_give_back(self) -> object:
        self._plain_room = -1  # The match then goes through `accept`, which notes the message's place in the order.
        return self.data

    def _give_back(self, buffer: DataIterator | None) -> Reclaim | None:
        if not self.done:
            buffer = self.data
        if buffer is None or buffer is NO_DATA or isinstance(buffer, Generic):
            return None  # What the user's `unpack` has had cannot be read back.
        tag, length = self._value.sender_tag, self._value.length
        return self.receiver.give_back(self, tag, lambda: Stash.copy_of(buffer, length), lambda: self._repost(buffer))

    def _repost(self, buffer: DataIterator) -> None:
        """Become an unmatched receive again, in order to take back the message that was given back."""
        self._reopen()
        self.data, self.matched, self._value = buffer, False, TagInfo(0, 0)

    def _describe(self) -> str:
        return f"{describe_receive(self.tag, self.mask)} on {self._engine.name}"

    def _stage(self) -> str:
        if (arrival := self.receiver.receiving.get(self)) is not None:
            stage = f"matched {arrival}, and waiting for its data, which moves only while the sender makes progress"
            return stage + (arrival.origin.caveat if isinstance(arrival.origin, OriginWithCaveat) else "")
        taken = () if self._engine.trace is None else self._engine.trace.taken
        return why_unmatched(self.tag, self.mask, self.receiver.unexpected.tags, taken)
