"""The driver for real descriptors and real time.

A wait polls for a short while, since a reply on loopback comes sooner than a sleeping process wakes.
Then it sleeps on the descriptors, so an idle worker uses no CPU.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from random import Random
from threading import get_ident
from time import monotonic

from pyucp.base.driver import Callback, Driver, Goal, Timer
from pyucp.base.errors import InvalidParam
from pyucp.base.poller import LONGEST_SLEEP, READABLE, WRITABLE, open_poller, sleep_on

_EVENTS_PER_POLL = 32


class SelectorDriver(Driver):
    """`siblings` is shared by the drivers of one context. A wait also progresses those of its own thread."""

    def __init__(self, siblings: list["SelectorDriver"], spin_time: float) -> None:
        super().__init__(Random())
        self._poller, self._poller_fd = open_poller()
        self._watches: dict[int, tuple[Callback | None, Callback | None]] = {}
        self._soon: deque[Callback] = deque()
        self._timers: list[tuple[float, int, Timer]] = []
        self._timer_order = itertools.count()
        self._spin_time = spin_time
        self._thread = get_ident()  # the thread that made the worker, or last ran it
        self._closed = False
        self._siblings = siblings
        siblings.append(self)

    def now(self) -> float:
        return monotonic()

    def call_at(self, when: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (when, next(self._timer_order), timer))
        return timer

    def call_soon(self, callback: Callback) -> None:
        self._soon.append(callback)

    def watch(self, fd: int, on_readable: Callback | None, on_writable: Callback | None = None) -> None:
        if events := _events(on_readable, on_writable):
            (self._poller.modify if fd in self._watches else self._poller.register)(fd, events)
            self._watches[fd] = on_readable, on_writable
        elif self._watches.pop(fd, None):
            self._poller.unregister(fd)

    def progress(self) -> int:
        self.refuse_reentry()
        self._thread = get_ident()
        return self._run_round()

    def run_until(self, goal: Goal, timeout: float | None, others: Sequence[Driver] = ()) -> bool:
        self.refuse_reentry()
        self._thread = get_ident()
        company = self._company(others) if others or len(self._siblings) > 1 else ()
        deadline = math.inf if timeout is None else monotonic() + timeout
        spin_until = 0.0
        while True:
            busy = self._run_round()
            for driver in company:
                if driver._thread == self._thread:
                    busy += driver._run_round()
            if goal.done:
                return True
            now = monotonic()
            if now >= deadline:
                return False
            if busy or not spin_until:
                spin_until = now + self._spin_time
            elif now >= spin_until:
                self._sleep(company, deadline)

    def close(self) -> None:
        self._closed = True
        self._siblings.remove(self)
        self._soon.clear()
        self._timers.clear()
        self._poller.close()

    def _run_round(self) -> int:
        if self._closed:
            return 0
        self.round += 1
        count = self._run_soon() if self._soon else 0
        watches = self._watches
        for fd, events in self._poller.poll(0, _EVENTS_PER_POLL):
            count += 1
            # Each callback may end any watch, so look again before each.
            if events & ~WRITABLE and (watch := watches.get(fd)) and watch[0]:
                watch[0]()
            if events & ~READABLE and (watch := watches.get(fd)) and watch[1]:
                watch[1]()
        if self._timers:
            count += self._run_timers()
        if self.deferred:
            count += 1
            self.settle()
        return count

    def _run_soon(self) -> int:
        soon = self._soon
        count = len(soon)
        for _ in range(count):
            soon[0]()  # taken off only afterwards, so that Ctrl-C cannot lose it
            soon.popleft()
        return count

    def _run_timers(self) -> int:
        timers, now, count = self._timers, monotonic(), 0
        while timers and (timers[0][0] <= now or timers[0][2].callback is None):
            if callback := heapq.heappop(timers)[2].callback:
                count += 1
                callback()
        return count

    def _company(self, others: Sequence[Driver]) -> list["SelectorDriver"]:
        """The other drivers that a wait on this one and on `others` runs."""
        company = dict.fromkeys(self._siblings)
        for other in others:
            if not isinstance(other, SelectorDriver):
                raise InvalidParam("one wait cannot cover both real and simulated workers")
            other._thread = self._thread
            company.update(dict.fromkeys(other._siblings))
        ours = [driver for driver in company if driver is not self and driver._thread == self._thread]
        for driver in ours:
            driver.refuse_reentry()
        return ours

    def _wake_time(self) -> float:
        """When there will be work even if no descriptor stirs."""
        if self._soon or self.deferred:
            return 0.0
        return self._timers[0][0] if self._timers else math.inf

    def _descriptors(self) -> Iterable[tuple[int, int]]:
        if self._poller_fd is not None:
            return [(self._poller_fd, READABLE)]
        return [(fd, _events(*watch)) for fd, watch in self._watches.items()]

    def _sleep(self, company: Sequence["SelectorDriver"], deadline: float) -> None:
        drivers = [driver for driver in (self, *company) if not driver._closed and driver._thread == self._thread]
        wake = min([deadline, *(driver._wake_time() for driver in drivers)])
        timeout = min(max(wake - monotonic(), 0.0), LONGEST_SLEEP)
        if drivers == [self]:
            self._poller.poll(timeout, 1)
        else:
            sleep_on((watch for driver in drivers for watch in driver._descriptors()), timeout)


def _events(on_readable: Callback | None, on_writable: Callback | None) -> int:
    return (READABLE if on_readable else 0) | (WRITABLE if on_writable else 0)
