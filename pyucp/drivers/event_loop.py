"""Lets an asyncio loop run a driver. This module is imported only once a loop is running.

A driver is attached at its first `await`, and stays so until it or the loop closes, or another thread takes it.
The loop watches its descriptors and its earliest timer; there is no task and no thread.
"""

from __future__ import annotations

import asyncio
import math
import os
import socket
import weakref
from collections.abc import Callable, Sequence, Sized
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Any, Final

from pyucp.base.errors import Canceled, Unsupported
from pyucp.drivers.driver import NEXT_TURN, Goal, Suspension, Watcher
from pyucp.drivers.poller import READABLE, WRITABLE

if TYPE_CHECKING:
    from pyucp.drivers.selector_driver import SelectorDriver

_LONGEST_TURN: Final = 500e-6  # seconds for which a task may go on polling, over all its awaits, before it yields
_MOST_SKIPS: Final = 64


class Pacer:
    """Decides, for one loop, how long an `await` polls before it yields.

    A reply on loopback comes sooner than a loop can sleep and wake. But polling must cost the other tasks little:
    it stops once one of them can run, and after it has failed it is skipped for more and more awaits.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.woken = 0  # tasks, ever
        self.nudged: set[LoopService] = set()  # the services that have a call in the loop's queue
        self._queue: Sized = getattr(loop, "_ready", ())  # only a hint: asyncio's own loops have it, uvloop has not
        self._turn_ends = 0.0
        self._skips = 0
        self._penalty = 0

    def turn_is_over(self) -> bool:
        """Whether the task has polled for so long, over several awaits, that it must let the loop go round."""
        now = monotonic()
        if not self._turn_ends:
            self._turn_ends = now + _LONGEST_TURN
        elif now >= self._turn_ends:
            self._turn_ends = 0.0
            return True
        return False

    def poll(self, drivers: Sequence[SelectorDriver], goal: Goal, spin_time: float) -> bool:
        """False if the task must be suspended."""
        if self._skips and not self.nudged:
            self._skips -= 1
        elif self._spin(drivers, goal, monotonic() + min(spin_time, _LONGEST_TURN)):
            return True
        self._turn_ends = 0.0
        return False

    def _spin(self, drivers: Sequence[SelectorDriver], goal: Goal, until: float) -> bool:
        woken, spun = self.woken, False
        while True:
            for driver in drivers:
                driver.visit()
            if goal.done:
                if spun:
                    self._penalty = 0
                return True
            if self.woken != woken or len(self._queue) > len(self.nudged):
                return False
            if self._skips:  # this round was only for the work that was known to be there
                self._skips -= 1
                return False
            if monotonic() >= until:
                self._skips = self._penalty
                self._penalty = min(2 * self._penalty + 1, _MOST_SKIPS)
                return False
            spun = True


_pacers: Final[weakref.WeakValueDictionary[int, Pacer]] = weakref.WeakValueDictionary()  # by the id of the loop


class _Waiter(Suspension):
    __slots__ = ("_service", "future")

    future: asyncio.Future[None]
    repeatable = True  # see `Driver.settle`

    def __init__(self, service: LoopService) -> None:
        self._service = service
        self.future = service.loop.create_future()
        service.waiters.add(self)

    def __call__(self) -> None:
        self._service.call(self.resume, None)

    def resume(self, error: Exception | None) -> None:
        self._service.waiters.discard(self)
        if self.future.done():
            return
        self._service.pacer.woken += 1
        if error is None:
            self.future.set_result(None)
        else:
            self.future.set_exception(error)

    def withdraw(self) -> bool:
        if ended := self.future.done():
            self._service.waiters.discard(self)
        return ended


class LoopService(Watcher):
    """One driver on one loop.

    The loop is given copies of the descriptors. So one that is closed, and whose number is used again before the
    loop has heard of it, is never taken for ours.
    """

    def __init__(self, driver: SelectorDriver, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.pacer = _pacers.setdefault(id(loop), Pacer(loop))
        self.waiters: set[_Waiter] = set()
        self._driver = driver
        self._thread = get_ident()
        self._process = os.getpid()
        self._attached = True
        self._due = False  # a round is coming or under way, so a nudge has nothing to add
        self._timer: asyncio.TimerHandle | None = None
        self._timer_time = math.inf
        self._copies: dict[int, int] = {}
        self._close_copies = weakref.finalize(self, _close_all, self._copies)
        try:
            for fd, events in driver.descriptors():
                self.on_watch(fd, events)
        except NotImplementedError:
            self._close_copies()
            raise Unsupported(
                f"{type(loop).__name__} cannot watch descriptors, so it cannot run a worker. Use a selector loop:"
                " asyncio.Runner(loop_factory=asyncio.SelectorEventLoop).run(main())"
            ) from None

    def suspend(self, goal: Goal) -> Suspension | None:
        driver = self._driver
        if self.pacer.turn_is_over():
            return NEXT_TURN
        if self.pacer.poll(driver.company(), goal, driver.spin_time):
            return None
        if self.pacer.nudged:
            self._doubt_nudges()
        self.plan()
        return _Waiter(self)

    def _doubt_nudges(self) -> None:
        """Ctrl-C can lose a call that the loop has taken off its queue, and no other would ever be made."""
        for service in list(self.pacer.nudged):
            service._due = False
            if service is not self:
                service.plan()

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call now in the loop's thread, and soon from any other."""
        if get_ident() != self._thread:
            try:
                self.loop.call_soon_threadsafe(function, *arguments)
            except RuntimeError:
                pass  # the loop is closed
        elif not self.loop.is_closed():
            function(*arguments)

    def plan(self) -> None:
        """The loop may sleep next: see that it wakes in time."""
        with self._driver.lock:
            if not self._attached:
                return
            wake = self._driver.prepare_sleep()
        if not wake:
            self.nudge()
        elif wake < self._timer_time or self._timer_time < monotonic():  # Ctrl-C can lose the timer's call too
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._timer_time = None, math.inf
            if wake < math.inf:
                self._timer = self.loop.call_later(wake - monotonic(), self._on_timer)
                self._timer_time = wake

    def nudge(self) -> None:
        if self.loop.is_closed():
            self.on_close()
        elif not self._due:
            self.pacer.nudged.add(self)
            self._due = True
            self.call(self.loop.call_soon, self._on_nudge)

    def on_watch(self, fd: int, events: int) -> None:
        if self.loop.is_closed():
            self.on_close()
        elif os.getpid() == self._process:
            self.call(self._replace_watch, fd, socket.dup(fd) if events else None, events)

    def on_close(self) -> None:
        self.detach(Canceled("the worker was closed"))

    def detach(self, error: Exception) -> None:
        """Tasks that still await get the error."""
        self._attached = False
        self.pacer.nudged.discard(self)
        if self.loop.is_closed() or os.getpid() != self._process:  # a forked child shares its parent's epoll
            self._close_copies()
        else:
            self.call(self._leave_loop, error)
        self._driver.forget_service(self)  # last, so that it is asked again if Ctrl-C strikes on the way

    def _leave_loop(self, error: Exception) -> None:
        for fd in list(self._copies):
            self._replace_watch(fd, None, 0)
        if self._timer is not None:
            self._timer.cancel()
        self._fail_waiters(error)

    def _replace_watch(self, fd: int, copy: int | None, events: int) -> None:
        if (old := self._copies.pop(fd, None)) is not None:
            self.loop.remove_reader(old)
            self.loop.remove_writer(old)
            socket.close(old)
        if copy is not None:
            self._copies[fd] = copy
            if events & READABLE:
                self.loop.add_reader(copy, self._serve)
            if events & WRITABLE:
                self.loop.add_writer(copy, self._serve)

    def _on_nudge(self) -> None:
        self._due = False
        self.pacer.nudged.discard(self)
        self._serve()

    def _on_timer(self) -> None:
        self._timer, self._timer_time = None, math.inf
        self._serve()

    def _serve(self) -> None:
        if not self._attached:
            return
        was_due = self._due
        try:
            self._due = True
            if self._driver.in_callback and self._driver.is_ours():
                self._driver.refuse_reentry()  # a loop that is run from inside a callback
            self._driver.visit()
        except Exception as exception:
            if not self._fail_waiters(exception):  # as a blocking wait would have raised it
                raise
        finally:
            self._due = was_due
            try:
                self.plan()
            except BaseException:  # Ctrl-C. The loop may yet run on, and would sleep through work
                self.plan()
                raise

    def _fail_waiters(self, error: Exception) -> bool:
        waiters = list(self.waiters)
        for waiter in waiters:
            waiter.resume(error)
        return bool(waiters)


def _close_all(copies: dict[int, int]) -> None:
    while copies:
        socket.close(copies.popitem()[1])
