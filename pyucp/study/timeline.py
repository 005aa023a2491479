"""A trace with its parts joined up: sends to arrivals, frames to messages, messages to requests.

Every view draws from this. Names and labels hold no control characters, but are otherwise as the trace has them.
"""

from __future__ import annotations

import enum
from typing import Any

import attrs

from pyucp.study.reading import Record


class Kind(enum.StrEnum):
    CALL = "call"  # the program posted a request
    MATCH = "match"
    QUEUE = "queue"
    DONE = "done"
    ERROR = "error"
    NOTE = "note"
    SEND = "send"
    ARRIVE = "arrive"


@attrs.define(eq=False)
class Lifeline:
    name: str
    traced: bool  # otherwise it is known only as someone's peer


@attrs.define(eq=False)
class Message:
    """What one send set going: its frames in both directions, and the requests at both ends."""

    source: Lifeline
    target: Lifeline
    tag: int | None = None
    length: int = 0
    protocol: str = ""
    queued: Row | None = None
    dequeued: Row | None = None
    last: Row | None = None

    def __str__(self) -> str:
        return f"tag {self.tag or 0:#x} ({self.length} bytes from {self.source.name})"


@attrs.define(eq=False)
class Request:
    worker: Lifeline
    number: int
    operation: str
    label: str
    length: int = 0
    peer: Lifeline | None = None
    tag: int | None = None
    mask: int | None = None  # of a tagged receive
    protocol: str = ""
    site: str = ""
    _internal: bool = False  # a step of another request
    message: Message | None = None
    posted: Row = attrs.field(init=False)
    matched: Row | None = None
    ended: Row | None = None
    status: str = "INPROGRESS"
    stuck: str = ""  # if it was pending when its worker closed or the trace ended: what it waited for

    @property
    def name(self) -> str:
        return f"{self.worker.name}#{self.number}"


@attrs.define(eq=False)
class Arrow:
    """A frame, or a step of the connection manager. An end that the trace lacks is None."""

    name: str
    family: str
    source: Lifeline
    target: Lifeline
    length: int = 0
    data_length: int | None = None  # of a fragment
    about: str = ""
    fields: dict[str, Any] = attrs.Factory(dict)
    message: Message | None = None
    sent: Row | None = None
    received: Row | None = None
    is_frame: bool = True  # otherwise a device moves the data, as cma and tcp's PUT do

    @property
    def label(self) -> str:
        return f"{self.name} {self.about}".rstrip()

    @property
    def lost(self) -> bool:
        return self.received is None and self.target.traced


@attrs.define(eq=False)
class Row:
    index: int
    time: float  # seconds since the first event
    worker: Lifeline
    kind: Kind
    label: str
    record: Record
    detail: bool = False  # shown only on request
    peer: Lifeline | None = None
    request: Request | None = None
    arrow: Arrow | None = None
    own_message: Message | None = None

    @property
    def message(self) -> Message | None:
        return self.own_message or (self.request.message if self.request else None)

    def concerns_tag(self, tag: int) -> bool:
        """A receive that has no message concerns every tag that it would take."""
        if self.message is not None:
            return self.message.tag == tag
        request = self.request
        if request is None or request.tag is None or request.mask is None:
            return False
        return not (request.tag ^ tag) & request.mask

    def concerns_worker(self, name: str) -> bool:
        source = self.message.source if self.message else None
        return any(side is not None and side.name == name for side in (self.worker, self.peer, source))


@attrs.define
class Timeline:
    lifelines: list[Lifeline] = attrs.Factory(list)
    rows: list[Row] = attrs.Factory(list)
    arrows: list[Arrow] = attrs.Factory(list)
    requests: list[Request] = attrs.Factory(list)
    messages: list[Message] = attrs.Factory(list)

    def select(self, tag: int | None, peer: str | None, details: bool) -> list[Row]:
        return [
            row
            for row in self.rows
            if (details or not row.detail)
            and (tag is None or row.concerns_tag(tag))
            and (peer is None or row.concerns_worker(peer))
        ]


def printable(text: str) -> str:
    """So that a name cannot steer a terminal, or break a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.1f} us"
