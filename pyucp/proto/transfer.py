"""The transfer: a request whose data moves over one link, under the protocol that selection gives it."""

from typing import Any, Final, cast

from pyucp.base.errors import UcpError, Unsupported
from pyucp.drivers.brief import to_examine
from pyucp.dt.iterator import DataIterator, finish
from pyucp.memory.rkey import PackedKey, Registration
from pyucp.proto.link import Link, Sending
from pyucp.proto.protocol import Operation, Protocol, SomeProtocol
from pyucp.proto.request import Request
from pyucp.proto.select import NO_PROTOCOL, RECONFIG
from pyucp.tracing.trace import ProtocolChosen, Tracer, TransferPosted

NO_DATA: Final = memoryview(b"")  # A request that has ended keeps this in place of the user's buffer.


class Transfer(Request[Any], Sending):
    """A send, a put, a get or one side of a rendezvous. It is UCX's send request.

    A transfer ends once every frame has been sent and every answer has come, and `holds` counts those still due. It
    starts with one hold. A protocol that waits for only one thing, such as its frame's completion or the answer to an
    RTS, releases that hold when the thing comes. One that waits for several adds a hold for each, and releases the
    first hold when it has handed everything to the lanes.
    """

    __slots__ = (
        *("data", "footprint", "holds", "id", "length", "link"),
        *("offset", "operation", "protocol", "registration", "tag"),
    )

    key: PackedKey | None = None  # This opens the peer's memory, if the transfer names any. Selection depends on it.
    protocol: "Protocol[Transfer]"

    def __init__(self, link: Link, operation: Operation, data: DataIterator, tag: int | None = None) -> None:
        Request.__init__(self, link.engine)
        self.link = link
        self.operation = operation
        self.data = data
        self.tag = tag
        self.length = len(data)
        self.footprint = self.length  # Selection goes by this size, which may count a user's header too.
        self.offset = 0  # The protocol has dealt with the bytes before this one.
        self.holds = 1
        self.id = 0  # The peer names the transfer by this id, once `expose` has made one.
        self.registration: Registration | None = None  # This opens the buffer to the peer, in a rendezvous.

    def submit(self) -> None:
        """Post the transfer on its link, behind all that were posted before it."""
        link = self.link
        if link.engine.trace is not None:
            trace_posted(link.engine.trace, self, link, self.operation, self.length, self.tag)
        link.sends.count()
        # While the link has no lanes, or may yet agree on plug-ins, the choice is left until the transfer's turn.
        if link.config is None or link.error is not None or (link.pending and link.engine.selector.plug_ins):
            self.protocol = RECONFIG
        else:
            self.select()
        link.enqueue(self)

    def answer(self, protocol: SomeProtocol | None = None) -> None:
        """Begin a transfer that the peer has set off, and that so has no place in the order of our sends.

        A fragment of a pipeline brings its `protocol`, which was selected together with the pipeline's.
        """
        link = self.link
        if link.engine.trace is not None:
            trace_posted(link.engine.trace, self, link, self.operation, self.length, self.tag)
        self.protocol = RECONFIG if protocol is None else cast("Protocol[Transfer]", protocol)
        link.answer(self)

    def select(self) -> None:
        """Look the protocol up in the link's table for this operation, datatype and size."""
        link = self.link
        assert link.config is not None
        if self.key is None:
            table = link.tables[self.operation, type(self.data)]
        else:
            table = link.tables[self.operation, type(self.data), link.config.reach(self.key)]
        self.use(table.protocol_for(self.footprint))

    def use(self, protocol: SomeProtocol) -> None:
        """Go on under `protocol`, which must serve this transfer's operation."""
        self.protocol = cast("Protocol[Transfer]", protocol)
        if (trace := self._engine.trace) is not None:
            trace.emit(ProtocolChosen, trace.number(self), protocol.name)

    def advance(self) -> bool:
        """Take a turn on the link. The answer is False if the transfer is blocked, and must keep its place."""
        if self.done:
            return True
        if self.protocol is RECONFIG:
            if self.link.config is None:
                return False
            self.select()
        if self.protocol is NO_PROTOCOL:
            what = f"a {self.operation} of {self.length} bytes over {self.link.route}"
            self.abort(Unsupported(f"no protocol can do {what} ({self.link.engine.settings.describe('protos')})"))
            return True
        return self._admit() and self.protocol.progress(self)

    def _admit(self) -> bool:
        """Say whether the protocol may start. A message overrides this, to wait for flow control."""
        return True

    def expose(self) -> int:
        """Give the id by which the peer's answer is to name this transfer."""
        if not self.id:
            self.id = self.link.engine.transfers.add(self)
        return self.id

    def hold_for_a_round(self) -> None:
        """Keep the transfer from ending until its worker has made progress once more. A flush waits for that too."""
        ledger = self.link.sends.unfinished
        ticket = ledger.add()

        def release() -> None:
            if ticket in ledger.open:
                self.release()
                ledger.retire(ticket)

        self.holds += 1
        self._engine.driver.call_soon(release)

    def release(self) -> None:
        """Take away one hold, and end the transfer if that was its last."""
        self.holds -= 1
        if not self.holds:
            self.end(None)

    def abort(self, error: UcpError) -> None:
        self.end(error)

    def give_up(self, error: UcpError) -> None:
        """End a transfer that cannot go on. If the peer has part of it, or waits for it, the link must fail too."""
        if self.offset or self._internal:
            self.link.fail(error)
        else:
            self.abort(error)

    def end(self, error: UcpError | None) -> None:
        """Let go of the buffer and the id, and finish the request. Only the first call counts."""
        if self.done:
            return
        if not isinstance(self.data, memoryview) and not self._internal:
            error = finish(self.data, error)
        self.data = NO_DATA  # The user could not resize a bytearray while this view of it lived.
        if self.id:
            self.link.engine.transfers.remove(self.id)
        self._finish(self._value, error)
        self.link.operations.pop(self, None)

    def _describe(self) -> str:
        return describe_send(self.link, self.operation, self.length, self.tag)

    def _stage(self) -> str:
        link = self.link
        examined = [*to_examine(link.pending), *to_examine(link.answers)]
        if self in examined or not (link.am.connected or link.pending):
            return f"{self.offset} bytes sent; {link.why_blocked()}"
        if (queued := len(link.pending) + len(link.answers)) > len(examined):  # It may be among those not examined.
            return f"{self.offset} bytes sent; its endpoint has {queued} operations queued, {link.why_blocked()}"
        return self.protocol.stage(self)


def describe_send(link: Link, operation: Operation, length: int, tag: int | None) -> str:
    """Name a send for `explain` and for errors."""
    with_tag = "" if tag is None else f" with tag {tag:#x}"
    return f"{operation} of {length} bytes{with_tag} from {link.engine.name} to {link.peer}"


def trace_posted(
    trace: Tracer, request: object, link: Link, operation: Operation, length: int, tag: int | None
) -> None:
    """Emit the event that begins a send. Inline sends and transfers share it, so that a trace shows them alike."""
    trace.emit(TransferPosted, trace.number(request), link.id, operation.value, length, tag)
