"""Which thread may run a driver (`UCS_THREAD_MODE_SERIALIZED`).

A driver belongs to the thread that used it last, and that thread runs it with no lock. Another thread takes it over
simply by using it, and the program must see to it that the two do not do so at once.

The program cannot see to that for a round that it never asked for: one that is run by a wait on a sibling, or by an
event loop. So such a round takes the driver's lock and checks the owner, and a change of owner takes the lock too.
"""

import abc
from collections.abc import Sequence
from random import Random
from threading import get_ident
from typing import Final, Self

from pyucp.drivers.driver import Driver

TAKEN: Final = "another thread used the worker while this one waited on it; create it with thread_mode='multi'"


class OwnedDriver(Driver):
    """The part of a real driver that follows its owning thread. All drivers of one context share `siblings`."""

    def __init__(self, siblings: list[Self]) -> None:
        super().__init__(Random())
        self.siblings = siblings

    @abc.abstractmethod
    def _leave_old_thread(self) -> None:
        """Drop what tied the driver to its last owner. The lock is held."""

    @abc.abstractmethod
    def _enter_new_thread(self) -> None:
        """Tie the driver to the calling thread, which now owns it."""

    def claim(self) -> None:
        if self.thread != get_ident():
            with self.lock:
                self.thread = get_ident()
                self._leave_old_thread()
            self._enter_new_thread()

    def is_ours(self) -> bool:
        """Whether the calling thread may run the driver without taking it over."""
        return self.thread == get_ident() or self.thread is None

    def our_siblings(self) -> Sequence[Self]:
        """The drivers of the context that the calling thread may run. The caller has claimed this one."""
        if len(self.siblings) == 1:
            return (self,)
        ours = (None, get_ident())
        return [driver for driver in self.siblings.copy() if driver.thread in ours]

    def refuse_if_taken(self) -> None:
        """Raise in a wait whose driver another thread has taken, since the wait can no longer run it."""
        if not self.is_ours():
            self._block_if_seized()
            raise RuntimeError(TAKEN)

    def refuse_reentry(self) -> None:
        self.claim()
        with self.lock:  # Where threads share the driver, another thread's round is no re-entry, and is waited for.
            super().refuse_reentry()

    def seize(self, timeout: float) -> bool:
        """Take the driver for good, as the process exits. False if its lock cannot be had in time.

        The lock is never released, so a daemon thread stops for good, and in silence, at its next use of the driver.
        """
        if not self.lock.acquire(timeout=timeout):
            return False
        if self.thread is not None:
            self.thread = get_ident()
        return True

    def take_missed_work(self) -> bool:
        """Whether other threads have finished anything since this one last asked. Only a shared driver says yes."""
        return False

    def _join_siblings(self: Self) -> None:
        """Let the waits of the siblings find the driver. A subclass calls this once the driver is complete."""
        self.siblings.append(self)
        self._enter_new_thread()

    def _block_if_seized(self) -> None:
        """Never return if the exiting process has seized the driver."""
        with self.lock:
            pass
