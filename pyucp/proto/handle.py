"""What a link knows of the user's endpoint. It is kept in `Link.handle`.

A link must notice when its endpoint is dropped without a close, so it cannot simply hold on to it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable


class Handle:
    """A link has one from the time when the user first meets it. Endpoints may then come and go on the link.

    Until `watch` is called the handle keeps its endpoint alive, which saves making a new one for each active message
    that is answered. Without `can_be_dropped` it always does: the collector must not steer a simulation.
    """

    __slots__ = ("_can_be_dropped", "_kept", "_on_dropped", "_watched", "closed")

    def __init__(self, can_be_dropped: bool) -> None:
        self.closed = False
        self._can_be_dropped = can_be_dropped
        self._kept: object = None
        self._watched: weakref.ref[object] | None = None
        self._on_dropped: Callable[[object], object] | None = None

    def get(self) -> object:
        """The endpoint, or None if it has been dropped."""
        return self._kept if self._watched is None else self._watched()

    def attach(self, endpoint: object) -> None:
        """Take a new endpoint in place of one that was closed or dropped."""
        self.closed = False
        if self._on_dropped is None:
            self._kept = endpoint
        else:
            self._watched, self._kept = weakref.ref(endpoint, self._on_dropped), None

    def watch(self, on_dropped: Callable[[object], object]) -> None:
        """Stop keeping endpoints alive. The collector calls `on_dropped`, at any moment and in any thread."""
        if self._can_be_dropped and self._on_dropped is None:
            self._on_dropped = on_dropped
            if self._kept is not None and not self.closed:
                self.attach(self._kept)

    def on_close(self, endpoint: object) -> None:
        self.closed, self._kept, self._watched = True, endpoint, None
