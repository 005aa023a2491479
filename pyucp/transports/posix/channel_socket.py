"""Keeps the Unix socket that goes with each channel between two pyucp workers. No frame travels on it.

A FIFO cannot say that a peer has died, or wake a writer when there is room. A socket can, and costs nothing while
frames flow. The writer's end is named after its stamp, which tells the reader whose frames are whose. The one-byte
codes that it carries are listed in `wire.py`.

    writer                                reader
    PING, before it sleeps          -->
                                    <--   PONG, once its tail has passed the frames claimed so far
    FIN or GOODBYE, as it closes    -->
                                    <--   DROPPED after a bad frame, or GOODBYE as its worker closes

A socket that ends with none of FIN, GOODBYE and DROPPED is taken to mean that the peer has died.
"""

import socket
from collections.abc import Callable

from pyucp.base.errors import ConnectionReset, PeerClosed, UcpError
from pyucp.drivers.driver import Driver
from pyucp.transports.posix import linux, wire


def open_socket(number: int) -> socket.socket:
    """Make a stream socket that is named after a nonce or a stamp."""
    sock = linux.local_socket(socket.SOCK_STREAM)
    try:
        sock.bind(wire.socket_name(number))
    except BaseException:
        sock.close()
        raise
    return sock


class ChannelSocket:
    """One end of a channel's socket.

    It calls `on_code` for a PING or a PONG, and `on_end` when the other end has closed or died.
    """

    def __init__(
        self, sock: socket.socket, driver: Driver, on_code: Callable[[], object], on_end: Callable[[], object]
    ) -> None:
        self.closed = False
        self._socket = sock
        self._driver = driver
        self._on_code = on_code
        self._on_end = on_end
        self.close_code = b""  # This is FIN, GOODBYE or DROPPED if the other end has left by choice.
        driver.watch(sock.fileno(), self._read)

    def send(self, code: bytes) -> None:
        """Send a one-byte code, without blocking or failing."""
        try:
            self._socket.send(code, linux.NO_SIGPIPE)
        except OSError:
            pass  # Either the peer has gone, which `_read` will find, or it has plenty of codes to wake it.

    def drop(self) -> None:
        """Tell the writer that its frames are ignored from here on. This end still hears when the writer has gone."""
        self.send(wire.DROPPED)
        try:
            self._socket.shutdown(socket.SHUT_WR)
        except OSError:
            pass

    def was_dropped(self) -> bool:
        """Say whether the reader has sent DROPPED. The socket is asked, since that may have come in this round."""
        try:
            return wire.DROPPED in (self.close_code if self.closed else self._socket.recv(64, socket.MSG_PEEK))
        except (BlockingIOError, ConnectionError):
            return False

    def close(self) -> None:
        if not self.closed:
            self._driver.watch(self._socket.fileno(), None)
            self.closed = True
            self._socket.close()

    def loss(self, peer: str) -> UcpError:
        """Make the error that says why the other end has gone."""
        if self.close_code == wire.GOODBYE:
            return PeerClosed(f"{peer} has closed")
        if self.close_code == wire.FIN:
            return ConnectionReset(f"{peer} closed its endpoint")
        if self.close_code == wire.DROPPED:
            return ConnectionReset(f"{peer} has dropped the connection; its log says why")
        return ConnectionReset(f"lost the connection to {peer}: it has dropped it, or its process has ended")

    def _read(self) -> None:
        """Act on the codes that have come, and then consume them. Only the last matters, since PINGs merge."""
        try:
            codes = self._socket.recv(64, socket.MSG_PEEK)
        except BlockingIOError:
            return
        except ConnectionError:
            codes = b""
        if codes[-1:] in (wire.FIN, wire.GOODBYE, wire.DROPPED, b""):
            self.close_code = codes[-1:]
            self._on_end()
            self.close()
        else:
            self._on_code()
            self._socket.recv(len(codes))
