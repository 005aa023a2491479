"""The sender's half of flow control: the credit that a link has left, and the messages that spend it."""

from typing import Final

from pyucp.base.errors import UcpError
from pyucp.dt.iterator import DataIterator
from pyucp.proto.flow.budget import ENTRY_SIZE, RTS_SIZE
from pyucp.proto.flow.wire import CREDIT_REQUEST, Family
from pyucp.proto.lane import PeerKind
from pyucp.proto.link import Link, LinkPart
from pyucp.proto.protocol import Operation, SomeProtocol
from pyucp.proto.transfer import Transfer

_UNLIMITED: Final = 2**62
_CHECKS: Final = 8  # A window that is running low is checked each time this fraction of it is spent.

_FAMILIES: Final = {
    Operation.TAG_SEND: Family.TAG,
    Operation.TAG_SEND_SYNC: Family.TAG,
    Operation.AM_SEND: Family.AM,
    Operation.AM_SEND_REPLY: Family.AM,
    Operation.AM_SEND_EAGER: Family.AM,
    Operation.AM_SEND_EAGER_REPLY: Family.AM,
    Operation.AM_SEND_RNDV: Family.AM,
    Operation.STREAM_SEND: Family.STREAM,
}
"""The operations that may leave data in the peer's worker. The others need no credit."""


class Window:
    """The credit that a link has left for one family, in bytes.

    It is kept in two parts. A send that fits in `free` only subtracts its cost, so most sends are cheap. One that needs
    the `_reserve` as well makes the window check whether it is time to ask for more.
    """

    __slots__ = ("_credit_at_request", "_family", "_link", "_reserve", "_size", "blocked", "eager", "free")

    def __init__(self, link: Link, family: Family, size: int) -> None:
        self.blocked = False  # A send is waiting for a grant.
        self._link = link
        self._family = family
        self._size = size
        self.eager = True  # If not, the peer has room only for RTS frames.
        self._credit_at_request: int | None = None  # This is None unless a request is unanswered.
        self._set_credit(size)

    def spend(self, send: Transfer, cost: int) -> bool:
        """Take `cost` from the credit. If there is too little, ask for more and answer False."""
        if cost <= self.free:
            self.free -= cost
            return True
        credit = self.free + self._reserve - cost
        if credit < 0:
            self.blocked = True
            self._request(cost)
            return False
        if credit < self._size // 2:
            self._request(0)
            # A program whose sends all end at once makes no progress, and would see the grant only after running
            # dry. So this send, which leaves now like any other, ends in the next progress round.
            send.hold_for_a_round()
        self._set_credit(credit)
        return True

    def refund(self, cost: int) -> None:
        """Give back the cost of a frame that was paid for, and that the transport then had no room for."""
        self.free += cost

    def on_grant(self, size: int, eager: bool) -> None:
        """Replace the credit by a grant, less what was spent while the request for it was on its way."""
        spent = 0 if self._credit_at_request is None else self._credit_at_request - self.free - self._reserve
        self._size, self.eager, self._credit_at_request, self.blocked = size, eager, None, False
        self._set_credit(size - spent)

    def _set_credit(self, credit: int) -> None:
        """Split the credit, so that `free` runs out at the point where the next check is due."""
        until_check = max(credit - self._size // 2, self._size // _CHECKS) if self.eager else 0
        self.free = max(0, min(credit, until_check))
        self._reserve = credit - self.free

    def _request(self, wanted: int) -> None:
        """Ask for credit, unless a request is unanswered. The first waits for wireup, to give the grant a way back."""
        link = self._link
        if self._credit_at_request is None and link.has_remote_id():
            self._credit_at_request = self.free + self._reserve
            rts = self._family is Family.TAG and _rendezvous(link, Operation.TAG_SEND, memoryview) is not None
            link.send_control(CREDIT_REQUEST.am_id, CREDIT_REQUEST.pack(link.remote_id, self._family, wanted, rts))


class Credit(LinkPart):
    """The windows of an open link, one for each family, each made when it is first needed."""

    __slots__ = ("grants", "windows")

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.windows: dict[Family, Window] = {}
        self.grants = 0  # This counts the peer's grants, each of which shows that its program is taking data.

    def window_for(self, operation: Operation) -> Window:
        """Give the window that pays for an operation. Towards libucp, which knows no credit, it never runs out."""
        link, family = self.link, _FAMILIES[operation]
        if family not in self.windows:
            assert link.config is not None
            # The first credit is not granted but assumed, so that a short exchange needs no wireup. The peer's budget
            # is taken to be like ours. If it is much smaller, the peer pauses the connection.
            size = link.engine.budget.step if link.config.peer is PeerKind.PYUCP else _UNLIMITED
            self.windows[family] = Window(link, family, size)
        return self.windows[family]

    def why_blocked(self) -> str | None:
        link = self.link
        if link.remote_id and (link.sends.held_back.open or any(each.blocked for each in self.windows.values())):
            return (
                f"waiting for room at {link.peer}, which comes when its program takes what was sent before"
                " and its worker makes progress (PYUCP_MAX_UNEXPECTED there sets how much it keeps)"
            )
        return None


class MessageSend(Transfer):
    """The send of a tagged or an active message. It is paid for as a whole, before its first frame."""

    __slots__ = ("_paid", "answered", "held_back", "message_id")

    message_id: int  # An eager protocol sets this with the first of several fragments.

    def __init__(self, link: Link, operation: Operation, data: DataIterator, tag: int | None = None) -> None:
        Transfer.__init__(self, link, operation, data, tag)
        self._paid = False
        self.answered = 0  # In a rendezvous, the peer's RTR and ATS frames have accounted for so many bytes.
        self.held_back = 0  # If the message went as a rendezvous for lack of room, this is its ticket in that ledger.

    def _admit(self) -> bool:
        """Pay for the message. If the peer has room only for RTS frames, switch an eager message to a rendezvous."""
        if self._paid:
            return True
        window = self.link.part(Credit).window_for(self.operation)
        rendezvous = None
        if self.protocol.eager and not window.eager:
            rendezvous = _rendezvous(self.link, self.operation, type(self.data))
        if self.protocol.eager and rendezvous is None:
            self._paid = window.spend(self, ENTRY_SIZE + self.footprint)
        else:
            self._paid = window.spend(self, RTS_SIZE + self.footprint - self.length)
        if self._paid and rendezvous is not None:
            self.use(rendezvous)
            if self.operation is not Operation.TAG_SEND_SYNC:  # A sync send waits for its receive in any case.
                self.held_back = self.link.sends.held_back.add()  # A flush must wait until it has been fetched.
        return self._paid

    def end(self, error: UcpError | None) -> None:
        super().end(error)
        if self.held_back:
            ticket, self.held_back = self.held_back, 0
            self.link.sends.held_back.retire(ticket)


def _rendezvous(link: Link, operation: Operation, datatype: type) -> SomeProtocol | None:
    """Give the protocol that can announce a message in place of sending it, unless `UCX_PROTOS` has left none."""
    candidates = link.tables[operation, datatype].candidates
    return next((each.protocol for each in candidates if not each.protocol.eager), None)
