"""The seam between a worker and the world: time, randomness, descriptors and waiting.

Protocol code and transports get all four from their worker's driver, so the same code runs on real
sockets (`selector_driver.py`) and under a seed (`pyucp.testing`).

The driver also keeps users' callbacks out of the stack. They are deferred, and run by `settle` at the
end of a progress round or a public call, when nothing is half done.
"""

import abc
import logging
from collections import deque
from collections.abc import Callable, Sequence
from random import Random
from typing import Protocol

Callback = Callable[[], object]

logger = logging.getLogger("pyucp")


class Goal(Protocol):
    """What a wait is for: a request, or several."""

    @property
    def done(self) -> bool: ...

    def explain(self) -> str: ...


class Timer:
    """A callback that is due at some time."""

    __slots__ = ("callback",)

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


def log_callback_exception(exception: Exception) -> None:
    logger.error("a callback raised an exception; the worker carries on", exc_info=exception)


class Driver(abc.ABC):
    """Runs one worker."""

    def __init__(self, random: Random) -> None:
        self.random = random
        self.round = 0  # counts calls of `progress`, so that a transport can tell a burst from a lone send
        self.deferred: deque[Callback] = deque()
        self.in_callback = False
        self.on_exception: Callable[[Exception], object] = log_callback_exception

    @abc.abstractmethod
    def now(self) -> float:
        """Seconds on a clock that never goes back."""

    @abc.abstractmethod
    def call_at(self, when: float, callback: Callback) -> Timer:
        """Call back in the first progress round at or after `when`."""

    @abc.abstractmethod
    def call_soon(self, callback: Callback) -> None:
        """Call back in the next progress round. An interrupted callback is called again."""

    @abc.abstractmethod
    def watch(self, fd: int, on_readable: Callback | None, on_writable: Callback | None = None) -> None:
        """Call back in every round in which `fd` is ready. Replaces the last watch; two Nones end it."""

    @abc.abstractmethod
    def progress(self) -> int:
        """Do what is ready, without blocking, then `settle`. Zero means that nothing was."""

    @abc.abstractmethod
    def run_until(self, goal: Goal, timeout: float | None, others: Sequence["Driver"] = ()) -> bool:
        """Progress this driver, `others` and their siblings until the goal is done. False if time ran out."""

    @abc.abstractmethod
    def close(self) -> None:
        """Release what the driver holds. Its worker has closed every interface."""

    def settle(self) -> None:
        """Run the deferred callbacks, and those that they defer. Inside one of them this does nothing."""
        if self.in_callback:
            return
        deferred = self.deferred
        try:
            self.in_callback = True
            while deferred:
                try:
                    deferred.popleft()()
                except Exception as exception:
                    self.on_exception(exception)
        finally:
            self.in_callback = False

    def refuse_reentry(self) -> None:
        if self.in_callback:
            raise RuntimeError(
                "a callback cannot wait or make progress; post the operation and use add_done_callback instead"
            )
