"""The half-open sockets of one port: those that were accepted, and have yet to show that they are a peer's.

They are limited in number and in time, so that port scanners and stuck clients cannot use up the descriptors. A socket
with unread bytes is never dropped for either limit, because then it is this worker that is late.
"""

import logging
import socket
from collections import OrderedDict
from collections.abc import Callable
from typing import Final

from pyucp.base import capacity
from pyucp.config.settings import Settings
from pyucp.drivers.driver import Driver, Timer
from pyucp.transports.tcp import sockets

logger = logging.getLogger("pyucp")

GRACE: Final = 0.25
"""Seconds for which a socket may stay silent even though others wait for its place."""


def shortest_timeout(settings: Settings) -> float:
    """Return the least time for which a port keeps a silent socket, by which a dialler knows if it was too slow."""
    return min(GRACE, settings.handshake_timeout)


class HalfOpenSockets:
    """The half-open sockets of one port, oldest first. `on_room` is called when they fall below the limit."""

    def __init__(self, port: int, settings: Settings, driver: Driver, on_room: Callable[[], object]) -> None:
        self._port = port
        self._settings = settings
        self._driver = driver
        self._on_room = on_room
        self._limit = capacity.half_open(settings.max_half_open)
        # Each socket has the time at which it was added, and the function that drops it.
        self._waiting: OrderedDict[socket.socket, tuple[float, Callable[[], object]]] = OrderedDict()
        self._timer: Timer | None = None
        self._warned = False

    @property
    def full(self) -> bool:
        return len(self._waiting) >= self._limit

    def add(self, sock: socket.socket, drop: Callable[[], object]) -> None:
        """Start a socket's time limit, or start it again. `drop` must close the socket."""
        self._waiting[sock] = self._driver.now(), drop
        self._waiting.move_to_end(sock)
        self._plan()

    def discard(self, sock: socket.socket) -> None:
        """Release a socket from the limits, because it has identified itself or closed."""
        was_full = self.full
        if self._waiting.pop(sock, None) and was_full:
            self._on_room()
        if not self._waiting and self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def make_room(self) -> bool:
        """Drop the socket that has been silent for longest. Return False if none has been for `GRACE`."""
        if not self._drop_oldest(GRACE):
            return False
        if not self._warned:
            self._warned = True
            logger.warning(
                "port %d has %d connections that do not say who they are, and drops the oldest for each new one (%s)",
                self._port,
                len(self._waiting) + 1,
                self._settings.describe("max_half_open"),
            )
        return True

    def _drop_oldest(self, least_age: float) -> bool:
        """Drop the oldest socket that is silent and at least so old. Return False if there is none."""
        for sock, (since, drop) in self._waiting.items():
            if self._driver.now() < since + least_age:
                break
            if not sockets.has_unread(sock):
                self.discard(sock)
                drop()
                return True
        return False

    def _plan(self) -> None:
        """Set the timer for when the oldest socket's time runs out."""
        if self._timer is None and self._waiting:
            since, _ = next(iter(self._waiting.values()))
            self._timer = self._driver.call_at(since + self._settings.handshake_timeout, self._expire)

    def _expire(self) -> None:
        self._timer = None
        self._driver.call_soon(self._plan)  # By the next round, any unread bytes have been read.
        while self._drop_oldest(self._settings.handshake_timeout):
            pass
