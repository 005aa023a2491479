"""The socket that goes with each channel between two pyucp workers. No frame travels on it.

A FIFO cannot say that a peer has died, or wake a writer when there is room. A socket can, and costs nothing while
frames flow. The writer's end is named after its stamp, which tells the reader whose frames are whose.
"""

import socket
from collections.abc import Callable

from pyucp.base.errors import ConnectionReset, PeerClosed, UcpError
from pyucp.drivers.driver import Driver
from pyucp.transports.posix import linux, wire


def open_socket(number: int) -> socket.socket:
    sock = linux.local_socket(socket.SOCK_STREAM)
    try:
        sock.bind(wire.socket_name(number))
    except BaseException:
        sock.close()
        raise
    return sock


class Line:
    """`on_word` hears of a ping or a pong. `on_end` hears that the other end has closed, perhaps more than once."""

    def __init__(
        self, sock: socket.socket, driver: Driver, on_word: Callable[[], object], on_end: Callable[[], object]
    ) -> None:
        self.closed = False
        self.socket = sock
        self._driver = driver
        self._on_word = on_word
        self._on_end = on_end
        self.last_word = b""  # FIN, GOODBYE or DROPPED, if the other end has gone by choice
        driver.watch(sock.fileno(), self._read)

    def say(self, word: bytes) -> None:
        try:
            self.socket.send(word, linux.NO_SIGPIPE)
        except OSError:
            pass  # either it has gone, which `_read` will find, or it has plenty to wake it

    def hang_up(self) -> None:
        """The other end hears that this one has gone. This one still hears when the other has."""
        self.say(wire.DROPPED)
        try:
            self.socket.shutdown(socket.SHUT_WR)
        except OSError:
            pass

    def was_dropped(self) -> bool:
        """Asks the socket, since the word may have come since the last round."""
        try:
            return wire.DROPPED in (self.last_word if self.closed else self.socket.recv(64, socket.MSG_PEEK))
        except (BlockingIOError, ConnectionError):
            return False

    def close(self) -> None:
        if not self.closed:
            self._driver.watch(self.socket.fileno(), None)
            self.closed = True
            self.socket.close()

    def loss(self, peer: str) -> UcpError:
        if self.last_word == wire.GOODBYE:
            return PeerClosed(f"{peer} has closed")
        if self.last_word == wire.FIN:
            return ConnectionReset(f"{peer} closed its endpoint")
        if self.last_word == wire.DROPPED:
            return ConnectionReset(f"{peer} has dropped the connection; its log says why")
        return ConnectionReset(f"lost the connection to {peer}: it has dropped it, or its process has ended")

    def _read(self) -> None:
        # Words are taken off only once they have been acted on, so that Ctrl-C cannot lose one.
        try:
            words = self.socket.recv(64, socket.MSG_PEEK)
        except BlockingIOError:
            return
        except ConnectionError:
            words = b""
        if words[-1:] in (wire.FIN, wire.GOODBYE, wire.DROPPED, b""):
            self.last_word = words[-1:]
            self._on_end()
            self.close()
        else:
            self._on_word()
            self.socket.recv(len(words))
