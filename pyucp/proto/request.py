"""The request: the one object through which every operation reports its end."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, Self, TypeVar

from pyucp.base.errors import InvalidParam, UcpError
from pyucp.base.status import INPROGRESS, OK, Status
from pyucp.base.trace import RequestCompleted

if TYPE_CHECKING:
    from pyucp.proto.engine import Engine

T = TypeVar("T")

_NUMBERS = (int, float, numbers.Real)  # the abstract class is slow to test, so it comes last


class Request(Generic[T]):
    """An operation that may not have finished. It finishes, and keeps its buffer alive, even if it is dropped."""

    __slots__ = ("__weakref__", "_callbacks", "_engine", "_error", "_value", "done", "status")

    done: bool
    """Whether the operation has ended, well or badly."""
    status: Status
    """How it ended, or `INPROGRESS`."""

    def __init__(self, engine: Engine) -> None:
        self.done = False
        self.status = INPROGRESS
        self._engine = engine
        self._value: T | None = None
        self._error: UcpError | None = None
        self._callbacks: list[Callable[[], object]] | None = None

    def result(self) -> T:
        """The operation's value. Raises its error if it failed, and `RuntimeError` while it is pending."""
        if self.status is OK:
            return self._value  # type: ignore[return-value]
        if self._error is None:
            raise RuntimeError(f"the request has no result yet; wait for it first. It is {self.explain()}")
        # Every request of a lost peer holds the same error, which would otherwise collect all their tracebacks.
        raise self._error.with_traceback(None)

    def wait(self, timeout: float | None = None) -> T:
        """Make progress until the request is done, then give `result()`.

        The other workers of the context that belong to this thread progress too. After `timeout` seconds
        this raises the built-in `TimeoutError`, and the request stays pending.
        """
        if timeout is not None:
            check_timeout(timeout)
        if not self.done and not self._engine.driver.run_until(self, timeout):
            raise TimeoutError(f"after {timeout:g} s, still pending: {self.explain()}")
        return self.result()

    def cancel(self) -> bool:
        """Give up a receive that has taken nothing yet. Says whether that took effect."""
        return False

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Call `callback(request)` once, when the request finishes, or at once if it has."""
        if not callable(callback):
            raise TypeError(f"a callback must be callable, not {type(callback).__name__}")
        if self.done:
            callback(self)
        elif self._callbacks is None:
            self._callbacks = [functools.partial(callback, self)]
        else:
            self._callbacks.append(functools.partial(callback, self))

    def explain(self) -> str:
        """What the operation is, and what it waits for."""
        return f"{self._describe()}: {self.status.name if self.done else self._stage()}"

    def __repr__(self) -> str:
        return f"<Request {self.explain()}>"

    def _describe(self) -> str:
        return "an operation"

    def _stage(self) -> str:
        return "in progress"

    def _finish(self, value: T | None, error: UcpError | None) -> None:
        engine = self._engine
        if error is None:
            self._value = value
            self.status = OK
        else:
            self._error = error
            self.status = error.status
            engine.failures += 1
        self.done = True
        if self._callbacks is not None:
            engine.driver.deferred.extend(self._callbacks)
            self._callbacks = None
        if engine.trace is not None:
            engine.trace.emit(RequestCompleted, engine.trace.number(self), self.status)
            engine.trace.forget(self)


class Finished(Request[None]):
    """An operation that had nothing to wait for."""

    __slots__ = ("_what",)

    def __init__(self, engine: Engine, what: str, error: UcpError | None = None) -> None:
        super().__init__(engine)
        self._what = what
        self._finish(None, error)

    def _describe(self) -> str:
        return self._what


def check_timeout(timeout: float) -> None:
    if not isinstance(timeout, _NUMBERS):
        raise TypeError(f"a timeout is a number of seconds or None, not {type(timeout).__name__}")
    if not timeout >= 0:
        raise InvalidParam(f"a timeout cannot be {timeout}; give seconds from 0 up, or None for no limit")
