"""The state changes worth studying, as typed events.

Code that has one to report tests `trace is not None` first, so with tracing off no event is built.
Requests and messages are numbered from 1 in each worker; links go by their ids on the wire.
Class and field names are those of the trace format: add freely, but never rename or remove.
"""

import itertools
from collections import deque
from collections.abc import Callable
from typing import Concatenate, Final, ParamSpec

import attrs

from pyucp.base.header import Header
from pyucp.base.status import Status
from pyucp.tracing.call_site import call_site

Fields = ParamSpec("Fields")

_MATCHES_REMEMBERED: Final = 4096


@attrs.frozen(eq=False, repr=False)
class Event:
    """Compares and prints by its fields. To have attrs write that for each kind would double the cost of importing."""

    time: float
    worker: str

    def __eq__(self, other: object) -> bool:
        return self._facts() == other._facts() if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self._facts().values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._facts().items())})"

    def _facts(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in attrs.fields(type(self)) if field.eq}


@attrs.frozen(eq=False, repr=False)
class WorkerOpened(Event):
    uuid: int


@attrs.frozen(eq=False, repr=False)
class WorkerClosing(Event):
    """The requests that end from here on were still pending, and end only because the worker does."""


@attrs.frozen(eq=False, repr=False)
class WorkerClosed(Event):
    pass


@attrs.frozen(eq=False, repr=False)
class HeaderDefined(Event):
    """A plug-in protocol of this worker has a frame of its own. With this event, a reader needs no plug-in.

    `code` follows the frame id on the wire, and `layout` gives the fields with their `struct` codes: "tag:Q length:I".
    """

    protocol: str
    frame: str
    code: int
    layout: str


@attrs.frozen(eq=False, repr=False)
class LinkOpened(Event):
    link: int
    peer: str


@attrs.frozen(eq=False, repr=False)
class LaneOpened(Event):
    link: int
    device: str
    channel: str


@attrs.frozen(eq=False, repr=False)
class LinkMoved(Event):
    link: int
    before: str
    after: str
    reason: str


@attrs.frozen(eq=False, repr=False)
class RemoteIdLearnt(Event):
    link: int
    remote_id: int


@attrs.frozen(eq=False, repr=False)
class Handshake(Event):
    """A step on the connection manager's socket: request, reply, reject, notify or disconnect."""

    link: int  # 0 for a request that has not been accepted
    peer: str
    step: str
    sent: bool


@attrs.frozen(eq=False, repr=False)
class FrameSent(Event):
    """A channel took a frame. Its n-th is the n-th `FrameReceived` with that channel's name."""

    channel: str
    am_id: int
    header: bytes
    length: int
    payload: bytes = b""


@attrs.frozen(eq=False, repr=False)
class FrameReceived(Event):
    channel: str
    am_id: int
    header: bytes
    length: int
    payload: bytes = b""


@attrs.frozen(eq=False, repr=False)
class OriginLost(Event):
    channel: str
    reason: str


@attrs.frozen(eq=False, repr=False)
class TransferPosted(Event):
    """A send, or a step of a rendezvous, was handed to a link."""

    request: int
    link: int
    operation: str
    length: int
    tag: int | None
    site: str = attrs.field(factory=call_site, eq=False, repr=False)


@attrs.frozen(eq=False, repr=False)
class ProtocolChosen(Event):
    request: int
    protocol: str


@attrs.frozen(eq=False, repr=False)
class FlushPosted(Event):
    request: int
    link: int


@attrs.frozen(eq=False, repr=False)
class ReceivePosted(Event):
    request: int
    tag: int
    mask: int
    capacity: int
    site: str = attrs.field(factory=call_site, eq=False, repr=False)


@attrs.frozen(eq=False, repr=False)
class MessageQueued(Event):
    """A message matched no receive, and joined the unexpected queue."""

    message: int
    tag: int
    length: int


@attrs.frozen(eq=False, repr=False)
class MessageDequeued(Event):
    """A receive, or a probe with remove, took a message from the unexpected queue."""

    message: int


@attrs.frozen(eq=False, repr=False)
class MessageMatched(Event):
    request: int
    tag: int
    length: int


