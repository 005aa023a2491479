"""Keeps count of the operations that the peer has yet to finish, for a flush or a fence to wait on."""

from collections import OrderedDict
from collections.abc import Callable


class Ledger:
    """A set of unfinished operations, each known by a serial number called its ticket.

    A flush must wait for the operations that came before it, and not for later ones. A plain count could not tell them
    apart, since they may finish in any order.
    """

    __slots__ = ("_issued", "_waiters", "open")

    def __init__(self) -> None:
        self.open: OrderedDict[int, None] = OrderedDict()  # These are the unfinished tickets, oldest first.
        self._issued = 0
        # Each waiter has the last ticket that it waits for. There are few, and a list takes less memory than a deque.
        self._waiters: list[tuple[int, Callable[[], object]]] = []

    def add(self) -> int:
        """Note that an operation has begun, and give its ticket."""
        self._issued += 1
        self.open[self._issued] = None
        return self._issued

    def retire(self, ticket: int) -> None:
        """Note that an operation has finished, and call each waiter for whom it was the last."""
        del self.open[ticket]
        waiters = self._waiters
        while waiters and waiters[0][0] < next(iter(self.open), self._issued + 1):
            waiters.pop(0)[1]()

    def when_retired(self, callback: Callable[[], object]) -> None:
        """Call back once every ticket that is open now has been retired. At least one must be open."""
        self._waiters.append((self._issued, callback))

    def forget_waiters(self) -> None:
        self._waiters.clear()


class Sends:
    """What a flush needs to know of the data that has been sent on one link."""

    __slots__ = ("confirmed", "cut_short", "held_back", "posted", "unfinished")

    def __init__(self) -> None:
        self.posted = 0  # So many sends have carried data to the peer.
        self.confirmed = 0  # A flush has shown that the peer has so many of those.
        self.held_back = Ledger()  # These eager messages went as a rendezvous, since the peer had no room for them.
        self.unfinished = Ledger()  # These have begun and have more to do, such as a put that has yet to send its ATP.
        self.cut_short = False  # The end of the link has aborted a send.

    @property
    def unconfirmed(self) -> int:
        return self.posted - self.confirmed

    def count(self) -> None:
        """Note that something is sent which no earlier flush covers."""
        self.posted += 1

    def confirm(self, covered: int) -> None:
        """Note that the peer has the first `covered` sends, or that nobody cares any more whether it has."""
        self.confirmed = max(self.confirmed, covered)
