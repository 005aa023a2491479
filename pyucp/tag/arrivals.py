"""The forms in which a message arrives: whole, in one frame that is still coming, in fragments, or as an RTS.

Each is matched as soon as its first frame is in, and then knows how to get its data into the receive. A message whose
sender is lost before the rest comes keeps its place in the queue, and fails the receive that takes it. So it is neither
delivered in part nor lost unseen. The same goes for a message for which there was no memory.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Final

import attrs

from pyucp.base.errors import NoMemory, UcpError
from pyucp.dt.iterator import DataIterator
from pyucp.proto.assembly import Assembly
from pyucp.proto.engine import Engine
from pyucp.proto.flow.budget import ENTRY_SIZE, RTS_SIZE, Account
from pyucp.proto.link import Link
from pyucp.proto.request import OnEnd
from pyucp.proto.stash import Stash, allocate
from pyucp.rndv.receiver import Rts
from pyucp.tag.receive import TagReceive
from pyucp.tag.wire import EAGER_ONLY, SYNC_ACK
from pyucp.transports.base import Origin, Placement


@attrs.define
class SyncAck:
    """Tells the sender of a sync message that a receive has taken it."""

    link: Link
    send_id: int

    def send(self) -> None:
        self.link.send_control(SYNC_ACK.am_id, SYNC_ACK.pack(self.send_id, 0))


class Arrival(abc.ABC):
    """A tagged message that has begun to arrive. It waits in the unexpected queue if no receive matches it."""

    __slots__ = ("account", "length", "number", "origin", "tag")

    account: Account  # This pays for the message while it is in the unexpected queue.

    def __init__(self, tag: int, length: int, origin: Origin) -> None:
        self.tag = tag
        self.length = length
        self.origin = origin
        self.number = 0  # This is its place in the order of arrival, once it has been queued.

    @abc.abstractmethod
    def deliver(self, receive: TagReceive) -> None:
        """Consume the message, and end `receive` now or when the data is in."""

    @abc.abstractmethod
    def abandon(self, error: UcpError) -> None:
        """Clean up after an exception has cut `deliver` short: let go of the buffer, and leave no sender waiting."""

    def divert(self, copy: Callable[[], Stash]) -> Stash:
        """Send the data that is still coming to a stash, and give that, because the receive was cancelled.

        `copy` makes a stash of what the receive's buffer has so far.
        """
        raise NotImplementedError(f"the data of {self} is not still coming")

    def held(self) -> int:
        """Give the number of bytes that the message is charged for while it waits."""
        return RTS_SIZE

    def on_dequeued(self) -> None:
        """Stop charging for the message, which a receive or a probe has taken from the unexpected queue."""
        self.account.release(self.held())

    def __str__(self) -> str:
        return f"tag {self.tag:#x} ({self.length} bytes from {self.origin.peer})"


class Whole(Arrival):
    """An eager message that is all here, in a copy of its frame's payload."""

    __slots__ = ("_ack", "_payload")

    def __init__(self, tag: int, payload: bytes, origin: Origin, ack: SyncAck | None = None) -> None:
        Arrival.__init__(self, tag, len(payload), origin)
        self._payload = payload
        self._ack = ack

    def deliver(self, receive: TagReceive) -> None:
        if self._ack is not None:
            self._ack.send()
        receive.take(self.tag, self._payload)

    def held(self) -> int:
        return ENTRY_SIZE + self.length

    def abandon(self, error: UcpError) -> None:
        if self._ack is not None:
            self._ack.link.fail(error)


class Landing(Arrival):
    """A long frame whose header has matched a receive, so that the transport can write the rest into its buffer."""

    __slots__ = ("_engine", "_on_end", "_scattered", "placement")

    def __init__(self, engine: Engine, tag: int, length: int, origin: Origin) -> None:
        Arrival.__init__(self, tag, length, origin)
        self.placement = Placement(EAGER_ONLY.size, None, _nothing)
        self._engine = engine
        self._scattered: DataIterator | None = None  # A buffer that is not plain memory is filled at the end.

    def deliver(self, receive: TagReceive) -> None:
        if (destination := receive.accept(self.tag, self.length)) is None:
            return
        self._on_end: OnEnd = receive.end
        self._engine.depend(self, self.origin)
        if not isinstance(destination, memoryview):
            self._scattered, destination = destination, memoryview(bytearray(self.length))
        self.placement.view, self.placement.on_landed = destination[: self.length], self._on_landed

    def divert(self, copy: Callable[[], Stash]) -> Stash:
        assert self.placement.view is not None
        stash = copy() if self._scattered is None else Stash(self.placement.view)
        self.placement.view, self._scattered, self._on_end = stash.view, None, stash.on_filled
        return stash

    def _on_landed(self) -> None:
        if self._scattered is not None and self.placement.view is not None:
            self._scattered[: self.length] = self.placement.view
        self._end(None)

    def abort(self, error: UcpError) -> None:
        """Fail the receive, because the connection was lost in the middle of the frame."""
        self._end(error)

    def abandon(self, error: UcpError) -> None:
        self._let_go()

    def _end(self, error: UcpError | None) -> None:
        self._let_go()
        self._on_end(error)
        self._engine.undepend(self, self.origin)

    def _let_go(self) -> None:
        self.placement.view, self.placement.on_landed, self._scattered = None, _nothing, None


def _nothing() -> None:
    pass


