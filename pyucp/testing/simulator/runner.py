"""Waiting in a simulation: whichever worker waits, the whole network moves, and nothing hangs."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from random import Random
from typing import Final

from pyucp.base.errors import InvalidParam, Unsupported
from pyucp.drivers.driver import Callback, Driver, Goal, Timer
from pyucp.proto.wait import AllEnded
from pyucp.transports.simulated.scheduler import Label, Scheduler, Track

_MOST_IDLE_POLLS: Final = 100_000


class Deadlock(RuntimeError):
    """A simulated program waits for what can never happen. The message says who waits for what."""

    __module__ = "pyucp.testing"


class TimedDeadlock(Deadlock, TimeoutError):
    """The wait had a timeout, so code that expects `TimeoutError` gets one."""


class Runner:
    """Steps the scheduler for everything that waits, and keeps callbacks from doing so."""

    def __init__(self, scheduler: Scheduler, max_steps: int, explain: Callable[[], str], replay: Callable[[], str]):
        self.scheduler = scheduler
        self.callback_depth = 0  # a callback of one worker may call another, which then runs its own
        self.failures: deque[Exception] = deque()  # raised by callbacks, and owed to the test
        self.actions: deque[Callback] = deque()  # faults that wait for the end of the current step
        self.abandoned = False  # the test has ended badly, and no callback may add to that
        self._max_steps = max_steps
        self._explain = explain
        self._replay = replay
        self._idle_polls = 0
        self._stepping = False
        self._was_quiet = True

    def refuse_reentry(self) -> None:
        if self.callback_depth or self._stepping:
            raise RuntimeError(
                "a callback cannot wait or make progress; post the operation and use add_done_callback instead"
            )

    def call(self, callback: Callback) -> None:
        """Run the program's code, from inside the simulation. What it raises comes out once that is safe."""
        self.scheduler.choices.on_program_ran()
        self.scheduler.epoch += 1
        self.callback_depth += 1
        try:
            callback()
        except Exception as exception:
            self.failures.append(exception)
        finally:
            self.callback_depth -= 1

    def raise_failure(self) -> None:
        if self.failures and not self.callback_depth and not self._stepping:
            first, *others = self.failures
            self.failures.clear()
            for other in others:
                first.add_note(f"another callback then raised {other!r}")
            raise first

    def _step(self, deadline: float) -> tuple[Driver | None, Label] | None:
        self._stepping = True
        try:
            stepped = self.scheduler.step(deadline)
        finally:
            self._stepping = False
            while self.actions:
                self.call(self.actions.popleft())
        if self.failures:
            self.raise_failure()
        return stepped

    def step(self) -> tuple[Driver | None, Label] | None:
        self.refuse_reentry()
        if self._was_quiet and self.scheduler.heads:  # so the program has sent something
            self.scheduler.epoch += 1
        try:
            stepped = self._step(math.inf)
        finally:
            self.scheduler.choices.on_program_ran()
        self._was_quiet = stepped is None
        return stepped

    def poll(self) -> int:
        if self.step() is not None:
            self._idle_polls = 0
            return 1
        self._idle_polls += 1
        if self._idle_polls == _MOST_IDLE_POLLS:
            self._idle_polls = 0
            raise self._deadlock(Deadlock, f"nothing can move, and progress() was called {_MOST_IDLE_POLLS:,} times")
        return 0

    def run(self, goal: Goal | None, timeout: float | None) -> int:
        """Step until the goal is done or nothing more is due in time, and count the steps."""
        self.refuse_reentry()
        scheduler = self.scheduler
        deadline = math.inf if timeout is None else scheduler.now + timeout
        self._idle_polls, self._was_quiet = 0, True
        scheduler.epoch += 1
        try:
            for steps in range(self._max_steps + 1):
                if goal is not None and goal.done:
                    return steps
                if self._step(deadline) is None:
                    if deadline != math.inf:
                        scheduler.now = deadline
                    return steps
        finally:
            scheduler.choices.on_program_ran()
        waiting = "" if goal is None else f", waiting for {goal.explain()}"
        raise self._deadlock(Deadlock, f"the program is still busy after max_steps={self._max_steps:,}{waiting}")

    def wait(self, goal: Goal, timeout: float | None) -> bool:
        if timeout == 0:
            self.poll()  # a loop of these is a polling loop, and must get on as one
        self.run(goal, timeout)
        if goal.done:
            return True
        if timeout is None or timeout == math.inf:
            raise self._deadlock(Deadlock, f"nothing can move, and the program waits for {goal.explain()}")
        # A bare AllEnded is a close, which goes on when time runs out and has its own words for it.
        if self.scheduler.idle and type(goal) is not AllEnded:
            headline = f"nothing can move; after {timeout:g} s, still pending: {goal.explain()}"
            raise self._deadlock(TimedDeadlock, headline)
        return False

    def _deadlock(self, kind: type[Deadlock], headline: str) -> Deadlock:
        error = kind(f"{headline}\n{self._explain()}")
        error.add_note(self._replay())
        return error


class SimulatedDriver(Driver):
    """One worker's view of the simulation."""

    def __init__(self, runner: Runner, name: str, random: Random) -> None:
        super().__init__(random)
        self.name = name
        self.on_exception = runner.failures.append
        self._runner = runner
        self._scheduler = runner.scheduler
        self._soon = Track(runner.scheduler, name, self)

    def now(self) -> float:
        return self._scheduler.now

    def call_at(self, when: float, callback: Callback) -> Timer:
        return self._scheduler.call_at(when, callback, self)

    def call_soon(self, callback: Callback) -> None:
        self._soon.add(self._scheduler.now, "deferred work", self._call_until_done, callback)

    def _call_until_done(self, callback: Callback) -> None:
        try:
            callback()
        except BaseException as exception:
            if not isinstance(exception, Exception):
                self.call_soon(callback)
            raise

    def watch(self, fd: int, on_readable: Callback | None, on_writable: Callback | None = None) -> None:
        raise Unsupported("a simulated worker has no descriptors to watch")

    def progress(self) -> int:
        return self._runner.poll()

    def run_until(self, goal: Goal, timeout: float | None, others: Sequence[Driver] = ()) -> bool:
        if not all(isinstance(other, SimulatedDriver) and other._runner is self._runner for other in others):
            raise InvalidParam("a wait cannot mix the requests of a simulation with those of any other worker")
        return self._runner.wait(goal, timeout)

    def close(self) -> None:
        self._soon.truncate()
        self._soon.hold(True)
        self._scheduler.cancel_timers(self)
        super().close()

    def settle(self) -> None:
        if self._runner.abandoned:
            self.deferred.clear()
        elif self.deferred and not self.in_callback:
            self._runner.call(super().settle)
            self._runner.raise_failure()

    def refuse_reentry(self) -> None:
        self._runner.refuse_reentry()
