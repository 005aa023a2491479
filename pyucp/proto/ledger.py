"""Keeps count of operations that the peer has yet to finish, for those who wait on all the earlier ones."""

from collections import OrderedDict
from collections.abc import Callable


class Ledger:
    __slots__ = ("_issued", "_waiters", "open")

    def __init__(self) -> None:
        self.open: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._issued = 0
        self._waiters: list[tuple[int, Callable[[], object]]] = []  # few, and an empty deque is large

    def add(self) -> int:
        self._issued += 1
        self.open[self._issued] = None
        return self._issued

    def settle(self, ticket: int) -> None:
        del self.open[ticket]
        waiters = self._waiters
        while waiters and waiters[0][0] < next(iter(self.open), self._issued + 1):
            waiters.pop(0)[1]()

    def when_settled(self, callback: Callable[[], object]) -> None:
        """Call back once all that is open now has been settled. Something must be."""
        self._waiters.append((self._issued, callback))

    def forget_waiters(self) -> None:
        self._waiters.clear()
