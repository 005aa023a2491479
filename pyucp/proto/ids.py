"""The ids by which a peer's frames name our links and requests.

libucp may put a pointer in a frame and follow it when it comes back. An id of ours is always looked up, so a faulty
peer cannot make us touch the wrong object.
"""

from collections.abc import Callable, ValuesView
from typing import Generic, TypeVar

from pyucp.base.errors import ProtocolError

T = TypeVar("T")


class IdTable(Generic[T]):
    """Gives each object an id, and finds the object again. `noun` names its kind in errors.

    Ids count up from a random start and are never reused, so a late id can be told from one that was never given out.
    They are odd, which is how libucp marks an id that is looked up and so may safely outlive its object.
    """

    def __init__(self, noun: str, random_start: int) -> None:
        self._noun = noun
        self._first = self._next = random_start | 1
        self._live: dict[int, T] = {}
        self._on_removal: dict[int, Callable[[], object]] = {}

    def add(self, subject: T) -> int:
        new_id = self._next
        self._next += 2
        self._live[new_id] = subject
        return new_id

    def remove(self, old_id: int) -> None:
        """Retire an id, and call its `on_removal` callback if it has one."""
        self._live.pop(old_id, None)
        if old_id in self._on_removal:
            self._on_removal[old_id]()
            del self._on_removal[old_id]

    def on_removal(self, live_id: int, callback: Callable[[], object]) -> None:
        """Call back when the id is retired, to withdraw something that the peer may use only while it may name that id.

        An id has one callback. Setting a second one calls the first.
        """
        if live_id in self._on_removal:
            self._on_removal[live_id]()
        self._on_removal[live_id] = callback

    def get(self, any_id: int) -> T | None:
        """Give the live object with this id, if there is one. Unlike `find`, this never blames the peer."""
        return self._live.get(any_id)

    def find(self, named_id: int) -> T | None:
        """Give the object that a peer's frame names, or None if that has ended while the frame was on its way."""
        subject = self._live.get(named_id)
        if subject is None and named_id not in range(self._first, self._next, 2):
            raise ProtocolError(f"a frame names {self._noun} {named_id:#x}, an id that this worker never gave out")
        return subject

    def values(self) -> ValuesView[T]:
        return self._live.values()