@attrs.frozen(eq=False, repr=False)
class HandlerCalled(Event):
    am_id: int
    header_length: int
    length: int


@attrs.frozen(eq=False, repr=False)
class StreamReceivePosted(Event):
    request: int
    link: int
    capacity: int
    waitall: bool
    site: str = attrs.field(factory=call_site, eq=False, repr=False)


@attrs.frozen(eq=False, repr=False)
class MemoryAccessed(Event):
    """A peer asked for a put, get or atomic on this worker's memory. If it is refused, the link then fails."""

    link: int
    operation: str
    address: int
    length: int


@attrs.frozen(eq=False, repr=False)
class RequestCompleted(Event):
    request: int
    status: Status


@attrs.define(eq=False)
class Taken:
    """A message, and who took it: a receive that `wanted` a tag and mask, or else a probe."""

    tag: int
    length: int
    wanted: tuple[int, int] | None
    site: str


class Tracer:
    """Stamps one worker's events and hands them to a listener."""

    def __init__(
        self, worker: str, now: Callable[[], float], listener: Callable[[Event], object], payload_bytes: int = 0
    ) -> None:
        self._payload_bytes = payload_bytes
        self._worker = worker
        self._now = now
        self._listener = listener
        self._counter = itertools.count(1)
        self._numbers: dict[object, int] = {}
        self.subjects: dict[int, object] = {}  # the unfinished requests and queued messages, by number
        # The key is a frame id and a prefix, which is empty unless several kinds of frame share that id.
        self._header_sizes: dict[tuple[int, bytes], int] = {}
        self._put_off: Callable[[], object] | None = None
        self.taken: deque[Taken] = deque(maxlen=_MATCHES_REMEMBERED)  # to tell a receive who has its message
        self._receives: dict[int, ReceivePosted] = {}

    def note_header(self, header: Header, prefix: bytes = b"") -> None:
        """Learn how much of the frames with that id is header, since a trace keeps no payload unless it is asked to.

        Where frames share an id, its own header tells them apart, and `prefix` is that header as this kind has it.
        """
        self._header_sizes[header.am_id, prefix] = header.size

    def put_off(self, emit: Callable[[], object]) -> None:
        """Call `emit` just before the next event, if one comes before `decide`.

        This is for a step that may turn out not to happen, and whose own events must follow its first.
        """
        self._put_off = emit

    def decide(self, happened: bool) -> None:
        """Emit what was put off, or drop it."""
        emit, self._put_off = self._put_off, None
        if happened and emit is not None:
            emit()

    def emit(
        self, kind: Callable[Concatenate[float, str, Fields], Event], *fields: Fields.args, **named: Fields.kwargs
    ) -> None:
        if self._put_off is not None:
            self.decide(True)
        event = kind(self._now(), self._worker, *fields, **named)
        if type(event) is ReceivePosted:
            self._receives[event.request] = event
        elif type(event) is MessageMatched and (posted := self._receives.get(event.request)):
            self.taken.append(Taken(event.tag, event.length, (posted.tag, posted.mask), posted.site))
        self._listener(event)

    def emit_frame(
        self,
        kind: type[FrameSent | FrameReceived],
        channel: str,
        am_id: int,
        length: int,
        head: bytes | memoryview,
        rest: bytes | bytearray | memoryview = b"",
    ) -> None:
        """Of a frame that starts with `head` and `rest`, only UCP's header is kept unless the user asked for more."""
        if self._put_off is not None:
            self.decide(True)
        size = self._header_sizes.get((am_id, b""), len(head))
        size = self._header_sizes.get((am_id, bytes(head[:size])), size)
        wanted = size + self._payload_bytes
        kept = bytes(head[:wanted]) + bytes(rest[: max(0, wanted - len(head))])
        self._listener(kind(self._now(), self._worker, channel, am_id, kept[:size], length, kept[size:]))

    def number(self, subject: object) -> int:
        number = self._numbers.get(subject)
        if number is None:
            number = self._numbers[subject] = next(self._counter)
            self.subjects[number] = subject
        return number

    def forget(self, subject: object) -> None:
        number = self._numbers.pop(subject)
        del self.subjects[number]
        self._receives.pop(number, None)
