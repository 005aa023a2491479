"""The receiver's half of flow control: a request for credit is answered as soon as the sender's account has room."""

import functools
from typing import Final

from pyucp.base.errors import ProtocolError
from pyucp.proto.engine import Engine
from pyucp.proto.flow.budget import CREDIT_MARGIN, ENTRY_SIZE, RTS_SIZE, Account
from pyucp.proto.flow.window import Credit
from pyucp.proto.flow.wire import CREDIT_GRANT, CREDIT_REQUEST, Family, checked_family
from pyucp.proto.link import Link
from pyucp.transports.base import Origin

_MOST_RTS: Final = 256  # One grant is for up to this many RTS frames.


class _CreditRequest:
    """A sender's unanswered request for credit.

    The budget calls it whenever the account may have room. It answers True once the sender has been given credit for
    data.
    """

    def __init__(self, link: Link, account: Account, wanted: int, takes_rts: bool) -> None:
        self._link = link
        self._account = account
        self._wanted = max(wanted, ENTRY_SIZE)
        self._takes_rts = takes_rts
        self._granted_rts = False

    def __call__(self) -> bool:
        account, budget = self._account, self._account.budget
        if self._link.error is not None:
            return True
        # Credit that has been granted may never be spent, so it is not taken from the budget. Instead each sender's
        # window shrinks as more senders turn up.
        window = budget.limit // (8 * max(2, len(budget.accounts[account.family])))
        room = account.room_for_data
        # A sender whose data has all been taken always gets on, however large its message or full the budget.
        if room < self._wanted and not self._takes_rts and not account.held:
            room = self._wanted
        if room < self._wanted and self._takes_rts and not self._granted_rts:
            room_for_rts = max(account.room_for_rts, 0 if account.held else RTS_SIZE)
            if room_for_rts >= RTS_SIZE:
                self._grant(min(room_for_rts, _MOST_RTS * RTS_SIZE), eager=False)
                # The blocked message now goes by rendezvous. The request stays, so that later ones need not.
                self._granted_rts, self._wanted = True, max(window, ENTRY_SIZE)
        if room < self._wanted:
            return False
        self._grant(min(room, max(window, self._wanted)), eager=True)
        return True

    def _grant(self, size: int, *, eager: bool) -> None:
        """Send a grant, and raise what the account may hold before its sender counts as ignoring its credit."""
        account, link = self._account, self._link
        # The rest of the last window may still be on its way.
        account.allowed = min(account.held + CREDIT_MARGIN * max(size, account.window), account.budget.ceiling)
        account.window = size
        link.send_control(CREDIT_GRANT.am_id, CREDIT_GRANT.pack(link.remote_id, account.family, size, eager))


def _reassure(link: Link, family: Family) -> None:
    """Tell a sender that is held back that its data is being taken, so that its close goes on waiting."""
    link.send_control(CREDIT_GRANT.am_id, CREDIT_GRANT.pack(link.remote_id, family, 0, True))


def handle_credit_frames(engine: Engine) -> None:
    """Install the handlers for both of flow control's frames, since every worker is a sender and a receiver."""

    def on_request(frame: memoryview, origin: Origin) -> None:
        link_id, family, wanted, takes_rts = CREDIT_REQUEST.parse(frame)
        account = engine.budget.accounts[checked_family(family)][origin]
        if (link := engine.links.find(link_id)) is not None:
            account.request = _CreditRequest(link, account, wanted, bool(takes_rts))
            account.reassure = functools.partial(_reassure, link, account.family)
            engine.budget.wait_for_room(account)

    def on_grant(frame: memoryview, origin: Origin) -> None:
        link_id, family, size, eager = CREDIT_GRANT.parse(frame)
        if (link := engine.links.find(link_id)) is None:
            return
        credit = link.part(Credit)
        if (window := credit.windows.get(checked_family(family))) is None or not (eager or family == Family.TAG):
            raise ProtocolError("a CREDIT_GRANT came that no request had asked for")
        credit.grants += 1
        if size:
            window.on_grant(size, bool(eager))
            link.on_room()

    engine.handle(CREDIT_REQUEST, on_request)
    engine.handle(CREDIT_GRANT, on_grant)
