"""Sleeping on a worker from a loop of the user's own (`ucp_worker_get_efd`, `_arm`, `_signal` and `_wait`).

The user's descriptor is a second poller, which holds the driver's poller and a `WakeupPipe`. Progress never
reads that pipe, so a signal stays until `arm` takes it. Neither is opened until the user asks for the descriptor.
"""

from __future__ import annotations

import math
import threading
from time import monotonic
from typing import TYPE_CHECKING

from pyucp.base.errors import Unsupported
from pyucp.drivers.driver import Watcher
from pyucp.drivers.poller import READABLE, Poller, open_poller
from pyucp.drivers.waiting import Sleeper, unlocked
from pyucp.drivers.wakeup_pipe import WakeupPipe

if TYPE_CHECKING:
    from pyucp.drivers.selector_driver import SelectorDriver


class Wakeup(Watcher):
    """The wakeup state of one worker. `Driver` describes the public calls, which have the same names."""

    def __init__(self, driver: SelectorDriver) -> None:
        self._driver = driver
        self._signalled = False  # `signal` has been called, and no `arm` or `wait` has taken the signal yet.
        self._armed = False  # The next new work must make the descriptor readable.
        self._sleepers: list[Sleeper] = []  # These are the threads that are in `wait`.
        self._pipe: WakeupPipe | None = None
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
            self._poller, self._fd, self._pipe = poller, fd, WakeupPipe()
            poller.register(self._driver.poller_fd, READABLE)
            poller.register(self._pipe.fileno(), READABLE)
            if self._signalled or (self._armed and not self.arm()):  # An earlier call had no pipe to push to.
                self._pipe.push()
        return self._fd

    def arm(self) -> bool:
        if self._pipe is not None:
            # The pipe is drained before the flag is read, so a signal in between leaves one or the other set.
            self._pipe.drain()
        self._armed = True
        self._driver.add_watcher(self)
        if self._take_news() or (wake := self._driver.prepare_sleep()) <= monotonic():
            return False
        if self._pipe is not None and wake < self._alarm_time:
            self._set_alarm(wake)
        return True

    def signal(self) -> None:
        """Wake the user's loop and every `wait`. This takes no lock, so that a signal handler may call it."""
        self._signalled = True
        if self._pipe is not None:
            self._pipe.push()
        for sleeper in self._sleepers.copy():
            sleeper.wake()

    def wait(self, deadline: float) -> bool:
        driver = self._driver
        while True:
            sleeper = Sleeper(driver, None)
            try:
                self._sleepers.append(sleeper)
                driver.add_watcher(sleeper)
                if self._take_news() or driver.closed:
                    sleeper.wake()
                with unlocked([driver]):
                    happened = sleeper.sleep([driver], deadline)
            finally:
                self._sleepers.remove(sleeper)
            if self._take_news() or happened:
                return True
            if monotonic() >= deadline:
                return False

    def wake(self) -> None:
        if self._armed and self._pipe is not None:
            self._armed = False
            self._pipe.push()

    on_finished = wake

    def close(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        if self._poller is not None and self._pipe is not None:
            self._poller.close()
            self._pipe.close()

    def _take_news(self) -> bool:
        """Whether a signal has come, or another thread has finished something, since the last call."""
        missed = self._driver.take_missed_work()
        if self._signalled:
            self._signalled = False
            return True
        return missed

    def _set_alarm(self, when: float) -> None:
        """Have a thread make the descriptor readable at `when`, since the user's loop knows nothing of our timers."""
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_time = when
        self._alarm = threading.Timer(min(when - monotonic(), threading.TIMEOUT_MAX), self._on_alarm)
        self._alarm.daemon = True
        self._alarm.start()

    def _on_alarm(self) -> None:
        assert self._pipe is not None
        self._alarm_time = math.inf
        self._pipe.push()
