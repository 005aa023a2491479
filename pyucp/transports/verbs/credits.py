"""The credit window of one channel (`uct/ib/rc/base/rc_iface.c`): how many frames may go before the peer reads some.

The size is the sender's own affair. A receiver only answers requests, and a grant fills the window whatever is left.
"""

from typing import Final

from pyucp.transports.verbs.wire import BARE_GRANT, GRANT, HARD_REQUEST, SOFT_REQUEST

WINDOW: Final = 512

_REQUESTS: Final = {WINDOW // 2: SOFT_REQUEST, WINDOW // 4: HARD_REQUEST}  # by the credits left


class Credits:
    __slots__ = ("_grant", "left")

    def __init__(self) -> None:
        self.left = WINDOW
        self._grant = 0

    def spend(self) -> int:
        """Gives the bits for the header of the frame that is sent."""
        bits = _REQUESTS.get(self.left, 0) | self._grant
        self.left -= 1
        self._grant = 0
        return bits

    def note(self, header: int) -> bool:
        """Take in the bits of a header that has come. True if a bare grant is due at once."""
        if header & GRANT:
            self.left = WINDOW
        if header >= BARE_GRANT:
            return False
        if header & SOFT_REQUEST:
            self._grant = GRANT
            return False
        return bool(header & HARD_REQUEST)
