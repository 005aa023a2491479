"""Finds the peers whose hosts have gone silent while we had bytes on the way to them.

The system probes only an idle connection. One with unacknowledged bytes it tries for a quarter of an hour.
`TCP_USER_TIMEOUT` would shorten that, but would also drop a live peer that is merely slow to read.
"""

import math
import socket
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Final, Generic, TypeVar

from pyucp.drivers.driver import Driver, Timer

T = TypeVar("T")

# The state; retransmissions and probes that are unanswered; milliseconds since the last data, and the last answer.
_TCP_INFO: Final = struct.Struct("=BxBB48xII")
_ESTABLISHED: Final = 1
_LEAST_UNANSWERED: Final = 2  # a single one may have been sent just now
_CHECKS: Final = 4  # in the time for which a peer may stay silent


def _timeout(sock: socket.socket) -> float:
    """The seconds after which keepalive would give up on this socket, were it idle."""
    if sys.platform != "linux" or not sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE):
        return math.inf
    options = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
    idle, interval, count = (sock.getsockopt(socket.IPPROTO_TCP, option) for option in options)
    return idle + interval * count


def _tcp_info(sock: socket.socket) -> tuple[int, ...]:
    if sys.platform != "linux":
        raise NotImplementedError
    return _TCP_INFO.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))


def seconds_since_data(sock: socket.socket) -> float:
    """How long ago the peer's last bytes came. Where the system does not say, that is for ever."""
    return _tcp_info(sock)[3] / 1000 if sys.platform == "linux" else math.inf


def _silence(sock: socket.socket) -> float:
    """For how many seconds the peer's host has left us unanswered."""
    if sys.platform != "linux":
        return 0.0
    state, retransmissions, probes, _, since = _tcp_info(sock)
    return float(since / 1000) if state == _ESTABLISHED and max(retransmissions, probes) >= _LEAST_UNANSWERED else 0.0


class SilenceWatch(Generic[T]):
    """Looks at `sockets` now and then, for as long as there are any. All have the same keepalive options."""

    def __init__(self, driver: Driver, sockets: Mapping[T, socket.socket], on_silent: Callable[[T, float], object]):
        self._driver = driver
        self._sockets = sockets
        self._on_silent = on_silent
        self._timeout = math.inf
        self._timer: Timer | None = None

    def start(self, sock: socket.socket) -> None:
        """That socket has been added."""
        if self._timer is None:
            self._timeout = _timeout(sock)
            self._plan()

    def _plan(self) -> None:
        if self._timeout < math.inf:
            self._timer = self._driver.call_at(self._driver.now() + self._timeout / _CHECKS, self._check)

    def _check(self) -> None:
        self._timer = None
        if self._sockets:
            self._plan()
        for owner, sock in list(self._sockets.items()):
            if owner in self._sockets and (seconds := _silence(sock)) >= self._timeout:
                self._on_silent(owner, seconds)
