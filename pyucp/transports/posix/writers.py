"""Who writes to a worker's FIFO, and what becomes of them when they die or something is wrong with a frame.

Each channel of a pyucp peer stamps its frames and has a line, so it is an origin of its own. libucp's writers
cannot be told apart, and are one origin between them, which is lost when the last of them has gone.
"""

from __future__ import annotations

import functools
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Final

from pyucp.base.driver import Timer, logger
from pyucp.base.errors import ConnectionReset, NoMemory, ProtocolError, UcpError, interruption
from pyucp.transports.base import AM_ID_COUNT, Handler
from pyucp.transports.posix import linux, wire
from pyucp.transports.posix.alibis import Alibis, status_of
from pyucp.transports.posix.inbox import Source
from pyucp.transports.posix.line import Line, open_socket
from pyucp.transports.posix.mappers import Mappers

if TYPE_CHECKING:
    from pyucp.transports.posix.interface import PosixInterface

_IGNORING_HANDLERS: Final[Sequence[Handler]] = [lambda frame, origin: None] * AM_ID_COUNT
_ACCEPT_PAUSE: Final = 0.1  # seconds, when there is no descriptor left for a line
_BACKLOG: Final = 65535  # the system's limit, whatever that is: a whole job may connect before this worker runs
_NO_STAMP: Final = 0
_ROLL_CALL: Final = 1.0  # seconds between two looks at whether any libucp writer is left
_INQUIRY: Final = 0.05  # seconds between two looks at whether a slot that holds up the reader is a dead writer's
_ANONYMOUS: Final = ". Shared memory does not say which libucp process sent it, so a death shows only when all are gone"


class Writer:
    """The origin of the frames with one stamp."""

    trusted = True  # only a process of this user can write to the FIFO

    def __init__(self, table: WriterTable, stamp: int, handlers: Sequence[Handler]) -> None:
        self._table = table
        self.stamp = stamp
        self.name = wire.channel_name(stamp)
        self.peer = "a worker on this machine" if stamp else "a libucp worker on this machine"
        self.caveat = "" if stamp else _ANONYMOUS  # for the explanation of a receive
        self.handlers = handlers
        self.pid: int | None = None
        self.line: Line | None = None

    def pause(self) -> None:
        """Hold this writer back. All writers share the FIFO, so the others wait as well."""
        self._table.pause(self)

    def resume(self) -> None:
        self._table.resume(self)


