"""A transfer: a request whose data moves over one link, under the protocol that selection gave it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Final

from pyucp.base.errors import UcpError
from pyucp.drivers.brief import to_examine
from pyucp.dt.iterator import DataIterator, finish
from pyucp.memory.rkey import PackedKey, Registration
from pyucp.proto.protocol import Operation, Protocol
from pyucp.proto.request import Request

if TYPE_CHECKING:
    from pyucp.proto.link import Link

NO_DATA: Final = memoryview(b"")


class Transfer(Request[Any]):
    """It ends when its last hold is released.

    It starts with one, which the protocol releases once it has handed everything over. Each frame that a
    channel has yet to send, and each answer that is due, is one more.
    """

    __slots__ = (
        *("data", "footprint", "held_back", "holds", "id", "length", "link"),
        *("needs_credit", "offset", "operation", "protocol", "registration", "tag"),
    )

    internal = False  # a step of some other request, which the user never sees
    key: PackedKey | None = None  # to the peer's memory, if it names any; selection then depends on it
    protocol: Protocol

    def __init__(self, link: Link, operation: Operation, data: DataIterator, tag: int | None = None) -> None:
        Request.__init__(self, link.engine)
        self.link = link
        self.operation = operation
        self.data = data
        self.tag = tag
        self.length = self.footprint = len(data)  # selection goes by the footprint, which may count a header too
        self.offset = 0  # bytes handed over so far
        self.holds = 1
        self.id = 0  # by which the peer names it, once it needs to
        self.registration: Registration | None = None  # This opens its buffer to the peer, in a rendezvous.
        self.needs_credit = False  # A tagged or active message is paid for as a whole, before its first frame.
        self.held_back = 0  # This is its ticket in the link's ledger of that name, if it has one.

    def expose(self) -> int:
        """The id for the peer's answer to name."""
        if not self.id:
            self.id = self._engine.transfers.add(self)
        return self.id

    def advance(self) -> bool:
        if self.needs_credit and not self.done:
            if not self.link.admit(self):
                return False
            self.needs_credit = False
        return self.done or self.protocol.progress(self)

    def hold_for_a_round(self) -> None:
        """Keep the transfer from ending until its worker has made progress once more. A flush waits for that too."""
        ledger = self.link.unannounced
        ticket = ledger.add()

        def release() -> None:
            if ticket in ledger.open:  # The driver repeats a callback that was interrupted.
                self.release()
                ledger.settle(ticket)

        self.holds += 1
        self._engine.driver.call_soon(release)

    def release(self) -> None:
        self.holds -= 1
        if not self.holds:
            self.end(None)

    def abort(self, error: UcpError) -> None:
        self.end(error)

    def give_up(self, error: UcpError) -> None:
        """It cannot go on. If the peer has part of it, or waits for it, only the link's end can tell the peer."""
        if self.offset or self.internal:
            self.link.fail(error)
        else:
            self.abort(error)

    def end(self, error: UcpError | None) -> None:
        if self.done:
            return
        if not isinstance(self.data, memoryview) and not self.internal:
            error = finish(self.data, error)
        self.data = NO_DATA  # a bytearray cannot be resized while a view of it lives
        if self.id:
            self._engine.transfers.remove(self.id)
        self._finish(self._value, error)
        self.link.operations.pop(self, None)
        if self.held_back:
            self.link.held_back.settle(self.held_back)

    def _describe(self) -> str:
        return describe_send(self.link, self.operation, self.length, self.tag)

    def _stage(self) -> str:
        link = self.link
        examined = [*to_examine(link.pending), *to_examine(link.answers)]
        if self in examined or not link.am.connected:
            return f"{self.offset} bytes sent; {link.why_blocked()}"
        if (queued := len(link.pending) + len(link.answers)) > len(examined):  # it may be among those not examined
            return f"{self.offset} bytes sent; its endpoint has {queued} operations queued, {link.why_blocked()}"
        return self.protocol.stage(self)


def describe_send(link: Link, operation: Operation, length: int, tag: int | None) -> str:
    with_tag = "" if tag is None else f" with tag {tag:#x}"
    return f"{operation} of {length} bytes{with_tag} from {link.engine.name} to {link.peer}"
