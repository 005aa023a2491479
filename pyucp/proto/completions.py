"""Learns of each request in a group as it ends, so that a wait on the group need not look at them all."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from pyucp.drivers.driver import Callback, Driver
from pyucp.proto.request import Request

R = TypeVar("R", bound=Request[Any])


class Completions(Generic[R]):
    """Queues the requests in the order in which they end. Call `close` to stop listening."""

    def __init__(self) -> None:
        self.ended: deque[R] = deque()
        self.any_failed = False
        self.wake: Callback | None = None  # This resumes a task that awaits the next request.
        self.left: dict[R, _Listener[R] | None] = {}  # These are not yet taken. A pending one has a listener.
        self._drivers: Counter[Driver] = Counter()  # This counts the requests in `left` that each driver has.

    def listen(self, requests: Iterable[R]) -> None:
        """Add requests to the group. One that has ended already is queued at once."""
        for request in requests:
            if request not in self.left:
                self._add(request)

    @property
    def drivers(self) -> list[Driver]:
        """The drivers of the requests that are left, all of which a wait must run."""
        return list(self._drivers)

    def take(self) -> R:
        """Remove and give the request that ended first. `ended` must not be empty."""
        request = self.ended.popleft()
        del self.left[request]
        driver = request._engine.driver
        self._drivers[driver] -= 1
        if not self._drivers[driver]:
            del self._drivers[driver]
        return request

    def note(self, request: R) -> None:
        """Queue a request that has ended."""
        self.any_failed |= request._error is not None
        self.left[request] = None
        self.ended.append(request)

    def close(self) -> None:
        """Stop listening. This takes no lock and edits each list in one step, so a finalizer may call it."""
        for request, listener in list(self.left.items()):
            if listener is not None and (callbacks := request._callbacks) is not None:
                with contextlib.suppress(ValueError):
                    callbacks.remove(listener)
        self.left.clear()

    def _add(self, request: R) -> None:
        driver = request._engine.driver
        self._drivers[driver] += 1
        with driver.lock:
            if request.done:
                self.note(request)
            else:
                self.left[request] = listener = _Listener(self, request)
                if request._callbacks is None:
                    request._callbacks = []
                # The listener goes first, because a callback of the user's may end another request of the group.
                request._callbacks.insert(0, listener)


class _Listener(Generic[R]):
    """A done callback that, unlike the user's, does not count as taking the request's error."""

    __slots__ = ("_completions", "_request")

    def __init__(self, completions: Completions[R], request: R) -> None:
        self._completions = completions
        self._request = request

    def __call__(self) -> None:
        completions = self._completions
        if completions.left.get(self._request) is self:
            completions.note(self._request)
        if (wake := completions.wake) is not None:
            wake()
        # Threads that share the worker were woken before `ended` had the request, so they are woken again.
        self._request._engine.driver.announce_finished()
