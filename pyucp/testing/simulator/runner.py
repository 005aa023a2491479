"""This module implements waiting in a simulation.

A real driver sleeps until a descriptor is ready. A simulated one has nothing to sleep on, so a wait on any worker steps
the scheduler, which moves the whole network. The scheduler knows all that can still happen, so a wait that could never
end raises `Deadlock` and does not hang.
"""

import math
import operator
from collections import deque
from collections.abc import Callable, Sequence
from random import Random
from typing import Final

from pyucp.base.errors import InvalidParam, Unsupported
from pyucp.drivers import interrupts
from pyucp.drivers.driver import Callback, Driver, Goal, Timer
from pyucp.proto.wait import AllEnded
from pyucp.transports.simulated.scheduler import Label, Scheduler, Track

# A loop that calls `progress()` this many times in a row, with nothing to do, is taken to be deadlocked.
_MOST_IDLE_POLLS: Final = 100_000


class Deadlock(RuntimeError):
    """A simulated program waits for what can never happen. The message says who waits for what."""

    __module__ = "pyucp.testing"


class TimedDeadlock(Deadlock, TimeoutError):
    """This is a deadlock in a wait that had a timeout. Code that expects `TimeoutError` catches it too."""


class Runner:
    """The runner steps the scheduler for everything that waits, and runs the program's callbacks.

    It also tells the scheduler when the program may have acted, in two ways. Raising `scheduler.epoch` makes periodic
    timers, such as keepalive, count as work again, since they may have something new to find. Calling `on_program_ran`
    tells `explore` that the program may have seen the order of what happened so far.

    `explain` and `replay` give the text of a `Deadlock`: who waits for what, and how to repeat the run.
    """

    def __init__(self, scheduler: Scheduler, max_steps: int, explain: Callable[[], str], replay: Callable[[], str]):
        self.scheduler = scheduler
        # Callbacks can nest, since one worker's callback may call another worker, which then runs its own.
        self.callback_depth = 0
        # Callbacks raised these exceptions, and `raise_failure` has yet to pass them on to the program.
        self.failures: deque[Exception] = deque()
        # These are the actions of triggers that have fired. They run when the current step has ended.
        self.actions: deque[Callback] = deque()
        # This is set when the simulation is released without a close. No callback runs after that.
        self.abandoned = False
        self._max_steps = max_steps
        self._explain = explain
        self._replay = replay
        self._idle_polls = 0
        self._stepping = False
        # This is false only while the program calls `step` and each call finds something to do.
        self._was_quiet = True

    def refuse_reentry(self) -> None:
        """Raise if the caller is inside a callback or a step, where another step would find work half done."""
        if self.callback_depth or self._stepping:
            raise RuntimeError(
                "a callback cannot wait or make progress; post the operation and use add_done_callback instead"
            )

    def call(self, callback: Callback) -> None:
        """Run the program's code from inside the simulation. An exception from it is kept for `raise_failure`."""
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
        """Raise the first exception that a callback raised, unless a callback or a step is still under way."""
        if self.failures and not self.callback_depth and not self._stepping:
            first, *others = self.failures
            self.failures.clear()
            for other in others:
                first.add_note(f"another callback then raised {other!r}")
            raise first

    def _step(self, deadline: float) -> tuple[Driver | None, Label] | None:
        """Let one thing happen that is due by `deadline`, and then run the actions of the triggers that it fired."""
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
        """Take one step for the program. Give the driver that ran and what it did, or None if nothing can happen."""
        self.refuse_reentry()
        # If the network was quiet and has work now, the program has sent something in between.
        if self._was_quiet and self.scheduler.heads:
            self.scheduler.epoch += 1
        try:
            stepped = self._step(math.inf)
        finally:
            self.scheduler.choices.on_program_ran()
        self._was_quiet = stepped is None
        return stepped

    def poll(self) -> int:
        """Take one step for `Worker.progress`, and raise `Deadlock` in a polling loop that can never end."""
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
                if interrupts.held:
                    interrupts.checkpoint()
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
        """Step until the goal is done, and say whether it was in time. Raise `Deadlock` if it never can be."""
        if timeout == 0:
            # A loop of waits with a timeout of 0 is a polling loop. The clock would never advance in it, so each takes
            # a step.
            self.poll()
        self.run(goal, timeout)
        if goal.done:
            return True
        if timeout is None or timeout == math.inf:
            raise self._deadlock(Deadlock, f"nothing can move, and the program waits for {goal.explain()}")
        # Only a close waits for a bare `AllEnded`. It must go on when its time runs out, and it reports that itself.
        if self.scheduler.idle and type(goal) is not AllEnded:
            headline = f"nothing can move; after {timeout:g} s, still pending: {goal.explain()}"
            raise self._deadlock(TimedDeadlock, headline)
        return False

    def _deadlock(self, kind: type[Deadlock], headline: str) -> Deadlock:
        error = kind(f"{headline}\n{self._explain()}")
        error.add_note(self._replay())
        return error


class SimulatedDriver(Driver):
    """This is the driver of one simulated worker. The drivers of a simulation share its runner and its clock."""

    def __init__(self, runner: Runner, name: str, random: Random) -> None:
        super().__init__(random)
        self.name = name
        self.on_exception = runner.failures.append
        self._runner = runner
        self._scheduler = runner.scheduler
        # Work that the worker defers waits on a track of its own, and competes with arriving frames for the next step.
        self._soon = Track(runner.scheduler, name, self)

    def now(self) -> float:
        return self._scheduler.now

    def call_at(self, when: float, callback: Callback) -> Timer:
        return self._scheduler.call_at(when, callback, self)

    def call_soon(self, callback: Callback) -> None:
        self._soon.add(self._scheduler.now, "deferred work", operator.call, callback)

    def watch(self, fd: int, on_readable: Callback | None, on_writable: Callback | None = None) -> None:
        raise Unsupported("a simulated worker has no descriptors to watch")

    def progress(self) -> int:
        return self._runner.poll()

    def run_until(self, goal: Goal, timeout: float | None, others: Sequence[Driver] = ()) -> bool:
        if not all(isinstance(other, SimulatedDriver) and other._runner is self._runner for other in others):
            raise InvalidParam("a wait cannot mix the requests of a simulation with those of any other worker")
        return self._runner.wait(goal, timeout)

    def close(self) -> None:
        """Drop the worker's deferred work and its timers, so that nothing more happens to it."""
        self._soon.truncate()
        self._soon.hold(True)
        self._scheduler.cancel_timers(self)
        super().close()

    def settle(self) -> None:
        """Run the deferred callbacks through the runner, so that what they raise reaches the program."""
        if self._runner.abandoned:
            self.deferred.clear()
        elif self.deferred and not self.in_callback:
            self._runner.call(super().settle)
            self._runner.raise_failure()

    def refuse_reentry(self) -> None:
        self._runner.refuse_reentry()
