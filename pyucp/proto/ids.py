"""The ids by which a peer names our links and requests. libucp may use pointers; ours are always looked up."""

from collections.abc import Callable, ValuesView
from typing import Generic, TypeVar

from pyucp.base.errors import ProtocolError

T = TypeVar("T")


class IdTable(Generic[T]):
    """Ids count up from a random start and are never reused, so a late id can be told from a false one.

    They are odd. That is how libucp marks an id which is looked up, and so may safely outlive its object.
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
        self._live.pop(old_id, None)
        if old_id in self._on_removal:
            self._on_removal[old_id]()
            del self._on_removal[old_id]

    def on_removal(self, live_id: int, callback: Callable[[], object]) -> None:
        """For what the peer may use only as long as it may name that id.

        An id has one callback. To set a second calls the first.
        """
        if live_id in self._on_removal:
            self._on_removal[live_id]()
        self._on_removal[live_id] = callback

    def get(self, any_id: int) -> T | None:
        return self._live.get(any_id)

    def find(self, peers_word: int) -> T | None:
        """What a peer's frame names, or None if that has ended while the frame was on its way."""
        subject = self._live.get(peers_word)
        if subject is None and peers_word not in range(self._first, self._next, 2):
            raise ProtocolError(f"a frame names {self._noun} {peers_word:#x}, an id that this worker never gave out")
        return subject

    def values(self) -> ValuesView[T]:
        return self._live.values()
