"""Takes the clients off a listening socket. With a key, it passes on only those that have proved it."""

import logging
import socket
from collections.abc import Callable
from typing import Final

from pyucp.base.driver import Driver
from pyucp.base.settings import Settings
from pyucp.transports.tcp import sockets
from pyucp.transports.tcp.gate import Gatekeeper

logger = logging.getLogger("pyucp")

_ACCEPTS_PER_ROUND: Final = 64
_PAUSE: Final = 1.0  # seconds


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        settings: Settings,
        driver: Driver,
        on_socket: Callable[[socket.socket], object],
        keeper: Gatekeeper | None,
    ) -> None:
        self.closed = False
        self._listener = listener
        self._settings = settings
        self._driver = driver
        self._keeper = keeper
        self._on_socket = on_socket if keeper is None else lambda sock: keeper.admit(sock, on_socket)
        self._watch()

    def accept(self) -> None:
        for _ in range(_ACCEPTS_PER_ROUND):
            try:
                sock, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                if not sockets.is_from_system(error):
                    raise
                self._pause(error)
                return
            try:
                sockets.configure(sock, self._settings)
            except OSError:  # some systems refuse options on a socket that has been reset already
                sock.close()
            else:
                self._on_socket(sock)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._driver.watch(self._listener.fileno(), None)
            self._listener.close()
            if self._keeper is not None:
                self._keeper.close()

    def _watch(self) -> None:
        if not self.closed:
            self._driver.watch(self._listener.fileno(), self.accept)

    def _pause(self, error: OSError) -> None:
        """Most likely no descriptor is free. The listener stays readable, so watching it would spin."""
        port = self._listener.getsockname()[1]
        logger.warning("cannot accept on port %d: %s; trying again shortly", port, error.strerror)
        self._driver.watch(self._listener.fileno(), None)
        self._driver.call_at(self._driver.now() + _PAUSE, self._watch)
