"""The half-open connections of one port: sockets that were accepted, and have yet to show that they are a peer's.

They are limited in number and in time. One with unread bytes is never dropped for either: it is we who are late.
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
    def __init__(self, port: int, settings: Settings, driver: Driver, on_room: Callable[[], object]) -> None:
        self._port = port
        self._settings = settings
        self._driver = driver
        self._on_room = on_room
        self._limit = capacity.half_open(settings.max_half_open)
        self._waiting: OrderedDict[socket.socket, tuple[float, Callable[[], object]]] = OrderedDict()  # oldest first
        self._timer: Timer | None = None
        self._warned = False

    @property
    def full(self) -> bool:
        return len(self._waiting) >= self._limit

    def add(self, sock: socket.socket, drop: Callable[[], object]) -> None:
        """`drop` is to close the socket. For a socket that is here already, its time begins anew."""
        self._waiting[sock] = self._driver.now(), drop
        self._waiting.move_to_end(sock)
        self._plan()

    def discard(self, sock: socket.socket) -> None:
        was_full = self.full
        if self._waiting.pop(sock, None) and was_full:
            self._on_room()
        if not self._waiting and self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def make_room(self) -> bool:
        """Drop the socket that has been silent for longest, if it has had its chance."""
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
        for sock, (since, drop) in self._waiting.items():
            if self._driver.now() < since + least_age:
                break
            if not sockets.has_unread(sock):
                self.discard(sock)
                drop()
                return True
        return False

    def _plan(self) -> None:
        if self._timer is None and self._waiting:
            since, _ = next(iter(self._waiting.values()))
            self._timer = self._driver.call_at(since + self._settings.handshake_timeout, self._expire)

    def _expire(self) -> None:
        self._timer = None
        self._driver.call_soon(self._plan)  # By the next round, any unread bytes have been read.
        while self._drop_oldest(self._settings.handshake_timeout):
            pass