class Fragmented(Arrival):
    """An eager message in several fragments, of which at least the first is here."""

    __slots__ = ("_ack", "_error", "_on_end", "assembly")

    assembly: Assembly  # The reassembler makes this, and calls `on_end`.

    def __init__(self, tag: int, length: int, origin: Origin, ack: SyncAck | None) -> None:
        super().__init__(tag, length, origin)
        self._ack = ack
        self._on_end: OnEnd | None = None
        self._error: UcpError | None = None

    def deliver(self, receive: TagReceive) -> None:
        if self._ack is not None:
            self._ack.send()
        self._on_end = receive.end
        destination = receive.accept(self.tag, self.length)
        self.assembly.set_destination(destination)
        if self._error is not None or self.assembly.whole:
            self.on_end(self._error)

    def abandon(self, error: UcpError) -> None:
        self.assembly.set_destination(None)
        if self._ack is not None:
            self._ack.link.fail(error)

    def divert(self, copy: Callable[[], Stash]) -> Stash:
        stash = copy()
        self.assembly.move_to(stash.view)
        self._on_end = stash.on_filled
        return stash

    def on_dequeued(self) -> None:
        super().on_dequeued()
        self.assembly.stop_charging()

    def on_end(self, error: UcpError | None) -> None:
        """Note that the message is whole or lost, and end its receive if it has one yet."""
        self._error = error
        if self._on_end is not None:
            self.assembly.set_destination(None)  # This lets go of the user's buffer.
            self._on_end(error)


class RtsArrival(Arrival):
    """A rendezvous message. Only its RTS is here, and the data stays with the sender until a receive matches it."""

    __slots__ = ("_fetch", "_rts")

    def __init__(self, tag: int, rts: Rts, origin: Origin) -> None:
        super().__init__(tag, rts.size, origin)
        self._rts = rts

    def deliver(self, receive: TagReceive) -> None:
        """Start fetching the data into the receive's buffer. If it does not fit, only release the sender, by an ATS."""
        destination = receive.accept(self.tag, self.length)
        if destination is None:
            self._rts.decline()  # Truncation is an error for the receiver alone.
        else:
            self._fetch = self._rts.fetch(destination, receive.end)

    def divert(self, copy: Callable[[], Stash]) -> Stash:
        assert self._fetch is not None
        self._fetch.divert(stash := copy())
        return stash

    def abandon(self, error: UcpError) -> None:
        if self._rts.link is not None:
            self._rts.link.fail(error)


class HeldBack(RtsArrival):
    """An eager message for which its sender sent only an RTS, because this worker had no room for the data.

    Its sender does not expect to wait for a receive. So once there is room, the data is fetched into a stash.
    """

    __slots__ = ("_stash",)

    def __init__(self, tag: int, rts: Rts, origin: Origin) -> None:
        super().__init__(tag, rts, origin)
        self._stash: Stash | None = None

    def fetch_if_room(self) -> bool:
        """Start fetching the data into a stash if the budget has room for it, and say whether it had."""
        if self.account.room_for_data < self.length:
            return False
        self._stash = stash = Stash(allocate(self.length))
        self.account.allowed += self.length  # These bytes cost the sender no credit.
        self.account.add(self.length)
        self._rts.fetch(stash.view, stash.on_filled)
        return True

    def deliver(self, receive: TagReceive) -> None:
        if self._stash is None:
            super().deliver(receive)
        elif (destination := receive.accept(self.tag, self.length)) is not None:
            self._stash.empty_into(destination, receive.end)

    def divert(self, copy: Callable[[], Stash]) -> Stash:
        if self._stash is None:
            return super().divert(copy)
        self._stash.forget_taker()
        return self._stash

    def held(self) -> int:
        return RTS_SIZE + ENTRY_SIZE + (0 if self._stash is None else self.length)

    def on_dequeued(self) -> None:
        self.account.fetches.pop(self.fetch_if_room, None)
        super().on_dequeued()


class GivenBack(Arrival):
    """A message that a receive had matched, and gave back because its task was cancelled."""

    __slots__ = ("repost", "stash")

    def __init__(self, tag: int, stash: Stash, number: int, repost: Callable[[], None]) -> None:
        super().__init__(tag, len(stash.view), _CANCELLED_RECEIVE)
        self.stash = stash
        self.number = number
        self.repost: Callable[[], None] | None = repost  # This holds the old receive's buffer.

    def deliver(self, receive: TagReceive) -> None:
        self.repost = None
        if (destination := receive.accept(self.tag, self.length)) is not None:
            self.stash.empty_into(destination, receive.end)

    def divert(self, copy: Callable[[], Stash]) -> Stash:
        self.stash.forget_taker()
        return self.stash

    def abandon(self, error: UcpError) -> None:
        self.stash.forget_taker()

    def held(self) -> int:
        """Leave the data uncounted. The program had made room for it, and its sender must not be held back for it."""
        return RTS_SIZE


class _CancelledReceive:
    """Stands for the origin of a message that was given back, since a receive does not remember its sender."""

    name = peer = "a cancelled receive"


_CANCELLED_RECEIVE: Final = _CancelledReceive()


class Refused(Arrival):
    """Takes the place of a message that could be neither kept nor held back, and fails the receive that matches it."""

    __slots__ = ("_reason",)

    def __init__(self, message: Arrival, reason: str) -> None:
        super().__init__(message.tag, message.length, message.origin)
        self._reason = reason

    def deliver(self, receive: TagReceive) -> None:
        receive.matched = True
        receive.end(NoMemory(f"the message with {self} was not kept, nor what was sent after it: {self._reason}"))

    def abandon(self, error: UcpError) -> None:
        pass
