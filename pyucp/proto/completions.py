"""Hears of each request in a group as it ends, so that a wait on the group need not look at them all."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from pyucp.drivers.driver import Callback, Driver
from pyucp.proto.request import Request

R = TypeVar("R", bound=Request[Any])


def lock_of(driver: Driver) -> AbstractContextManager[object]:
    """What keeps other threads from running the driver. A simulated one has no other threads."""
    return getattr(driver, "lock", None) or contextlib.nullcontext()


class Completions(Generic[R]):
    """Queues the requests in the order in which they end. Call `close` to stop listening."""

    def __init__(self) -> None:
        self.ended: deque[R] = deque()
        self.any_failed = False
        self.wake: Callback | None = None  # resumes a task that awaits the next one
        self.left: dict[R, _Listener[R] | None] = {}  # not yet taken; each has a listener until it ends
        self._drivers: Counter[Driver] = Counter()  # how many of those each driver has

    def listen(self, requests: Iterable[R]) -> None:
        for request in requests:
            if request not in self.left:
                self._add(request)

    @property
    def drivers(self) -> list[Driver]:
        """Those that a wait must run."""
        return list(self._drivers)

    def take(self) -> R:
        """The request that ended first, among those in `ended`."""
        request = self.ended.popleft()
        del self.left[request]
        driver = request._engine.driver
        self._drivers[driver] -= 1
        if not self._drivers[driver]:
            del self._drivers[driver]
        return request

    def note(self, request: R) -> None:
        """Queue a request that has ended. It makes no call, so Ctrl-C cannot strike half way through it."""
        self.any_failed |= request._error is not None
        self.left[request] = None
        self.ended += (request,)

    def close(self) -> None:
        """This takes no lock and edits each list in one step, so a finalizer may call it."""
        for request, listener in list(self.left.items()):
            if listener is not None and (callbacks := request._callbacks) is not None:
                with contextlib.suppress(ValueError):
                    callbacks.remove(listener)
        self.left.clear()

    def _add(self, request: R) -> None:
        driver = request._engine.driver
        self._drivers[driver] += 1
        with lock_of(driver):
            if request.done:
                self.note(request)
            else:
                self.left[request] = listener = _Listener(self, request)
                if request._callbacks is None:
                    request._callbacks = []
                request._callbacks.insert(0, listener)  # a callback of the user's may end another request


class _Listener(Generic[R]):
    """A done callback that, unlike the user's, does not count as taking the request's error."""

    __slots__ = ("_completions", "_request")

    repeatable = True  # see `Driver.settle`

    def __init__(self, completions: Completions[R], request: R) -> None:
        self._completions = completions
        self._request = request

    def __call__(self) -> None:
        completions = self._completions
        if completions.left.get(self._request) is self:
            completions.note(self._request)
        if (wake := completions.wake) is not None:
            wake()
        if (announce := getattr(self._request._engine.driver, "announce_finished", None)) is not None:
            announce()  # the threads that share the worker were told before `ended` had the request