class WriterTable(dict[int, Writer]):
    """By stamp. A frame may come before its writer's line has been accepted."""

    def __init__(self, interface: PosixInterface, nonce: int) -> None:
        self._interface = interface
        self._driver = interface.driver
        self._deaths: list[int] = []  # the head as each writer was found to have gone with no last word
        self._excused = -1  # the frame whose writer was last said to be stopped
        self._paused: set[Writer] = set()
        self._mappers = Mappers(nonce)
        self._roll_call: Timer | None = None
        self._inquiry: Timer | None = None
        self._alibis: Alibis | None = None
        self._listener = open_socket(nonce)
        self._listener.listen(_BACKLOG)
        self._listen()

    def __missing__(self, stamp: int) -> Writer:
        if not stamp:
            self._plan_roll_call()
        writer = self[stamp] = Writer(self, stamp, self._interface.receiver.handlers)
        return writer

    def pause(self, writer: Writer) -> None:
        if self.get(writer.stamp) is writer and writer.handlers is not _IGNORING_HANDLERS:
            self._paused.add(writer)
            self._interface.inbox.pause()

    def resume(self, writer: Writer) -> None:
        self._paused.discard(writer)
        if not self._paused:
            self._interface.inbox.resume()

    def note_death(self) -> None:
        self._deaths.append(self._interface.inbox.claimed)
        self._interface.inbox.when_read(self._forget_deaths)
        self._plan_inquiry()

    def lose_all(self, error: UcpError) -> None:
        self._stop_listening()
        for writer in list(self.values()):
            self._lose(writer, error)

    def close(self) -> None:
        self._stop_listening()
        for writer in self.values():
            if writer.line is not None:
                writer.line.say(wire.GOODBYE)
                writer.line.close()
        self._paused.clear()
        self.clear()

    # From the inbox.

    def on_exception(self, source: Source, exception: BaseException) -> None:
        assert isinstance(source, Writer)
        if not isinstance(exception, ProtocolError):
            self._drop(source, interruption(exception))
            return
        fault = "sent too much" if isinstance(exception, NoMemory) else "broke the protocol"
        if source.stamp:
            self._drop(source, type(exception)(f"{source.peer} {fault}: {exception}"))
        else:
            logger.warning("dropped a frame from %s, which %s and cannot be told: %s", source.peer, fault, exception)

    def on_corrupt(self, source: Source, flaw: str) -> None:
        assert isinstance(source, Writer)
        self._drop(source, ProtocolError(f"the shared-memory FIFO is corrupt, and a frame is lost: {flaw}"))

    def on_stall(self, index: int) -> None:
        """Nothing says whose slot it is. To pass over one whose writer may yet go on would corrupt a later frame."""
        interface = self._interface
        stalled = f"a slot was claimed over {interface.settings.fifo_stall_timeout:g} s ago and is still unwritten"
        pids = {*(writer.pid for writer in self.values()), *(channel.outbox.pid for channel in interface.channels)}
        if stopped := [pid for pid in pids if pid is not None and _is_stopped(pid)]:
            if self._excused != index:
                self._excused = index
                self._report(f"{stalled}. Process {stopped[0]} is stopped, and no frame is received until it goes on")
        elif death := next((head for head in self._deaths if head > index), None):
            self._deaths.remove(death)
            interface.inbox.skip()
            self._report(f"{stalled}. A peer has died, so its last frame is passed over")
        else:
            self.on_ruin(
                f"{stalled}. Either its writer was killed, or libucp processes that write here differ in"
                " UCX_POSIX_FIFO_SIZE (64 up to release 1.15, then 256) or have set UCX_POSIX_FIFO_ELEM_SIZE"
            )

    def on_ruin(self, flaw: str) -> None:
        error = ProtocolError(f"the shared-memory FIFO is stalled for good, and its connections are dropped: {flaw}")
        self._interface.give_up(error)
        self._driver.defer(functools.partial(self._driver.report, error))

    def _report(self, news: str) -> None:
        error = UcpError(f"the shared-memory FIFO is stalled: {news}")
        self._driver.defer(functools.partial(self._driver.report, error))

    def _forget_deaths(self) -> None:
        self._deaths = [head for head in self._deaths if head > self._interface.inbox.handled]

    # A dead writer's slot, where that can be proved sooner than the stall times out.

    def _plan_inquiry(self) -> None:
        if self._inquiry is not None:
            self._inquiry.cancel()
        self._inquiry = self._driver.call_at(self._driver.now() + _INQUIRY, self._inquire)

    def _inquire(self) -> None:
        """A poll comes between two of these, and finds the frame of a writer that had finished before its alibi."""
        index = self._interface.inbox.handled
        if self._listener.fileno() < 0 or not any(head > index for head in self._deaths):
            self._alibis = None
            return
        self._plan_inquiry()
        if self._alibis is None or self._alibis.index != index:
            self._alibis = Alibis(index)
        if self._alibis.complete:
            self._interface.inbox.skip()
            self._report("a slot is claimed and unwritten. A peer has died, so its last frame is passed over")
        else:
            pids = {writer.pid for writer in self.values() if writer.pid is not None}
            self._alibis.complete = self._alibis.gather(pids) and not self._any_libucp()

    # libucp's writers.

    def _plan_roll_call(self) -> None:
        if self._roll_call is not None:
            self._roll_call.cancel()
        self._roll_call = self._driver.call_at(self._driver.now() + _ROLL_CALL, self._call_roll)

    def _call_roll(self) -> None:
        if _NO_STAMP in self and self._listener.fileno() >= 0:
            self._plan_roll_call()
            if not self._any_libucp():
                if not self._deaths:
                    self.note_death()
                self._interface.inbox.when_read(self._retire_libucp)

    def _retire_libucp(self) -> None:
        if _NO_STAMP in self and not self._any_libucp():  # a new one may have come meanwhile
            writer = self[_NO_STAMP]
            error = ConnectionReset(f"{writer.peer} has closed its endpoint, or its process has ended")
            self._lose(writer, error)
            del self[_NO_STAMP]

    def _any_libucp(self) -> bool:
        return self._mappers.any_libucp({writer.pid for writer in self.values()})

    # Lines.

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
        inbox = self._interface.inbox

        def on_ping() -> None:
            inbox.when_freed(lambda: line.say(wire.PONG))

        def on_end() -> None:
            if not line.last_word:
                self.note_death()
            inbox.when_read(lambda: self._retire(writer, line.loss(writer.peer)))

        sock.setblocking(False)
        writer.pid, writer.peer = pid, f"the worker in process {pid}"
        writer.line = line = Line(sock, self._driver, on_ping, on_end)
        if writer.handlers is _IGNORING_HANDLERS:
            line.hang_up()

    # The end of a writer.

    def _retire(self, writer: Writer, error: UcpError) -> None:
        self._interface.end_flushes()  # a flush that the peer did cover ends well, though its link fails next
        self._lose(writer, error)
        self.pop(writer.stamp, None)

    def _drop(self, writer: Writer, error: UcpError) -> None:
        """A receiver that has no endpoint would otherwise lose messages with no word."""
        logger.warning("dropped the connection with %s: %s", writer.peer, error)
        self._lose(writer, error)
        if not writer.stamp:
            self.pop(_NO_STAMP, None)  # libucp's writers cannot be told, so their later frames start afresh

    def _lose(self, writer: Writer, error: UcpError) -> None:
        """It stays in the table until its line ends, since more of its frames may come."""
        if writer.handlers is not _IGNORING_HANDLERS:
            if writer.stamp and writer.line is None and self._listener.fileno() >= 0:
                self._accept()  # it must hear before the tail moves
            if writer.line is not None:
                writer.line.hang_up()
            self.resume(writer)
            writer.handlers = _IGNORING_HANDLERS
            self._interface.receiver.on_origin_lost(writer, error)


def _is_stopped(pid: int) -> bool:
    try:
        return status_of(Path("/proc", str(pid)))[0] in (b"T", b"t")
    except OSError:
        return False
