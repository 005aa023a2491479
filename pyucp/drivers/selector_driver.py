"""The driver for real descriptors and real time.

A wait polls for a short while, since a reply on loopback comes sooner than a sleeping process wakes.
Then it sleeps on the descriptors, so an idle worker uses no CPU. While input keeps coming from one source,
as in a ping-pong, it asks that source directly between two polls of all the others. If that goes on, the source is
*settled* until a sleep or input from another: most waits ask it before anything else, and it is unplugged from the
poller, since the system charges each arrival for telling that.

A driver belongs to the thread that used it last, which runs it with no lock. Only a round that is run on the
side, by a wait on a sibling or by an event loop, takes the lock; and so does the thread that takes the driver over.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import sys
from collections import deque
from collections.abc import Callable, Sequence
from random import Random
from threading import get_ident
from time import monotonic, perf_counter
from typing import TYPE_CHECKING

from pyucp.base.errors import InvalidParam, Unsupported
from pyucp.drivers.bell import Bell
from pyucp.drivers.descriptors import Descriptors
from pyucp.drivers.driver import Callback, Driver, Goal, Suspension, Timer, Watcher
from pyucp.drivers.poller import READABLE, WRITABLE, open_poller
from pyucp.drivers.waiting import seconds_until, wait_together
from pyucp.drivers.wakeup import Wakeup

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from pyucp.drivers.event_loop import LoopService

_EVENTS_PER_POLL = 32
# How often a steady source is asked in one round. Either way that takes about ten microseconds.
_DESCRIPTOR_SPINS = range(16)
_MEMORY_SPINS = range(128)
_ROUNDS_TO_SETTLE = 32  # enough to repay the unplugging, and a short wait on the wrong source
_SHORT_WAITS = 15  # between two polls of all the sources
_EXTRA_SPIN_TIMES = (0,) * 16 + (10,)  # in turn, each time that a wait has polled in vain
_TAKEN = "another thread used the worker while this one waited on it; create it with thread_mode='multi'"


class SelectorDriver(Driver):
    """`siblings` is shared by the drivers of one context. A wait also progresses those of its own thread."""

    follows_collector = True

    def __init__(self, siblings: list[SelectorDriver], spin_time: float) -> None:
        super().__init__(Random())
        self.spin_time = spin_time
        self.closed = False
        self.watchers: tuple[Watcher, ...] = ()
        self.spare_bells: list[Bell] = []
        self._poller, self.poller_fd = open_poller()
        self.known = Descriptors()
        self._watches = self.known.watched
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._last_source: Callback | None = None
        self._steady_source: Callback | None = None  # the last, if it was also the one before
        self._spins = _DESCRIPTOR_SPINS
        self._source_fd: int | None = None
        self._settled_round = 0
        self._short_waits = 0  # how many more may begin with the steady source alone
        self._unplugged: tuple[int, ...] = ()  # the steady source's descriptor, while the poller does not have it
        self._extra_spin_times = itertools.cycle(_EXTRA_SPIN_TIMES)
        self._soon: deque[Callback] = deque()
        self._timers: list[tuple[float, int, Timer]] = []
        self._timer_order = itertools.count()
        self._wakeup = Wakeup(self)
        self._services: dict[AbstractEventLoop, LoopService] = {}
        self._siblings = siblings
        try:
            self._join_siblings()
        except BaseException:  # Ctrl-C
            self.close()
            raise

    # For the stack.

    def now(self) -> float:
        return monotonic()

    def trace_time(self) -> float:
        return perf_counter()  # on Windows before Python 3.13, `monotonic` moves in steps of 16 ms

    def call_at(self, when: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (when, next(self._timer_order), timer))
        if self.watchers and self._timers[0][2] is timer:
            self._nudge()
        return timer

    def call_soon(self, callback: Callback) -> None:
        self._soon.append(callback)
        if self.watchers:
            self._nudge()
        if (loop := _running_loop()) is not None and loop not in self._services:
            self._offer(loop)  # the task may next await something that is not ours

    def defer(self, callback: Callback) -> None:
        super().defer(callback)
        self._nudge()

    def watch(self, fd: int, on_readable: Callback | None, on_writable: Callback | None = None) -> None:
        events, watched = _events(on_readable, on_writable), fd in self._watches
        self._note_source(None, None)
        try:
            if events:
                self._watches[fd] = events
                (self._poller.modify if watched else self._poller.register)(fd, events)
            elif watched:
                del self._watches[fd]
                self._poller.unregister(fd)
                self.known.note_unwatched(fd)
        finally:  # after Ctrl-C too: a ready descriptor with no callback would make every wait spin
            for callbacks, callback in (self._readers, on_readable), (self._writers, on_writable):
                if callback is not None:
                    callbacks[fd] = callback
                elif fd in callbacks:
                    del callbacks[fd]
        if self.poller_fd is None:
            for watcher in self.watchers:
                watcher.on_watch(fd, events)

    def add_poller(self, poll: Callable[[], int], arm: Callable[[], bool]) -> Callable[[], None]:
        remove = super().add_poller(poll, arm)
        self._nudge()  # whoever sleeps has not armed it

        def remove_and_forget() -> None:
            self._note_source(None, None)
            remove()

        return remove_and_forget

    def close(self) -> None:
        with self.lock:
            self.closed = True
            if self in self._siblings:  # else Ctrl-C has cut an earlier call short
                self._siblings.remove(self)
            for watcher in self.watchers:
                watcher.on_close()
            self._soon.clear()
            self._timers.clear()
            self.pollers = self._unplugged = ()
            self._wakeup.close()
            self._poller.close()
            while True:
                if not self.spare_bells:
                    break
                self.spare_bells.pop().close()
        super().close()

    # Progress and blocking waits.

    def progress(self) -> int:
        if self.thread != get_ident() or self.in_callback:
            self.refuse_reentry()
        return self._run_round()

    def run_until(self, goal: Goal, timeout: float | None, others: Sequence[Driver] = ()) -> bool:
        if self.thread != get_ident() or self.in_callback:
            self.refuse_reentry()
        if self._short_waits and (source := self._steady_source) and not self._soon and timeout != 0:
            self._short_waits -= 1
            self.round += 1
            try:
                self.in_callback = True
                for _ in self._spins:
                    if source():
                        break
                    continue  # for Ctrl-C: see test_loop_jumps.py
            finally:
                self.in_callback = False
            if self.deferred:
                self.settle()
            if goal.done:
                return True
        deadline = math.inf if timeout is None else monotonic() + timeout
        if others or len(self._siblings) > 1 or self.thread is None:
            return self._run_in_company(goal, deadline, others)
        spin_until, spin = 0.0, timeout != 0 and self.spin_time > 0
        while True:
            busy = self._run_round(spin)
            if goal.done:
                if spin and self.round > self._settled_round and not self.watchers:
                    self._short_waits = _SHORT_WAITS
                return True
            now = monotonic()
            if now >= deadline:
                return False
            if busy or not spin_until:
                spin_until = now + self.spin_time
            elif now < spin_until:
                continue
            elif extra := self.extra_spin_time():
                spin_until = now + extra
            else:
                self.refuse_if_taken()
                self._poller.poll(seconds_until(min(deadline, self.prepare_sleep())), 1)
                if self.thread != get_ident():
                    self._stop_if_seized()

    def extra_spin_time(self) -> float:
        """How much longer to poll in place of a sleep; mostly zero.

        Where waking takes longer than a wait polls, two peers that have slept once would find each other asleep at
        every later message. One long poll puts them back in step.
        """
        return next(self._extra_spin_times) * self.spin_time

    def visit(self) -> int:
        """A round on the side: none if the driver is another thread's, or is in the middle of one."""
        with self.lock:
            return self._run_round() if self.is_ours() and not self.in_callback else 0

    def company(self) -> Sequence[SelectorDriver]:
        """The drivers of the context that this thread may run."""
        if len(self._siblings) == 1:
            return (self,)
        ours = (None, get_ident())
        return [driver for driver in self._siblings.copy() if driver.thread in ours]

    def prepare_sleep(self) -> float:
        """Arm the pollers, and say when there will be work even if no descriptor stirs. Zero means now."""
        self._unsettle()
        if self._soon or self.deferred:
            return 0.0
        for _, arm in self.pollers:
            if not arm():
                return 0.0
        return self._timers[0][0] if self._timers else math.inf

    def descriptors(self) -> list[tuple[int, int]]:
        """What to sleep on, as (descriptor, events)."""
        if self.poller_fd is not None:
            return [(self.poller_fd, READABLE)]
        return list(self._watches.items())

    def _run_in_company(self, goal: Goal, deadline: float, others: Sequence[Driver]) -> bool:
        needed, company = [self], self.company()
        for other in others:
            if not isinstance(other, SelectorDriver):
                raise InvalidParam("one wait cannot cover both real and simulated workers")
            other.claim()
            needed.append(other)
            if other not in company:
                company = list(dict.fromkeys([*company, *other.company()]))
        for driver in company:
            if driver.in_callback and driver.is_ours():
                driver.refuse_reentry()
        return wait_together(company, needed, goal, deadline, self.spin_time)

    def _run_round(self, spin: bool = False) -> int:
        if self.closed:
            return 0
        self.round += 1
        try:
            self.in_callback = True
            count = self._run_soon() if self._soon else 0
            for fd, events in self._poller.poll(0, _EVENTS_PER_POLL):
                count += 1
                # Each callback may end any watch, so look again before each.
                if events != WRITABLE and (read := self._readers.get(fd)) and read() is True:
                    self._note_source(read if fd in self._readers else None, fd)
                if events != READABLE and fd in self._writers:
                    self._writers[fd]()
                continue  # for Ctrl-C: see test_loop_jumps.py
            for poller in self.pollers:
                if found := poller[0]():
                    count += found
                    self._note_source(poller[0] if poller in self.pollers else None, None)
                continue  # for Ctrl-C: see test_loop_jumps.py
            if self._timers:
                count += self._run_timers()
            if source := self._steady_source:
                if self.round == self._settled_round:
                    self._unplug()
                for _ in self._spins if spin and not count and not self.deferred else self._unplugged:
                    if source():
                        count += 1
                        break
                    continue  # for Ctrl-C: see test_loop_jumps.py
            if self.watchers and count and self.pollers:
                self._nudge()  # work may have used up the arming on which they sleep
        finally:
            self.in_callback = False
        if self.deferred:
            count += 1
            self.settle()
        return count

    def _note_source(self, source: Callback | None, fd: int | None) -> None:
        if source is self._last_source:
            self._steady_source = source
            return
        self._unsettle()
        self._steady_source, self._last_source, self._source_fd = None, source, fd
        self._spins = _MEMORY_SPINS if fd is None else _DESCRIPTOR_SPINS

    def _unplug(self) -> None:
        fd = self._source_fd
        if fd is not None and self.poller_fd is not None and not self.watchers and fd not in self._writers:
            self._unplugged = (fd,)
            self._poller.unregister(fd)

    def _unsettle(self) -> None:
        self._settled_round, self._short_waits = self.round + _ROUNDS_TO_SETTLE, 0
        for fd in self._unplugged:
            with contextlib.suppress(FileExistsError, KeyError):  # Ctrl-C has come between a note and its call
                self._poller.register(fd, READABLE)
            self._unplugged = ()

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

    # Threads.

    def claim(self, made: object = None) -> None:
        if self.thread != get_ident():
            with self.lock:
                self.thread = get_ident()
                for service in list(self._services.values()):
                    service.detach(RuntimeError(_TAKEN))
            self._follow_siblings()

    def is_ours(self) -> bool:
        return self.thread == get_ident() or self.thread is None

    def refuse_if_taken(self) -> None:
        if not self.is_ours():
            self._stop_if_seized()
            raise RuntimeError(_TAKEN)

    def seize(self, timeout: float) -> bool:
        """Take the driver as the process exits. False if its lock cannot be had.

        The lock is never released, so a daemon thread stops for good, and in silence, at its next use of the driver.
        """
        if not self.lock.acquire(timeout=timeout):
            return False
        if self.thread is not None:
            self.thread = get_ident()
        self.watchers = ()
        self._services.clear()
        return True

    def _stop_if_seized(self) -> None:
        with self.lock:
            pass

    def refuse_reentry(self) -> None:
        self.claim()
        with self.lock:  # where threads share the driver, another's round is waited for
            super().refuse_reentry()

    def take_missed_work(self) -> bool:
        """Whether other threads have finished anything since this one last asked."""
        return False

    def _join_siblings(self) -> None:
        self._siblings.append(self)
        self._follow_siblings()

    # Those who sleep elsewhere.

    def add_watcher(self, watcher: Watcher) -> None:
        with self.lock:
            if watcher not in self.watchers:
                self.watchers += (watcher,)

    def remove_watcher(self, watcher: Watcher) -> None:
        with self.lock:
            self.watchers = tuple(other for other in self.watchers if other is not watcher)

    def _nudge(self) -> None:
        for watcher in self.watchers:
            watcher.nudge()

    def fileno(self) -> int:
        self._refuse_if_closed()
        return self._wakeup.fileno()

    def arm(self) -> bool:
        self._refuse_if_closed()
        self.claim()
        return self._wakeup.arm()

    def signal(self) -> None:
        self._wakeup.signal()

    def wait(self, timeout: float | None) -> bool:
        self._refuse_if_closed()
        self.refuse_reentry()
        return self._wakeup.wait(math.inf if timeout is None else monotonic() + timeout)

    def _refuse_if_closed(self) -> None:
        if self.closed:
            raise InvalidParam("the worker is closed")

    # asyncio.

    def suspend(self, goal: Goal) -> Suspension | None:
        return self._service().suspend(goal)

    def serve(self) -> None:
        self._service()

    def forget_service(self, service: LoopService) -> None:
        self._services.pop(service.loop, None)
        self.remove_watcher(service)

    def _service(self) -> LoopService:
        loop = _running_loop()
        if loop is None:
            raise RuntimeError("no asyncio loop is running in this thread; without one, use request.wait()")
        if self.thread != get_ident():
            self.claim()
        service = self._services.get(loop)
        if service is None:
            self._refuse_if_closed()
            service = self._attach(loop)
        if len(self._siblings) > 1:
            for driver in self.company():
                if loop not in driver._services:
                    driver._offer(loop)
        return service

    def _attach(self, loop: AbstractEventLoop) -> LoopService:
        from pyucp.drivers.event_loop import LoopService  # only now, since it imports asyncio

        with self.lock:
            for stale in [service for service in self._services.values() if service.loop.is_closed()]:
                stale.on_close()
            self.add_watcher(service := LoopService(self, loop))
            self._services[loop] = service  # last: after Ctrl-C, one that is listed and never nudged would sleep on
        service.plan()
        return service

    def _offer(self, loop: AbstractEventLoop) -> None:
        """Attach, though nobody awaits this driver. So a loop that cannot run it is no error."""
        with self.lock:
            if self.is_ours() and not self.closed and loop not in self._services:
                try:
                    self._attach(loop)
                except Unsupported:
                    pass

    def _follow_siblings(self) -> None:
        """A driver that is new to this thread joins the loop that runs the others."""
        loop = _running_loop()
        if loop is not None and any(loop in driver._services for driver in self._siblings.copy()):
            self._offer(loop)


def _running_loop() -> AbstractEventLoop | None:
    """A program that has not imported asyncio has no loop, and is not made to import it."""
    get_loop = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return None if get_loop is None else get_loop()


def _events(on_readable: Callback | None, on_writable: Callback | None) -> int:
    return (READABLE if on_readable else 0) | (WRITABLE if on_writable else 0)
