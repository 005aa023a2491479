"""Sends a small message in the very call that posts it, before any request is made (`ucp_tag_send_inline`).

This is no second implementation. The link's table still chooses the protocol, and that protocol's own `send_frame`
builds the frame, as it does for a transfer. What is skipped is the bookkeeping that only a send which has to wait
needs. A traced or simulated worker does the same, and emits the same events as for a transfer.
"""

from collections import deque
from typing import Generic, TypeVar

from pyucp.base.errors import UcpError
from pyucp.base.status import NO_RESOURCE, OK
from pyucp.proto.flow.budget import ENTRY_SIZE
from pyucp.proto.flow.window import Credit, Window
from pyucp.proto.link import Link, Sending
from pyucp.proto.protocol import Operation
from pyucp.proto.request import EndedAtOnce, Request
from pyucp.proto.senders import FrameSender
from pyucp.proto.transfer import NO_DATA, describe_send, trace_posted
from pyucp.tracing.trace import ProtocolChosen, Tracer
from pyucp.transports.base import Payload

Envelope = TypeVar("Envelope")

Subject = tuple[Link, Operation, int, int | None]  # The last two are the message's length and its tag.


class EndedSend(EndedAtOnce):
    """The request of an inline send whose frame the transport took at once."""

    __slots__ = ("subject",)

    subject: Subject

    def _describe(self) -> str:
        return describe_send(*self.subject)


class InlineSend(Request[None], Sending):
    """The request of an inline send whose frame the transport has yet to get out, or whose end a trace must show."""

    __slots__ = ("data", "subject")

    subject: Subject
    data: Payload  # This is set only while the send is pending.

    def end(self, error: UcpError | None = None) -> None:
        if not self.done:
            self.data = NO_DATA
            self._finish(None, error)
            self.subject[0].operations.pop(self, None)

    abort = end

    def _describe(self) -> str:
        return describe_send(*self.subject)

    def _stage(self) -> str:
        return self.subject[0].why_blocked()


class InlineSender(Generic[Envelope]):
    """Sends the small messages of one operation on one link. It remembers what the link's table says of them."""

    __slots__ = ("_completion", "_link", "_operation", "_ranges", "_tables", "_unfinished", "_window")

    _window: Window

    def __init__(self, link: Link, operation: Operation) -> None:
        self._link = link
        self._operation = operation
        self._tables: object = None  # `_ranges` was worked out from these tables.
        self._ranges: list[tuple[int, FrameSender[Envelope]]] = []  # Each protocol serves up to that size.
        self._unfinished: deque[InlineSend] | None = None  # A channel completes its frames in order.
        self._completion = self._on_sent

    def send(self, envelope: Envelope, data: object, tag: int | None = None, extra: int = 0) -> Request[None] | None:
        """Send a message now if that takes only one copied frame. Otherwise answer None, and the caller submits it.

        `envelope` is what the family needs beside the data, such as the tag. `extra` is the size of a user's header.
        """
        link = self._link
        if link.pending or (type(data) is not bytes and type(data) is not memoryview):
            return None
        if link.tables is not self._tables:
            self._read_table()
        size = len(data) + extra
        for last, protocol in self._ranges:  # noqa: B007
            if size <= last:
                break
        else:
            return None
        if (charge := size + ENTRY_SIZE) > self._window.free:
            return None
        engine = link.engine
        if (trace := engine.trace) is not None:
            traced = self._begin_traced(trace, data, tag, protocol.name)
        link.sends.posted += 1
        status = protocol.send_frame(link, envelope, data, self._completion)
        if trace is not None:
            trace.decide(status is not NO_RESOURCE)
        if status is NO_RESOURCE:
            link.sends.posted -= 1
            return None
        self._window.free -= charge
        send: EndedSend | InlineSend
        if status is not OK:
            send = self._keep(self._pending(data, tag) if trace is None else traced)
        elif trace is None:
            send = EndedSend()
            send._engine, send.subject = engine, (link, self._operation, size - extra, tag)
        else:
            (send := traced).end()
        if engine.driver.deferred:
            engine.driver.settle()
        return send

    def _read_table(self) -> None:
        """Note the protocols that serve sizes from 0 up, for as long as each can send inline."""
        link = self._link
        self._tables, self._ranges = link.tables, []
        for first, last, protocol in link.tables[self._operation, memoryview].ranges():
            if not isinstance(protocol, FrameSender) or protocol.inline_size < first:
                break
            self._ranges.append((min(last, protocol.inline_size), protocol))
            self._window = link.part(Credit).window_for(self._operation)
            if protocol.inline_size < last:
                break

    def _pending(self, data: Payload, tag: int | None) -> InlineSend:
        """Make the request for a send that has yet to end."""
        send = InlineSend(self._link.engine)
        send.subject, send.data = (self._link, self._operation, len(data), tag), data
        return send

    def _begin_traced(self, trace: Tracer, data: Payload, tag: int | None, protocol_name: str) -> InlineSend:
        """Make the request, and prepare its events.

        A trace must show the send before its frame, and only if the channel takes that frame. So the events are put off
        until the channel has answered.
        """
        send = self._pending(data, tag)

        def emit() -> None:
            trace_posted(trace, send, *send.subject)
            trace.emit(ProtocolChosen, trace.number(send), protocol_name)

        trace.put_off(emit)
        return send

    def _keep(self, send: InlineSend) -> InlineSend:
        """Hold on to a send until the channel completes its frame, or the link ends."""
        if self._unfinished is None:
            self._unfinished = deque()
        self._unfinished.append(send)
        self._link.operations[send] = None
        return send

    def _on_sent(self) -> None:
        """End the oldest unfinished send, whose frame the channel has now got out."""
        if self._unfinished:
            self._unfinished.popleft().end()
