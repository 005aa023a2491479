"""The model of a run that every view draws: sends joined to arrivals, frames to messages, messages to requests.

Its words are those of a sequence diagram. Each worker has a lifeline, each event is a row on one lifeline, and each
frame is an arrow from one row to another. Names and labels have their control characters escaped, but a view must do
any further escaping that its own format needs.
"""

from __future__ import annotations

import enum
from typing import Any

import attrs

from pyucp.study.reading import Record


class Kind(enum.StrEnum):
    """What a row shows."""

    CALL = "call"  # The program posted a request.
    MATCH = "match"  # A receive, a probe, a handler or mapped memory took a message.
    QUEUE = "queue"  # A message joined the unexpected queue.
    DONE = "done"
    ERROR = "error"
    NOTE = "note"
    SEND = "send"
    ARRIVE = "arrive"


@attrs.define(eq=False)
class Lifeline:
    """One worker's column in the diagram."""

    name: str
    traced: bool  # An untraced worker is known only as the peer of a traced one.


@attrs.define(eq=False)
class Message:
    """All that follows from one operation of the user's: its frames in both directions, and the requests at
    both ends.
    """

    source: Lifeline
    target: Lifeline
    tag: int | None = None
    length: int = 0
    protocol: str = ""
    queued: Row | None = None  # At this row the message joined the unexpected queue.
    dequeued: Row | None = None
    last: Row | None = None  # This is its latest step, by which a stuck request is explained.

    def __str__(self) -> str:
        return f"tag {self.tag or 0:#x} ({self.length} bytes from {self.source.name})"


@attrs.define(eq=False)
class Request:
    """One operation on one worker, from its posting to its completion."""

    worker: Lifeline
    number: int
    operation: str
    label: str
    length: int = 0
    peer: Lifeline | None = None
    tag: int | None = None
    mask: int | None = None  # Only a tagged receive has a mask.
    protocol: str = ""
    site: str = ""  # This is the line of the user's program that posted the request.
    internal: bool = False  # An internal request is a step of another, posted by the stack.
    message: Message | None = None
    posted: Row = attrs.field(init=False)
    matched: Row | None = None
    ended: Row | None = None
    status: str = "INPROGRESS"
    # If the request was pending when its worker closed or the trace ended, this says what it waited for.
    stuck: str = ""

    @property
    def name(self) -> str:
        return f"{self.worker.name}#{self.number}"


@attrs.define(eq=False)
class Arrow:
    """A frame, a step of the connection manager, or a direct access. An end that the trace lacks is None."""

    name: str
    family: str
    source: Lifeline
    target: Lifeline
    length: int = 0
    data_length: int | None = None  # Only a fragment has this: the bytes of user data in it.
    about: str = ""  # This follows the name in the label.
    fields: dict[str, Any] = attrs.Factory(dict)
    message: Message | None = None
    sent: Row | None = None
    received: Row | None = None
    is_frame: bool = True  # This is False if a transport moves the data without UCP's frames, as cma and tcp's PUT do.

    @property
    def label(self) -> str:
        return f"{self.name} {self.about}".rstrip()

    @property
    def lost(self) -> bool:
        """Whether the frame never arrived. That can be known only if its target was traced."""
        return self.received is None and self.target.traced


@attrs.define(eq=False)
class Row:
    """One event, placed on its worker's lifeline."""

    index: int
    time: float  # Times are in seconds since the first event.
    worker: Lifeline
    kind: Kind
    label: str
    record: Record
    detail: bool = False  # A detail is shown only if the user asks for details.
    peer: Lifeline | None = None
    request: Request | None = None
    arrow: Arrow | None = None
    own_message: Message | None = None  # If this is None, the row's message is that of its request.

    @property
    def message(self) -> Message | None:
        return self.own_message or (self.request.message if self.request else None)

    def concerns_tag(self, tag: int) -> bool:
        """Say whether the row is about a message with this tag, or an unmatched receive that would take one."""
        if self.message is not None:
            return self.message.tag == tag
        request = self.request
        if request is None or request.tag is None or request.mask is None:
            return False
        return not (request.tag ^ tag) & request.mask

    def concerns_worker(self, name: str) -> bool:
        """Say whether the named worker is the row's own, its peer, or the sender of its message."""
        source = self.message.source if self.message else None
        return any(side is not None and side.name == name for side in (self.worker, self.peer, source))


@attrs.define
class Timeline:
    """A whole run. The rows are in the order in which they happened."""

    lifelines: list[Lifeline] = attrs.Factory(list)
    rows: list[Row] = attrs.Factory(list)
    arrows: list[Arrow] = attrs.Factory(list)
    requests: list[Request] = attrs.Factory(list)
    messages: list[Message] = attrs.Factory(list)

    def select(self, tag: int | None, peer: str | None, details: bool) -> list[Row]:
        """Return the rows that concern a tag and a worker. None selects every tag, or every worker."""
        return [
            row
            for row in self.rows
            if (details or not row.detail)
            and (tag is None or row.concerns_tag(tag))
            and (peer is None or row.concerns_worker(peer))
        ]


def printable(text: str) -> str:
    """Escape unprintable characters, so that a name from a trace cannot control a terminal or break a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"
