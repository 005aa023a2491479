"""Takes the clients off a listening socket. With a key, it passes on only those that have proved it."""

import contextlib
import logging
import socket
from collections.abc import Callable
from typing import Final

from pyucp.config.settings import Settings
from pyucp.drivers.driver import Driver
from pyucp.transports.tcp import sockets
from pyucp.transports.tcp.gate import Gatekeeper
from pyucp.transports.tcp.lobby import GRACE, Lobby
from pyucp.transports.tcp.unwatched import unwatched

logger = logging.getLogger("pyucp")

_ACCEPTS_PER_ROUND: Final = 64


class Acceptor:
    """Whoever takes a socket calls `watch_stranger`, and has it leave `lobby` once its peer has said who it is."""

    def __init__(
        self,
        listener: socket.socket,
        settings: Settings,
        driver: Driver,
        on_socket: Callable[[socket.socket], object],
        keeper: Gatekeeper | None,
    ) -> None:
        self.closed = False
        self._port = listener.getsockname()[1]
        self.lobby = Lobby(self._port, settings, driver, self._watch)
        self._listener = listener
        self._settings = settings
        self._driver = driver
        self._keeper = keeper
        self._on_socket = on_socket if keeper is None else lambda sock: keeper.admit(sock, self.lobby, on_socket)
        self._starved = False
        try:
            self._watch()
        except BaseException:  # Ctrl-C, so the caller never gets this acceptor
            self.close()
            raise

    def accept(self) -> None:
        for taken in range(_ACCEPTS_PER_ROUND):
            # Only the first client of a round is known to be there.
            if self.lobby.full and (taken or not self.lobby.make_room()):
                return None if taken else self._pause()
            try:
                sock, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                if not sockets.is_from_system(error):
                    raise
                return None if taken or self.lobby.make_room() else self._starve(error)
            self._starved = False
            try:
                self._pass_on(sock)
            except BaseException:
                with contextlib.suppress(OSError):  # whoever has it by now finds it ended, and the client dials again
                    sock.shutdown(socket.SHUT_RDWR)
                raise

    def watch_stranger(self, sock: socket.socket, drop: Callable[[], object]) -> None:
        """Hold a socket to the lobby's limits. One that has proved the key is a peer's, and may take its time."""
        if self._keeper is None:
            self.lobby.enter(sock, drop)

    def _pass_on(self, sock: socket.socket) -> None:
        try:
            sockets.configure(sock, self._settings)
        except OSError:  # some systems refuse options on a socket that has been reset already
            sock.close()
        else:
            self._on_socket(sock)

    def close(self) -> None:
        self.closed = True
        self._driver.watch(self._listener.fileno(), None)
        self._listener.close()
        if self._keeper is not None:
            self._keeper.close()

    def _watch(self) -> None:
        if not self.closed:
            self._driver.watch(self._listener.fileno(), self.accept)
            unwatched.discard(self._listener)

    def _starve(self, error: OSError) -> None:
        """Most likely no descriptor is free."""
        if not self._starved:
            self._starved = True
            logger.warning("cannot accept on port %d: %s; its clients wait. See ulimit -n", self._port, error.strerror)
        self._pause()

    def _pause(self) -> None:
        """The listener stays readable, so watching it would spin. The system keeps the clients meanwhile."""
        unwatched.add(self._listener)
        self._driver.watch(self._listener.fileno(), None)
        self._driver.call_at(self._driver.now() + GRACE, self._watch)
