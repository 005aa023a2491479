"""Counts how many frames a channel may send before the peer reads some (`uct/ib/rc/base/rc_iface.c`).

The sender alone chooses the size of its window. When half is left it makes a soft request, which the peer answers on
its next frame. When a quarter is left it makes a hard request, which the peer answers at once. A grant fills the window
whatever is left. To hold a sender back, the receiver withholds its grant, and owes it, since the sender asks only once.
"""

from typing import Final

from pyucp.transports.verbs.wire import BARE_GRANT, GRANT, HARD_REQUEST, SOFT_REQUEST

WINDOW: Final = 512

_REQUESTS: Final = {WINDOW // 2: SOFT_REQUEST, WINDOW // 4: HARD_REQUEST}  # The key is the number of credits left.


class Credits:
    """The credit window of one channel, and the grants that it owes to its peer."""

    __slots__ = ("_grant", "_owed", "_withholding", "left")

    def __init__(self) -> None:
        self.left = WINDOW
        self._grant = 0  # This is GRANT if our next frame is to carry one.
        self._withholding = False
        self._owed = False  # A request is unanswered because grants are withheld.

    def spend(self) -> int:
        """Use one credit, and give the bits for the header of the frame that is sent."""
        bits = _REQUESTS.get(self.left, 0) | self._grant
        self.left -= 1
        self._grant = 0
        return bits

    def note(self, header: int) -> bool:
        """Take in the bits of a header that has come, and say whether a bare grant is due at once."""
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
        """Answer requests again, and say whether a bare grant is due at once."""
        owed, self._owed, self._withholding = self._owed, False, False
        return owed
