"""Tracks the libucp processes that write to a worker.

Their frames do not say who wrote them. So they are one origin between them, which is lost when the last has gone.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

from pyucp.base.errors import ConnectionReset
from pyucp.drivers.driver import Timer
from pyucp.transports.posix import wire
from pyucp.transports.posix.libucp_fifo import LEAST_CAPACITY, LibucpFifo
from pyucp.transports.posix.processes import Mappers
from pyucp.transports.posix.segments import Segment
from pyucp.transports.posix.writers import NO_STAMP, Writer, WriterTable

if TYPE_CHECKING:
    from pyucp.transports.posix.interface import PosixInterface

_LIVENESS_INTERVAL: Final = 1.0  # The search for a living libucp writer is repeated after so many seconds.
_ANONYMOUS: Final = ". Shared memory does not say which libucp process sent it, so a death shows only when all are gone"


class LibucpWriters(WriterTable):
    """Owns the FIFO for libucp writers. Its one `Writer` has `NO_STAMP`, and stands for them all."""

    fifo: LibucpFifo
    causes_of_stall = (
        "Either its writer was killed, or a libucp process that writes here has set UCX_POSIX_FIFO_SIZE or"
        " UCX_POSIX_FIFO_ELEM_SIZE for itself alone"
    )

    def __init__(self, interface: PosixInterface, nonce: int, in_pid_namespace: bool) -> None:
        super().__init__(interface)
        settings = interface.settings
        slots = max(settings.posix_fifo_size or 0, LEAST_CAPACITY)
        segment = Segment(wire.fifo_file_size(slots), nonce, in_pid_namespace, fresh_id=True)
        self._mappers = Mappers(nonce, len(segment.memory))
        self._liveness_check: Timer | None = None
        self.fifo = LibucpFifo(segment, slots, interface.signal_socket, self._driver, self, settings.fifo_stall_timeout)
        if settings.posix_fifo_size is not None:
            self.fifo.expect_writer(settings.posix_fifo_size)

    def __missing__(self, stamp: int) -> Writer:
        """Create the shared origin for the first frame, and start to watch for the last writer's end."""
        if stamp:  # Only a corrupt slot has a stamp in this FIFO.
            return self[NO_STAMP]
        self._plan_liveness_check()
        writer = self[NO_STAMP] = Writer(self, NO_STAMP, "a libucp worker on this machine", _ANONYMOUS)
        return writer

    def _pids(self) -> Iterable[int | None]:
        return [self._mappers.last_found, *(each.remote.pid for each in self.interface.channels_answered_in(self))]

    def _is_abandoned(self, index: int) -> bool:
        return not self._mappers.any_libucp()

    def _plan_liveness_check(self) -> None:
        if self._liveness_check is not None:
            self._liveness_check.cancel()
        self._liveness_check = self._driver.call_at(self._driver.now() + _LIVENESS_INTERVAL, self._check_liveness)

    def _check_liveness(self) -> None:
        """Retire the origin, after its last frame, if no libucp process has the FIFO mapped any more."""
        if NO_STAMP in self and self._open:
            self._plan_liveness_check()
            if not self._mappers.any_libucp():
                if not self._deaths:
                    self.note_death()
                self.fifo.when_read(self._retire)

    def _retire(self) -> None:
        """Report the shared origin as lost. A later frame creates a new one."""
        if NO_STAMP in self and not self._mappers.any_libucp():  # A new writer may have come meanwhile.
            writer = self[NO_STAMP]
            self._lose(writer, ConnectionReset(f"{writer.peer} has closed its endpoint, or its process has ended"))
            del self[NO_STAMP]
