"""Sleeping on a worker from a loop of the user's own (`ucp_worker_get_efd`, `_arm`, `_signal` and `_wait`).

The user's descriptor is a second poller, which holds the driver's poller and a bell. Progress never sees the
bell, so a signal stays until `arm` takes it. Nothing is opened until it is asked for.
"""

from __future__ import annotations

import math
import threading
from time import monotonic
from typing import TYPE_CHECKING

from pyucp.base.errors import Unsupported
from pyucp.drivers.bell import Bell
from pyucp.drivers.driver import Watcher
from pyucp.drivers.poller import READABLE, Poller, open_poller
from pyucp.drivers.waiting import Sleeper, unlocked

if TYPE_CHECKING:
    from pyucp.drivers.selector_driver import SelectorDriver


class Wakeup(Watcher):
    """After an `arm`, the first new work rings the bell."""

    def __init__(self, driver: SelectorDriver) -> None:
        self._driver = driver
        self._signalled = False
        self._armed = False
        self._sleepers: list[Sleeper] = []
        self._bell: Bell | None = None
        self._poller: Poller | None = None
        self._fd = -1
        self._alarm: threading.Timer | None = None
        self._alarm_time = math.inf

    def fileno(self) -> int:
        if self._poller is None:
            if self._driver.poller_fd is None:
                raise Unsupported("this system has no descriptor that stands for many; use worker.wait() or asyncio")
            poller, fd = open_poller()
            assert fd is not None
            self._poller, self._fd, self._bell = poller, fd, Bell()
            poller.register(self._driver.poller_fd, READABLE)
            poller.register(self._bell.fileno(), READABLE)
            if self._signalled or (self._armed and not self.arm()):  # an earlier `arm` had no bell to set
                self._bell.ring()
        return self._fd

    def arm(self) -> bool:
        if self._bell is not None:
            self._bell.silence()  # before the flag is read, so that a signal in between leaves one or the other
        self._armed = True
        self._driver.add_watcher(self)
        if self._take_news() or (wake := self._driver.prepare_sleep()) <= monotonic():
            return False
        if self._bell is not None and wake < self._alarm_time:
            self._set_alarm(wake)
        return True

    def signal(self) -> None:
        """Takes no lock, so that a signal handler may call it."""
        self._signalled = True
        if self._bell is not None:
            self._bell.ring()
        for sleeper in self._sleepers.copy():
            sleeper.nudge()

    def wait(self, deadline: float) -> bool:
        driver = self._driver
        while True:
            sleeper = Sleeper(driver, None)
            try:
                self._sleepers.append(sleeper)
                driver.add_watcher(sleeper)
                if self._take_news() or driver.closed:
                    sleeper.nudge()
                with unlocked([driver]):
                    happened = sleeper.sleep([driver], deadline)
            finally:
                self._sleepers.remove(sleeper)
            if self._take_news() or happened:
                return True
            if monotonic() >= deadline:
                return False

    def nudge(self) -> None:
        if self._armed and self._bell is not None:
            self._armed = False
            self._bell.ring()

    on_finished = nudge

    def close(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        if self._poller is not None and self._bell is not None:
            self._poller.close()
            self._bell.close()

    def _take_news(self) -> bool:
        missed = self._driver.take_missed_work()
        if self._signalled:
            self._signalled = False
            return True
        return missed

    def _set_alarm(self, when: float) -> None:
        """The user's loop knows nothing of our timers, so a thread rings for the earliest. It does nothing else."""
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_time = when
        self._alarm = threading.Timer(min(when - monotonic(), threading.TIMEOUT_MAX), self._on_alarm)
        self._alarm.daemon = True
        self._alarm.start()

    def _on_alarm(self) -> None:
        assert self._bell is not None
        self._alarm_time = math.inf
        self._bell.ring()
