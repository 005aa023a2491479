"""The three forms in which a message arrives: whole, in fragments, or only announced.

Each is matched as soon as its first frame is in. One whose sender is lost before the rest comes keeps its
place in the queue, and fails the receive that takes it: so it is neither delivered in part nor lost unseen.
"""

from __future__ import annotations

import abc
from collections.abc import Callable

from pyucp.base.errors import UcpError
from pyucp.proto.assembly import Assembly
from pyucp.rndv.fetch import Announcement
from pyucp.tag.receive import TagReceive
from pyucp.transports.base import Origin

Acknowledge = Callable[[], object]
"""Tells the sender of a sync message that a receive has taken it."""


class Arrival(abc.ABC):
    __slots__ = ("length", "origin", "tag")

    def __init__(self, tag: int, length: int, origin: Origin) -> None:
        self.tag = tag
        self.length = length
        self.origin = origin

    @abc.abstractmethod
    def deliver(self, receive: TagReceive) -> None:
        """Consume the message, and end `receive` now or when the data is in."""

    def __str__(self) -> str:
        return f"tag {self.tag:#x} ({self.length} bytes from {self.origin.peer})"


class Whole(Arrival):
    __slots__ = ("_acknowledge", "_payload")

    def __init__(self, tag: int, payload: bytes, origin: Origin, acknowledge: Acknowledge | None = None) -> None:
        Arrival.__init__(self, tag, len(payload), origin)
        self._payload = payload
        self._acknowledge = acknowledge

    def deliver(self, receive: TagReceive) -> None:
        if self._acknowledge is not None:
            self._acknowledge()
        receive.take(self.tag, self._payload)


class Fragmented(Arrival):
    __slots__ = ("_acknowledge", "_error", "_on_end", "_receive", "assembly")

    def __init__(
        self, tag: int, length: int, origin: Origin, acknowledge: Acknowledge | None, on_end: Callable[[], object]
    ) -> None:
        super().__init__(tag, length, origin)
        self.assembly = Assembly(length, self._on_whole)
        self._acknowledge = acknowledge
        self._on_end = on_end
        self._receive: TagReceive | None = None
        self._error: UcpError | None = None

    def deliver(self, receive: TagReceive) -> None:
        if self._acknowledge is not None:
            self._acknowledge()
        self._receive = receive
        destination = receive.accept(self.tag, self.length)
        self.assembly.aim(destination)
        if self._error is not None or self.assembly.whole:
            self._end_receive()

    def abort(self, error: UcpError) -> None:
        self._error = error
        self.assembly.aim(None)
        self._on_whole()

    def _on_whole(self) -> None:
        self._on_end()
        self._end_receive()

    def _end_receive(self) -> None:
        if self._receive is not None:
            self.assembly.aim(None)  # lets go of the user's buffer
            self._receive.end(self._error)


class Announced(Arrival):
    __slots__ = ("_announcement",)

    def __init__(self, tag: int, announcement: Announcement, origin: Origin) -> None:
        super().__init__(tag, announcement.size, origin)
        self._announcement = announcement

    def deliver(self, receive: TagReceive) -> None:
        destination = receive.accept(self.tag, self.length)
        if destination is None:
            self._announcement.acknowledge()  # truncation is the receiver's failure alone
        else:
            self._announcement.fetch(destination, receive.end)
