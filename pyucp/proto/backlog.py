"""The limit on what a worker holds for its peers' sake: data that has come, and that the user has yet to take.

Bytes are charged as they come, and never given back. Only when the charges reach a mark are the families asked
what they really hold. So taking a message costs nothing, and nothing that cuts a call short can skew a count.
"""

import functools
import logging
from collections.abc import Callable
from typing import Final

from pyucp.base import capacity
from pyucp.base.errors import NoMemory, ProtocolError
from pyucp.base.settings import Settings
from pyucp.base.status import Status

logger = logging.getLogger("pyucp")

ENTRY_SIZE: Final = 256
"""About what Python takes to keep one message or fragment, however short."""

_FIRST_MARK: Final = 2**20  # a worker that never gets this far need not look up the machine's memory
_SLACK: Final = 16  # two counts are at least this fraction of a mark apart, which keeps their cost linear


class OverLimit(NoMemory, ProtocolError):
    """Raised by a frame's handler. The connection is dropped, which is the one way to tell any sender."""

    status = Status.NO_MEMORY


class Backlog:
    def __init__(self, name: str, settings: Settings) -> None:
        self.refusals = 0  # since there was last room
        self.longest_allowed = _FIRST_MARK if settings.max_message_size is None else settings.max_message_size
        self._name = name
        self._settings = settings
        self._holders: list[tuple[str, Callable[[], int]]] = []
        self._warn_at: int | None = settings.warn_unexpected
        limit = settings.max_unexpected
        self._until_count = min(_FIRST_MARK if limit is None else limit, settings.warn_unexpected)

    @functools.cached_property
    def limit(self) -> int:
        limit = self._settings.max_unexpected
        return capacity.memory() // 2 if limit is None else limit

    def include(self, what: str, count: Callable[[], int]) -> None:
        """`count` gives the bytes of that kind that are held now, as they were charged."""
        self._holders.append((what, count))

    def charge(self, size: int) -> None:
        """Call before keeping `size` bytes more. Raises `OverLimit` if they may not be kept."""
        self._until_count -= size
        if self._until_count < 0:
            self._count(size)

    def check_length(self, length: int) -> None:
        """Raises `OverLimit` if the worker may not make a buffer for a message of that length."""
        if length > self.longest_allowed and self._settings.max_message_size is None:
            self.longest_allowed = max(self.longest_allowed, capacity.memory())
        if length > self.longest_allowed:
            setting = self._settings.describe("max_message_size")
            raise OverLimit(f"a message of {length} bytes is over the limit of {self.longest_allowed} ({setting})")

    def over_limit(self, what: str) -> OverLimit:
        return OverLimit(
            f"{self._name} holds {what}, and more would pass its limit of {self.limit} bytes"
            f" ({self._settings.describe('max_unexpected')})"
        )

    def _count(self, size: int) -> None:
        counts = [(what, count()) for what, count in self._holders]
        held = size + sum(count for _, count in counts)
        summary = ", ".join(f"{count} bytes of {what}" for what, count in counts if count) or "nothing yet"
        if held > self.limit:
            # The one who filled it is dropped. Other peers get what slack is left, and so go on meanwhile.
            self._until_count = max(0, self.limit + self.limit // _SLACK - held)
            self.refusals += 1
            raise self.over_limit(summary)
        if self._warn_at is not None and held > self._warn_at:
            self._warn_at = None
            logger.warning(
                "%s holds %s that the program has yet to take (%s). At %d bytes it drops their sender",
                self._name,
                summary,
                self._settings.describe("warn_unexpected"),
                self.limit,
            )
        mark = self.limit if self._warn_at is None else min(self.limit, self._warn_at)
        self._until_count = max(mark - held, mark // _SLACK)
        self.refusals = 0
