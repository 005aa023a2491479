"""Keeps the text of a timeout cheap.

A program may poll with `wait(0)` in a loop, and each `TimeoutError` explains what is pending. If that read a whole
queue, the loop would be quadratic. So while a timeout's text is written, explanations read only the ends of a queue.
A call of `explain()` by the user reads all of it.
"""

from collections.abc import Iterator, Sized
from contextvars import ContextVar
from itertools import islice
from typing import Final, Protocol, TypeVar

from pyucp.drivers.driver import Goal

T_co = TypeVar("T_co", covariant=True)

_AT_EACH_END: Final = 32

_brief: Final = ContextVar("brief", default=False)


class Queue(Sized, Protocol[T_co]):
    """A collection that can be read from either end."""

    def __iter__(self) -> Iterator[T_co]: ...
    def __reversed__(self) -> Iterator[T_co]: ...


def timed_out(goal: Goal, timeout: float | None) -> TimeoutError:
    """The error for a wait on `goal` whose time has run out."""
    token = _brief.set(True)
    try:
        return TimeoutError(f"after {timeout:g} s, still pending: {goal.explain()}")
    finally:
        _brief.reset(token)


def to_examine(queue: Queue[T_co]) -> list[T_co]:
    """The entries that an explanation may read, in the queue's order."""
    if len(queue) <= 2 * _AT_EACH_END or not _brief.get():
        return list(queue)
    return [*islice(queue, _AT_EACH_END), *reversed(list(islice(reversed(queue), _AT_EACH_END)))]
