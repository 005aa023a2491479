"""A blocking wait that covers several drivers, or one that other threads use too.

No wake-up is lost, because a sleeper joins a driver's watchers and looks at its state under one hold of the
driver's lock, and whatever changes that state later does so under the lock, and then tells the watchers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any

from pyucp.drivers.bell import Bell
from pyucp.drivers.driver import Goal, Watcher
from pyucp.drivers.poller import LONGEST_SLEEP, READABLE, sleep_on

if TYPE_CHECKING:
    from pyucp.drivers.selector_driver import SelectorDriver


class Sleeper(Watcher):
    """A sleeping thread, which others can wake. With no goal, anything that they finish wakes it."""

    def __init__(self, driver: SelectorDriver, goal: Goal | None) -> None:
        self.woken = False
        self._driver = driver
        self._goal = goal
        with driver.lock:
            self._bell = driver.spare_bells.pop() if driver.spare_bells else Bell()

    def nudge(self) -> None:
        if not self.woken:
            self.woken = True
            self._bell.ring()

    def on_finished(self) -> None:
        if self._goal is None or self._goal.done:
            self.nudge()

    def sleep(self, drivers: Sequence[SelectorDriver], deadline: float) -> bool:
        """Once only. False if nothing happened before the deadline."""
        try:
            wake, watches = _prepare(drivers, deadline, self)
            if self._goal is not None and self._goal.done:
                return True
            ready = sleep_on([*watches, (self._bell.fileno(), READABLE)], seconds_until(wake))
            return ready or (wake < deadline and wake <= monotonic())
        except OSError:
            if not self.woken:
                raise
            return True  # another thread closed one of the descriptors
        finally:
            for driver in drivers:
                driver.remove_watcher(self)
            self._return_bell()

    def _return_bell(self) -> None:
        with self._driver.lock:
            self.woken = True
            if self._driver.closed:
                self._bell.close()
            else:
                self._bell.silence()
                self._driver.spare_bells.append(self._bell)


def wait_together(
    drivers: Sequence[SelectorDriver], needed: Sequence[SelectorDriver], goal: Goal, deadline: float, spin_time: float
) -> bool:
    """Run `drivers` until the goal is done. It cannot be without those that are `needed`."""
    shared = [driver for driver in drivers if driver.thread is None]
    if not shared:
        return _run(drivers, needed, goal, deadline, spin_time, None)
    with unlocked(shared):
        return _run(drivers, needed, goal, deadline, spin_time, shared[0])


def _run(
    drivers: Sequence[SelectorDriver],
    needed: Sequence[SelectorDriver],
    goal: Goal,
    deadline: float,
    spin_time: float,
    shared: SelectorDriver | None,
) -> bool:
    spin_until = 0.0
    while True:
        busy = 0
        for driver in drivers:
            busy += driver.visit()
        if goal.done:
            return True
        now = monotonic()
        if now >= deadline:
            return False
        if busy or not spin_until:
            spin_until = now + spin_time
        elif now < spin_until:
            continue
        elif extra := needed[0].extra_spin_time():
            spin_until = now + extra
        else:
            for driver in needed:
                driver.refuse_if_taken()
            if shared is None:
                wake, watches = _prepare(drivers, deadline, None)
                sleep_on(watches, seconds_until(wake))
            else:
                Sleeper(shared, goal).sleep(drivers, deadline)


def _prepare(
    drivers: Sequence[SelectorDriver], wake: float, sleeper: Sleeper | None
) -> tuple[float, list[tuple[int, int]]]:
    """When to wake at the latest, and on which descriptors."""
    watches: list[tuple[int, int]] = []
    for driver in drivers:
        with driver.lock:
            if driver.is_ours() and not driver.closed:
                wake = min(wake, driver.prepare_sleep())
                watches += driver.descriptors()
                if sleeper is not None:
                    driver.add_watcher(sleeper)
    return wake, watches


def seconds_until(wake: float) -> float:
    return min(max(wake - monotonic(), 0.0), LONGEST_SLEEP)


@contextlib.contextmanager
def unlocked(drivers: Sequence[SelectorDriver]) -> Iterator[None]:
    """Let go of the drivers' locks, however deeply this thread holds them, as `threading.Condition.wait` does."""
    held: list[tuple[Any, object]] = []
    try:
        for driver in drivers:
            lock: Any = driver.lock
            if lock._is_owned():
                held.append((lock, lock._release_save()))
            continue  # for Ctrl-C: see test_loop_jumps.py
        yield
    finally:
        for lock, depth in held:
            lock._acquire_restore(depth)
