"""The sender's half of flow control: the credit that a link has left for one family."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from pyucp.proto.flow.budget import ENTRY_SIZE, RTS_SIZE
from pyucp.proto.flow.wire import CREDIT_REQUEST, Family
from pyucp.proto.lane import PeerKind
from pyucp.proto.protocol import Operation, Protocol

if TYPE_CHECKING:
    from pyucp.proto.link import Link
    from pyucp.proto.transfer import Transfer

_UNLIMITED: Final = 2**62
_CHECKS: Final = 8  # A window that is running low is checked each time this fraction of it is spent.

FAMILIES: Final = {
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
    """The credit is kept in two parts. A send that fits in `free` only subtracts its cost, so most sends are cheap.

    One that needs the `_reserve` as well makes the window check whether it is time to ask for more.
    """

    __slots__ = ("_credit_at_request", "_eager", "_family", "_link", "_reserve", "_size", "blocked", "free")

    def __init__(self, link: Link, family: Family, size: int) -> None:
        self.blocked = False  # A send is waiting for a grant.
        self._link = link
        self._family = family
        self._size = size
        self._eager = True  # If not, the peer has room only for RTS frames.
        self._credit_at_request: int | None = None  # This is None unless a request is unanswered.
        self._set_credit(size)

    def admit(self, send: Transfer) -> bool:
        """Pay for a whole message, or say that it must wait. A tagged one may be turned into a rendezvous."""
        rendezvous = None
        if send.protocol.eager:
            rendezvous = None if self._eager else _rendezvous(self._link, send.operation, type(send.data))
            if rendezvous is None:
                return self.spend(send, ENTRY_SIZE + send.footprint)
        if not self.spend(send, RTS_SIZE + send.footprint - send.length):
            return False
        if rendezvous is not None:
            self._link.hold_back(send, rendezvous)
        return True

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
        """The transport had no room for the frame that was just paid for."""
        self.free += cost

    def on_grant(self, size: int, eager: bool) -> None:
        """A grant replaces the credit. It also covers what was spent while the request was on its way."""
        spent = 0 if self._credit_at_request is None else self._credit_at_request - self.free - self._reserve
        self._size, self._eager, self._credit_at_request, self.blocked = size, eager, None, False
        self._set_credit(size - spent)

    def _set_credit(self, credit: int) -> None:
        until_check = max(credit - self._size // 2, self._size // _CHECKS) if self._eager else 0
        self.free = max(0, min(credit, until_check))
        self._reserve = credit - self.free

    def _request(self, wanted: int) -> None:
        """The first request has to wait for wireup, since the grant needs a way back."""
        link = self._link
        if self._credit_at_request is None and link.has_remote_id():
            self._credit_at_request = self.free + self._reserve
            rts = self._family is Family.TAG and _rendezvous(link, Operation.TAG_SEND, memoryview) is not None
            link.send_control(CREDIT_REQUEST.am_id, CREDIT_REQUEST.pack(link.remote_id, self._family, wanted, rts))


class Windows(dict[Operation, Window]):
    """The windows of an open link, by operation, each made when it is first needed."""

    __slots__ = ("_link",)

    def __init__(self, link: Link) -> None:
        self._link = link

    def of(self, family: Family) -> Window | None:
        return next((window for operation, window in self.items() if FAMILIES[operation] is family), None)

    def __missing__(self, operation: Operation) -> Window:
        link, family = self._link, FAMILIES[operation]
        assert link.config is not None
        # The first credit is not granted but assumed, so that a short exchange needs no wireup. The peer's budget
        # is taken to be like ours. If it is much smaller, the peer pauses the connection.
        size = link.engine.budget.step if link.config.peer is PeerKind.PYUCP else _UNLIMITED
        window = self[operation] = self.of(family) or Window(link, family, size)
        return window


def _rendezvous(link: Link, operation: Operation, datatype: type) -> Protocol | None:
    """The protocol that can announce a message in place of sending it, unless `UCX_PROTOS` has left none."""
    candidates = link.tables[operation, datatype].candidates
    return next((each.protocol for each in candidates if not each.protocol.eager), None)
