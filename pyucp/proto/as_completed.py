"""Iterating over requests in the order in which they end."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Generator, Iterable
from typing import Any, Generic, Self, TypeVar

from pyucp.base.errors import InvalidParam, Unsupported
from pyucp.drivers.brief import timed_out
from pyucp.drivers.driver import Driver, Suspension
from pyucp.proto.completions import Completions
from pyucp.proto.request import Request, check_timeout
from pyucp.proto.wait import drivers_of, explain_pending, hand_over

R = TypeVar("R", bound=Request[Any])


def as_completed(requests: Iterable[R], timeout: float | None = None) -> AsCompleted[R]:
    """Give each request once, as it ends, well or badly; those that have ended already come first.

    Use the result in a `for` or an `async for`, which progresses the workers of all the requests. `timeout` counts
    from this call. Once it has passed, asking for a request when none has ended raises the built-in `TimeoutError`.
    Neither that nor leaving the loop cancels a request.
    """
    if timeout is not None:
        check_timeout(timeout)
    return AsCompleted(list(requests), timeout)


class _Next(Generic[R]):
    """The goal of each wait, which is met when some request has ended or a timer says that the time is up."""

    def __init__(self, total: int) -> None:
        self.completions: Completions[R] = Completions()
        self.expired = False
        self._total = total

    @property
    def done(self) -> bool:
        return self.expired or bool(self.completions.ended)

    def explain(self) -> str:
        return explain_pending(self.completions.left, self._total)

    def expire(self) -> None:
        """End the wait because the timeout has passed."""
        self.expired = True
        if (wake := self.completions.wake) is not None:
            wake()


class AsCompleted(Generic[R]):
    """The iterator that `as_completed` returns. One thread or task at a time may iterate over it."""

    def __init__(self, requests: list[R], timeout: float | None) -> None:
        self._goal: _Next[R] = _Next(len(requests))
        self._completions = self._goal.completions
        self._timeout = timeout
        self._joined_loop = False
        drivers = drivers_of(requests)
        self._deadline = drivers[0].now() + timeout if drivers and timeout is not None else None
        self._completions.listen(requests)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> R:
        if not self._completions.left:
            raise StopIteration
        if not self._goal.done:
            first, *others = self._completions.drivers
            first.run_until(
                self._goal, None if self._deadline is None else max(0, self._deadline - first.now()), others
            )
        return self._take()

    def __aiter__(self) -> Self:
        self._joined_loop = False  # This iteration may run on another event loop than the last one did.
        return self

    async def __anext__(self) -> R:
        if not self._completions.left:
            raise StopAsyncIteration
        while not self._goal.done:
            first, *others = self._completions.drivers
            if not self._joined_loop:
                _join_loop(first, others)
                self._joined_loop = True
            await self._await_next(first)
        return self._take()

    def __del__(self) -> None:
        self._completions.close()

    def _take(self) -> R:
        """Give the request that ended first, or raise `TimeoutError` if the wait has ended with none."""
        self._goal.expired = False
        if not self._completions.ended:
            raise timed_out(self._goal, self._timeout)
        return hand_over(self._completions.take())

    @types.coroutine
    def _await_next(self, first: Driver) -> Generator[Any, None, None]:
        """Suspend the task on the driver `first`, until a request ends or the deadline passes."""
        goal, timer = self._goal, None
        suspension: Suspension | None = None
        try:
            with first.lock:
                if self._deadline is not None:
                    timer = first.call_at(max(self._deadline, first.now()), goal.expire)
                if not goal.done:
                    self._completions.wake = suspension = first.suspend(goal)
            if suspension is not None:
                if goal.done:
                    suspension()  # Another thread ended a request before `wake` was set.
                if suspension.future is None:
                    yield
                else:
                    yield from suspension.future
        finally:
            self._completions.wake = None
            if suspension is not None:
                suspension.withdraw()
            if timer is not None:
                timer.cancel()


def _join_loop(first: Driver, others: list[Driver]) -> None:
    """Have the running event loop run the other drivers, while a task is suspended on the first."""
    for other in others:
        if type(other).serve is not type(first).serve:
            raise InvalidParam("one wait cannot cover both real and simulated workers")
        with contextlib.suppress(Unsupported):  # A simulation runs all of its workers without being asked.
            other.serve()
