"""Tracks the pyucp channels that write to a worker.

Each of them stamps its frames and has a socket, so it is an origin of its own, and its end is noticed at once.
"""

from __future__ import annotations

import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

from pyucp.base.errors import UcpError
from pyucp.transports.posix import linux, wire
from pyucp.transports.posix.channel_socket import ChannelSocket, open_socket
from pyucp.transports.posix.processes import ClaimCheck
from pyucp.transports.posix.receive_fifo import ReceiveFifo
from pyucp.transports.posix.segments import Segment
from pyucp.transports.posix.writers import Writer, WriterTable

if TYPE_CHECKING:
    from pyucp.transports.posix.interface import PosixInterface

_ACCEPT_PAUSE: Final = 0.1  # Accepting stops for this many seconds when there is no descriptor left.
_BACKLOG: Final = 65535  # The system caps this. A whole job may connect before this worker first runs.


class PyucpWriters(WriterTable):
    """Owns the FIFO for pyucp writers, and accepts their sockets.

    A frame may come before its writer's socket has been accepted, so either of them creates the `Writer`.
    """

    causes_of_stall = "No peer is known to have died or stopped"

    def __init__(self, interface: PosixInterface, nonce: int, slots: int, in_pid_namespace: bool) -> None:
        super().__init__(interface)
        segment = Segment(wire.fifo_file_size(slots), nonce, in_pid_namespace)
        self._claim_check: ClaimCheck | None = None
        self._listener = open_socket(nonce)
        try:
            self._listener.listen(_BACKLOG)
            self._listen()
            timeout = interface.settings.fifo_stall_timeout
            self.fifo = ReceiveFifo(segment, slots, interface.signal_socket, self._driver, self, timeout)
        except BaseException:
            self._stop_listening()
            raise

    def __missing__(self, stamp: int) -> Writer:
        writer = self[stamp] = Writer(self, stamp, "a worker on this machine")
        return writer

    def close(self) -> None:
        """Tell every writer GOODBYE, including those whose sockets have not been accepted yet."""
        self._stop()
        for writer in self.values():
            if writer.socket is not None:
                writer.socket.send(wire.GOODBYE)
                writer.socket.close()
        super().close()

    def _stop(self) -> None:
        self._stop_listening()
        super()._stop()

    def _pids(self) -> Iterable[int | None]:
        return {writer.pid for writer in self.values()}

    def _is_abandoned(self, index: int) -> bool:
        """Gather more evidence from /proc about the slot. The evidence is kept while the slot is the same."""
        if self._claim_check is None or self._claim_check.index != index:
            self._claim_check = ClaimCheck(index)
        return self._claim_check.rules_out(pid for pid in self._pids() if pid is not None)

    def _tell_of_loss(self, writer: Writer) -> None:
        """Send DROPPED on the writer's socket."""
        if writer.stamp and writer.socket is None and self._listener.fileno() >= 0:
            self._accept()  # The writer must hear before the tail moves, or its flush would succeed.
        if writer.socket is not None:
            writer.socket.drop()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._driver.watch(self._listener.fileno(), self._accept)

    def _stop_listening(self) -> None:
        if self._listener.fileno() >= 0:
            self._accept()  # The writers in the backlog must be told of the end too.
            self._driver.watch(self._listener.fileno(), None)
            self._listener.close()

    def _accept(self) -> None:
        """Accept every waiting socket that is this user's and is named after a stamp."""
        while True:
            try:
                sock, name = self._listener.accept()
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno is None:  # A signal handler of the user's has raised it.
                    raise
                self._driver.watch(self._listener.fileno(), None)
                self._driver.call_at(self._driver.now() + _ACCEPT_PAUSE, self._listen)
                return
            pid, user = linux.peer_of(sock)
            stamp = wire.number_in(name)
            if user == linux.this_user() and stamp and self[stamp].socket is None:
                self._attach_socket(self[stamp], sock, pid)
            else:
                sock.close()

    def _attach_socket(self, writer: Writer, sock: socket.socket, pid: int) -> None:
        """Give a writer its socket. When the socket ends, the writer is retired after its last frame."""
        fifo = self.fifo

        def on_ping() -> None:
            fifo.when_freed(lambda: end.send(wire.PONG))

        def on_end() -> None:
            if not end.close_code:
                self.note_death()
            fifo.when_read(lambda: self._retire(writer, end.loss(writer.peer)))

        sock.setblocking(False)
        writer.pid, writer.peer = pid, f"the worker in process {pid}"
        writer.socket = end = ChannelSocket(sock, self._driver, on_ping, on_end)
        if writer.lost:
            end.drop()

    def _retire(self, writer: Writer, error: UcpError) -> None:
        """Report the end of a writer whose last frame has been read, and forget it."""
        self.interface.end_flushes()  # A flush that the peer did confirm succeeds, though its link fails next.
        self._lose(writer, error)
        self.pop(writer.stamp, None)
