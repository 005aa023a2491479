"""The libucp processes that write to a worker.

Their frames do not say who wrote them. So they are one origin between them, which is lost when the last has gone.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Final

from pyucp.base.errors import ConnectionReset
from pyucp.drivers.driver import Timer
from pyucp.transports.posix import wire
from pyucp.transports.posix.libucp_inbox import LEAST_CAPACITY, LibucpInbox
from pyucp.transports.posix.mappers import Mappers
from pyucp.transports.posix.segments import Segment
from pyucp.transports.posix.writers import NO_STAMP, Writer, WriterTable

if TYPE_CHECKING:
    from pyucp.transports.posix.interface import PosixInterface

_ROLL_CALL: Final = 1.0  # seconds between two looks at whether any libucp writer is left
_ANONYMOUS: Final = ". Shared memory does not say which libucp process sent it, so a death shows only when all are gone"


class LibucpWriters(WriterTable):
    inbox: LibucpInbox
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
        self._roll_call: Timer | None = None
        self.inbox = LibucpInbox(segment, slots, interface.bell, self._driver, self, settings.fifo_stall_timeout)
        if settings.posix_fifo_size is not None:
            self.inbox.expect_writer(settings.posix_fifo_size)

    def __missing__(self, stamp: int) -> Writer:
        if stamp:  # only a corrupt slot has one
            return self[NO_STAMP]
        self._plan_roll_call()
        writer = self[NO_STAMP] = Writer(self, NO_STAMP, "a libucp worker on this machine", _ANONYMOUS)
        return writer

    def _pids(self) -> Iterable[int | None]:
        return [self._mappers.witness, *(each.outbox.pid for each in self.interface.channels_answered_in(self))]

    def _is_abandoned(self, index: int) -> bool:
        return not self._mappers.any_libucp()

    def _plan_roll_call(self) -> None:
        if self._roll_call is not None:
            self._roll_call.cancel()
        self._roll_call = self._driver.call_at(self._driver.now() + _ROLL_CALL, self._call_roll)

    def _call_roll(self) -> None:
        if NO_STAMP in self and self._open:
            self._plan_roll_call()
            if not self._mappers.any_libucp():
                if not self._deaths:
                    self.note_death()
                self.inbox.when_read(self._retire)

    def _retire(self) -> None:
        if NO_STAMP in self and not self._mappers.any_libucp():  # a new one may have come meanwhile
            writer = self[NO_STAMP]
            self._lose(writer, ConnectionReset(f"{writer.peer} has closed its endpoint, or its process has ended"))
            del self[NO_STAMP]
