"""The state changes worth studying, as typed events.

Code that has one to report tests `trace is not None` first, so with tracing off no event is built.
Requests and messages are numbered from 1 in each worker; links go by their ids on the wire.
"""

import itertools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import attrs

from pyucp.base.status import Status

Fields = ParamSpec("Fields")


@attrs.frozen
class Event:
    time: float
    worker: str


@attrs.frozen
class WorkerOpened(Event):
    uuid: int


@attrs.frozen
class WorkerClosed(Event):
    pass


@attrs.frozen
class LinkOpened(Event):
    link: int
    peer: str


@attrs.frozen
class LaneOpened(Event):
    link: int
    device: str
    channel: str


@attrs.frozen
class LinkMoved(Event):
    link: int
    before: str
    after: str
    reason: str


@attrs.frozen
class RemoteIdLearnt(Event):
    link: int
    remote_id: int


@attrs.frozen
class Handshake(Event):
    """A step on the connection manager's socket: request, reply, reject, notify or disconnect."""

    link: int  # 0 for a request that has not been accepted
    peer: str
    step: str
    sent: bool


@attrs.frozen
class FrameSent(Event):
    """A channel took a frame. Its n-th is the n-th `FrameReceived` with that channel's name."""

    channel: str
    am_id: int
    header: bytes
    length: int


@attrs.frozen
class FrameReceived(Event):
    channel: str
    am_id: int
    header: bytes
    length: int


@attrs.frozen
class OriginLost(Event):
    channel: str
    reason: str


@attrs.frozen
class TransferPosted(Event):
    """A send, or a step of a rendezvous, was handed to a link."""

    request: int
    link: int
    operation: str
    length: int
    tag: int | None


@attrs.frozen
class ProtocolChosen(Event):
    request: int
    protocol: str


@attrs.frozen
class FlushPosted(Event):
    request: int
    link: int


@attrs.frozen
class ReceivePosted(Event):
    request: int
    tag: int
    mask: int
    capacity: int


@attrs.frozen
class MessageQueued(Event):
    """A message matched no receive, and joined the unexpected queue."""

    message: int
    tag: int
    length: int


@attrs.frozen
class MessageDequeued(Event):
    """A receive, or a probe with remove, took a message from the unexpected queue."""

    message: int


@attrs.frozen
class MessageMatched(Event):
    request: int
    tag: int
    length: int


@attrs.frozen
class HandlerCalled(Event):
    am_id: int
    header_length: int
    length: int


@attrs.frozen
class StreamReceivePosted(Event):
    request: int
    link: int
    capacity: int
    waitall: bool


@attrs.frozen
class MemoryAccessed(Event):
    """A peer asked for a put, get or atomic on this worker's memory. If it is refused, the link then fails."""

    link: int
    operation: str
    address: int
    length: int


@attrs.frozen
class RequestCompleted(Event):
    request: int
    status: Status


class Tracer:
    """Stamps one worker's events and hands them to a listener."""

    def __init__(self, worker: str, now: Callable[[], float], listener: Callable[[Event], object]) -> None:
        self._worker = worker
        self._now = now
        self._listener = listener
        self._counter = itertools.count(1)
        self._numbers: dict[object, int] = {}
        self.subjects: dict[int, object] = {}  # the unfinished requests and queued messages, by number

    def emit(
        self, kind: Callable[Concatenate[float, str, Fields], Event], *fields: Fields.args, **named: Fields.kwargs
    ) -> None:
        self._listener(kind(self._now(), self._worker, *fields, **named))

    def number(self, subject: object) -> int:
        number = self._numbers.get(subject)
        if number is None:
            number = self._numbers[subject] = next(self._counter)
            self.subjects[number] = subject
        return number

    def forget(self, subject: object) -> None:
        del self.subjects[self._numbers.pop(subject)]
