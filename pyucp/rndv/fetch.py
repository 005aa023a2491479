"""The receiver's half of a rendezvous: an RTS becomes an `Announcement`, which its family fetches or declines."""

from collections.abc import Callable

import attrs

from pyucp.base.errors import Canceled, ProtocolError, UcpError
from pyucp.base.status import OK, Status
from pyucp.dt.iterator import DataIterator
from pyucp.proto.engine import Engine
from pyucp.proto.inbound import Inbound, handle_data_frames
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation
from pyucp.rndv.wire import ATS, DATA, RTS, Opcode
from pyucp.transports.base import Origin

OnFetched = Callable[[UcpError | None], object]


@attrs.define(eq=False)
class Announcement:
    """A message whose data is still with its sender. `link` is None if our end had gone before the RTS came."""

    link: Link | None
    send_id: int
    size: int

    def fetch(self, destination: DataIterator, on_fetched: OnFetched) -> None:
        if self.link is None:
            on_fetched(Canceled("the message came by rendezvous on an endpoint that has been closed or has failed"))
        else:
            self.link.answer(Fetch(self.link, self, destination, on_fetched))

    def acknowledge(self, status: Status = OK) -> None:
        """Tell the sender that no more is wanted. Its send ends with `status`."""
        if self.link is not None:
            self.link.send_control(ATS.am_id, ATS.pack(self.send_id, status, self.size))


class Fetch(Inbound):
    """Brings the data of an announcement into a buffer, by the scheme that selection gives."""

    __slots__ = ("announcement", "on_fetched")

    internal = True

    def __init__(
        self, link: Link, announcement: Announcement, destination: DataIterator, on_fetched: OnFetched
    ) -> None:
        super().__init__(link, Operation.RNDV_RECV, destination)
        self.length = self.footprint = announcement.size
        self.announcement = announcement
        self.on_fetched = on_fetched

    def end(self, error: UcpError | None) -> None:
        if not self.done:
            # First: if Ctrl-C strikes on the way, this is not done yet, so the link's end comes back here.
            self.on_fetched(error)
            super().end(error)


RtsHandler = Callable[[int, Announcement, memoryview, Origin], object]
"""Takes the family's word, the announcement, and what follows the RTS header: a key, then the family's trailer."""


class Announcements:
    """Handles RTS and DATA frames."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._families: dict[int, RtsHandler] = {}
        engine.handle(RTS, self._on_rts)
        handle_data_frames(engine, DATA, Fetch)

    def route(self, opcode: Opcode, handler: RtsHandler) -> None:
        self._families[opcode] = handler

    def _on_rts(self, frame: memoryview, origin: Origin) -> None:
        word, link_id, send_id, _address, size, opcode = RTS.parse(frame)
        if opcode not in self._families:
            raise ProtocolError(f"an RTS has opcode {opcode}, which this worker does not serve")
        announcement = Announcement(self._engine.links.find(link_id), send_id, size)
        self._families[opcode](word, announcement, frame[RTS.size :], origin)
