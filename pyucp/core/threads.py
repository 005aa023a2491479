"""`thread_mode="multi"`: one lock around every call into a worker, or into anything made from it.

The classes know nothing of this, so a single-threaded worker pays nothing. An object of a shared worker is *adopted*:
its class is swapped for a subclass whose public methods take the lock, and which adopt in turn what they return and
what they pass to the user's callbacks. So a new class in `pyucp.core` is safe with no more work.

The shared workers of a context have one lock between them, so a callback of one may use another in any order.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, Final, TypeVar

from pyucp.am.message import ActiveMessage
from pyucp.drivers.selector_driver import SelectorDriver
from pyucp.drivers.shared_driver import SharedDriver
from pyucp.proto.request import Request
from pyucp.rma.operations import RemoteKey

T = TypeVar("T")

_ALSO_LOCKED: Final = frozenset({"__enter__", "__exit__", "__repr__", "_suspend", "_stop_awaiting"})
_NEVER_LOCKED: Final = frozenset({"signal"})  # a signal handler calls it

_first_use: Final = threading.Lock()


def shared_driver(context: object, siblings: list[SelectorDriver], spin_time: float) -> SharedDriver:
    """The driver for a shared worker of `context`. Pass the worker to its `claim` before any thread sees it."""
    with _first_use:
        guard = getattr(type(context), "_guard", None) or Guard()
        guard.adopt(context)
    return SharedDriver(siblings, spin_time, guard.lock, guard.adopt)


def _faces_user(kind: type) -> bool:
    return kind in (Request, ActiveMessage, RemoteKey) or kind.__module__.startswith("pyucp.core.")


class Guard:
    """The lock of one context, and the subclasses that take it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._subclasses: dict[type, type | None] = {}  # None where there is nothing to do

    def adopt(self, thing: T) -> T:
        kind = type(thing)
        if kind is list or kind is tuple:
            for item in thing:  # type: ignore[attr-defined]
                self.adopt(item)
            return thing
        if kind not in self._subclasses:
            self._subclasses[kind] = self._subclass(kind)
        if (subclass := self._subclasses[kind]) is not None and not _is_single_threaded(thing):
            object.__setattr__(thing, "__class__", subclass)
        return thing

    def _subclass(self, kind: type) -> type | None:
        if hasattr(kind, "_guard"):
            return None
        members: dict[str, Any] = {}
        for name in {name for base in kind.__mro__ if _faces_user(base) for name in vars(base)} - _NEVER_LOCKED:
            if name in _ALSO_LOCKED or not name.startswith("_"):
                member = inspect.getattr_static(kind, name)
                if inspect.isfunction(member):
                    members[name] = self._locked(member)
                elif isinstance(member, property) and member.fget is not None:
                    members[name] = property(self._locked(member.fget), member.fset and self._locked(member.fset))
        if members.keys() <= {"__repr__"}:
            return None  # a plain value, or none of ours
        if issubclass(kind, Request):
            members["_finish"] = _announcing(kind._finish)
        return type(kind.__name__, (kind,), {**members, "__slots__": (), "__module__": kind.__module__, "_guard": self})

    def _locked(self, method: Callable[..., Any]) -> Callable[..., Any]:
        lock, adopt, adopting = self.lock, self.adopt, self._adopting

        @functools.wraps(method)
        def locked(this: object, /, *arguments: Any, **keywords: Any) -> Any:
            if keywords:
                keywords = {name: adopting(value) for name, value in keywords.items()}
            with lock:
                return adopt(method(this, *map(adopting, arguments), **keywords))

        return locked

    def _adopting(self, argument: Any) -> Any:
        """A callback is made to adopt what it is given. Any other argument is left as it is."""
        if not callable(argument) or isinstance(argument, type) or hasattr(argument, "packed_size"):
            return argument

        @functools.wraps(argument, updated=())
        def callback(*arguments: Any) -> Any:
            return argument(*self.adopt(arguments))

        return callback


def _is_single_threaded(thing: object) -> bool:
    """A shared context makes such workers too."""
    driver = getattr(thing, "_driver", None)
    return driver is not None and driver.thread is not None


def _announcing(finish: Callable[..., None]) -> Callable[..., None]:
    def finish_and_announce(request: Any, *arguments: Any) -> None:
        finish(request, *arguments)
        request._engine.driver.announce_finished()

    return finish_and_announce
