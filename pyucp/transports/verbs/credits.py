"""The credit window of one channel (`uct/ib/rc/base/rc_iface.c`): how many frames may go before the peer reads some.

The size is the sender's own affair. A receiver only answers requests, and a grant fills the window whatever is left.
To hold a sender back, the receiver withholds its answers. The sender asks only once, so they are owed until then.
"""

from typing import Final

from pyucp.transports.verbs.wire import BARE_GRANT, GRANT, HARD_REQUEST, SOFT_REQUEST

WINDOW: Final = 512

_REQUESTS: Final = {WINDOW // 2: SOFT_REQUEST, WINDOW // 4: HARD_REQUEST}  # by the credits left


class Credits:
    __slots__ = ("_grant", "_owed", "_withholding", "left")

    def __init__(self) -> None:
        self.left = WINDOW
        self._grant = 0  # the bit for our next frame
        self._withholding = False
        self._owed = False  # a request is unanswered, since grants are withheld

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
        if self._withholding:
            self._owed |= bool(header & (SOFT_REQUEST | HARD_REQUEST))
            return False
        if header & SOFT_REQUEST:
            self._grant = GRANT
            return False
        return bool(header & HARD_REQUEST)

    def withhold(self) -> None:
        """Grant nothing more, not even what was to go with our next frame."""
        self._owed |= bool(self._grant)
        self._withholding, self._grant = True, 0

    def release(self) -> bool:
        """Answer requests again. True if a bare grant is due at once."""
        owed, self._owed, self._withholding = self._owed, False, False
        return owed
