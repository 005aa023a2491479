"""Who writes to a FIFO, and what becomes of them when they die or something is wrong with a frame.

This is what both of a worker's FIFOs need. `pyucp_writers.py` and `libucp_writers.py` add how each kind of writer is
told from the others, and how its end is noticed.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Final

from pyucp.base.errors import NoMemory, ProtocolError, UcpError, interruption
from pyucp.drivers.driver import Timer, logger
from pyucp.transports.base import AM_ID_COUNT, Channel, Handler
from pyucp.transports.posix import wire
from pyucp.transports.posix.alibis import status_of
from pyucp.transports.posix.channel import PosixChannel
from pyucp.transports.posix.inbox import Inbox, Source
from pyucp.transports.posix.line import Line

if TYPE_CHECKING:
    from pyucp.transports.posix.interface import PosixInterface

NO_STAMP: Final = 0

_IGNORING_HANDLERS: Final[Sequence[Handler]] = [lambda frame, origin: None] * AM_ID_COUNT
_INQUIRY: Final = 0.05  # seconds between two looks at whether a slot that holds up the reader is a dead writer's


class Writer:
    """The origin of the frames with one stamp."""

    trusted = True  # only a process of this user can write to the FIFO

    def __init__(self, table: WriterTable, stamp: int, peer: str, caveat: str = "") -> None:
        self._table = table
        self.stamp = stamp
        self.name = wire.channel_name(stamp)
        self.peer = peer
        self.caveat = caveat  # for the explanation of a receive
        self.handlers = table.interface.receiver.handlers
        self.pid: int | None = None
        self.line: Line | None = None

    @property
    def lost(self) -> bool:
        return self.handlers is _IGNORING_HANDLERS

    def pause(self) -> None:
        """Hold this writer back. The other writers of its FIFO wait as well."""
        self._table.pause(self)

    def resume(self) -> None:
        self._table.resume(self)

    def holds_up(self, channel: Channel) -> bool:
        return isinstance(channel, PosixChannel) and channel.answers is self._table


class WriterTable(dict[int, Writer], abc.ABC):
    """The writers of one FIFO, by stamp. A subclass sets `inbox`, and adds a writer when its first frame comes."""

    inbox: Inbox
    causes_of_stall: ClassVar[str]

    def __init__(self, interface: PosixInterface) -> None:
        self.interface = interface
        self.ruin: UcpError | None = None  # why the FIFO cannot be read any further
        self._driver = interface.driver
        self._open = True
        self._deaths: list[int] = []  # the head as each writer was found to have gone with no last word
        self._excused = -1  # the frame whose writer was last said to be stopped
        self._paused: set[Writer] = set()
        self._inquiry: Timer | None = None

    @abc.abstractmethod
    def _pids(self) -> Iterable[int | None]:
        """The processes that are known to be able to write here."""

    @abc.abstractmethod
    def _is_abandoned(self, index: int) -> bool:
        """Whether it is certain that no living writer has yet to fill the slot of that frame."""

    def pause(self, writer: Writer) -> None:
        if self._open and not writer.lost:
            self._paused.add(writer)
            self.inbox.pause()

    def resume(self, writer: Writer) -> None:
        self._paused.discard(writer)
        if not self._paused:
            self.inbox.resume()

    def note_death(self) -> None:
        self._deaths.append(self.inbox.claimed)
        self.inbox.when_read(self._forget_deaths)
        self._plan_inquiry()

    def close(self) -> None:
        self._stop()
        self._paused.clear()
        self.clear()

    def _stop(self) -> None:
        """Take no more frames and no more writers."""
        self._open = False
        self.inbox.close()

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
        stalled = f"a slot was claimed over {self.interface.settings.fifo_stall_timeout:g} s ago and is still unwritten"
        if stopped := [pid for pid in self._pids() if pid is not None and _is_stopped(pid)]:
            if self._excused != index:
                self._excused = index
                self._report(f"{stalled}. Process {stopped[0]} is stopped, and no frame is received until it goes on")
        elif death := next((head for head in self._deaths if head > index), None):
            self._deaths.remove(death)
            self.inbox.skip()
            self._report(f"{stalled}. A peer has died, so its last frame is passed over")
        else:
            self.on_ruin(f"{stalled}. {self.causes_of_stall}")

    def on_ruin(self, flaw: str) -> None:
        """No answer can come any more, so fail all that might wait for one. New peers then take another transport."""
        error = ProtocolError(f"the shared-memory FIFO is stalled for good, and its connections are dropped: {flaw}")
        self.ruin = error
        self._stop()
        for writer in list(self.values()):
            self._lose(writer, error)
        for channel in self.interface.channels_answered_in(self):
            channel.fail(error)
        self._driver.defer(functools.partial(self._driver.report, error))

    def _report(self, news: str) -> None:
        error = UcpError(f"the shared-memory FIFO is stalled: {news}")
        self._driver.defer(functools.partial(self._driver.report, error))

    def _forget_deaths(self) -> None:
        self._deaths = [head for head in self._deaths if head > self.inbox.handled]

    # A dead writer's slot, where that can be proved sooner than the stall times out.

    def _plan_inquiry(self, abandoned: int = -1) -> None:
        if self._inquiry is not None:
            self._inquiry.cancel()
        self._inquiry = self._driver.call_at(self._driver.now() + _INQUIRY, lambda: self._inquire(abandoned))

    def _inquire(self, abandoned: int) -> None:
        """A poll comes between the proof and the skip, and finds the frame of a writer that had finished in time."""
        index = self.inbox.handled
        if not self._open or not any(head > index for head in self._deaths):
            return
        self._plan_inquiry()
        if index == abandoned:
            self.inbox.skip()
            self._report("a slot is claimed and unwritten. A peer has died, so its last frame is passed over")
        elif self._is_abandoned(index):
            self._plan_inquiry(abandoned=index)

    # The end of a writer.

    def _drop(self, writer: Writer, error: UcpError) -> None:
        """A receiver that has no endpoint would otherwise lose messages with no word."""
        logger.warning("dropped the connection with %s: %s", writer.peer, error)
        self._lose(writer, error)
        if not writer.stamp:
            self.pop(NO_STAMP, None)  # such writers cannot be told, so their later frames start afresh

    def _lose(self, writer: Writer, error: UcpError) -> None:
        """A writer stays in the table until it has gone, since more of its frames may come."""
        if not writer.lost:
            self._tell_of_loss(writer)
            self.resume(writer)
            writer.handlers = _IGNORING_HANDLERS
            self.interface.receiver.on_origin_lost(writer, error)

    def _tell_of_loss(self, writer: Writer) -> None:
        """Let the writer know that its frames are passed over from now on, if there is a way."""


def _is_stopped(pid: int) -> bool:
    try:
        return status_of(Path("/proc", str(pid)))[0] in (b"T", b"t")
    except OSError:
        return False
