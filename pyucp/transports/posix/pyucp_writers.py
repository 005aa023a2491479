"""The pyucp workers that write to a worker.

Each of their channels stamps its frames and has a line, so it is an origin of its own, whose end is heard at once.
"""

from __future__ import annotations

import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

from pyucp.base.errors import UcpError
from pyucp.transports.posix import linux, wire
from pyucp.transports.posix.alibis import Alibis
from pyucp.transports.posix.inbox import Inbox
from pyucp.transports.posix.line import Line, open_socket
from pyucp.transports.posix.segments import Segment
from pyucp.transports.posix.writers import Writer, WriterTable

if TYPE_CHECKING:
    from pyucp.transports.posix.interface import PosixInterface

_ACCEPT_PAUSE: Final = 0.1  # seconds, when there is no descriptor left for a line
_BACKLOG: Final = 65535  # the system's limit, whatever that is: a whole job may connect before this worker runs


class PyucpWriters(WriterTable):
    """A frame may come before its writer's line has been accepted."""

    causes_of_stall = "No peer is known to have died or stopped"

    def __init__(self, interface: PosixInterface, nonce: int, slots: int, in_pid_namespace: bool) -> None:
        super().__init__(interface)
        segment = Segment(wire.fifo_file_size(slots), nonce, in_pid_namespace)
        self._alibis: Alibis | None = None
        self._listener = open_socket(nonce)
        try:
            self._listener.listen(_BACKLOG)
            self._listen()
            timeout = interface.settings.fifo_stall_timeout
            self.inbox = Inbox(segment, slots, interface.bell, self._driver, self, timeout)
        except BaseException:
            self._stop_listening()
            raise

    def __missing__(self, stamp: int) -> Writer:
        writer = self[stamp] = Writer(self, stamp, "a worker on this machine")
        return writer

    def close(self) -> None:
        self._stop()
        for writer in self.values():
            if writer.line is not None:
                writer.line.say(wire.GOODBYE)
                writer.line.close()
        super().close()

    def _stop(self) -> None:
        self._stop_listening()
        super()._stop()

    def _pids(self) -> Iterable[int | None]:
        return {writer.pid for writer in self.values()}

    def _is_abandoned(self, index: int) -> bool:
        if self._alibis is None or self._alibis.index != index:
            self._alibis = Alibis(index)
        return self._alibis.gather(pid for pid in self._pids() if pid is not None)

    def _tell_of_loss(self, writer: Writer) -> None:
        if writer.stamp and writer.line is None and self._listener.fileno() >= 0:
            self._accept()  # it must hear before the tail moves
        if writer.line is not None:
            writer.line.hang_up()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._driver.watch(self._listener.fileno(), self._accept)

    def _stop_listening(self) -> None:
        if self._listener.fileno() >= 0:
            self._accept()  # those that wait are owed a last word too
            self._driver.watch(self._listener.fileno(), None)
            self._listener.close()

    def _accept(self) -> None:
        while True:
            try:
                sock, name = self._listener.accept()
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno is None:  # from a signal handler
                    raise
                self._driver.watch(self._listener.fileno(), None)
                self._driver.call_at(self._driver.now() + _ACCEPT_PAUSE, self._listen)
                return
            try:
                self._take(sock, name)
            except BaseException:  # Ctrl-C. Without its line, the writer's end would never be noticed
                if sock.fileno() >= 0:
                    self._take(sock, name)
                raise

    def _take(self, sock: socket.socket, name: bytes) -> None:
        pid, user = linux.peer_of(sock)
        stamp = wire.number_in(name)
        if user != linux.this_user() or not stamp:
            sock.close()
        elif (line := self[stamp].line) is None:
            self._admit(self[stamp], sock, pid)
        elif line.socket is not sock:
            sock.close()

    def _admit(self, writer: Writer, sock: socket.socket, pid: int) -> None:
        inbox = self.inbox

        def on_ping() -> None:
            inbox.when_freed(lambda: line.say(wire.PONG))

        def on_end() -> None:
            if not line.last_word:
                self.note_death()
            inbox.when_read(lambda: self._retire(writer, line.loss(writer.peer)))

        sock.setblocking(False)
        writer.pid, writer.peer = pid, f"the worker in process {pid}"
        writer.line = line = Line(sock, self._driver, on_ping, on_end)
        if writer.lost:
            line.hang_up()

    def _retire(self, writer: Writer, error: UcpError) -> None:
        self.interface.end_flushes()  # a flush that the peer did cover ends well, though its link fails next
        self._lose(writer, error)
        self.pop(writer.stamp, None)
