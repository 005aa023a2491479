"""The receiver's half of a rendezvous: an RTS becomes an `Announcement`, which its family fetches or declines."""

from collections.abc import Callable

import attrs

from pyucp.base.errors import Canceled, ProtocolError, UcpError
from pyucp.base.status import OK, Status
from pyucp.dt.iterator import DataIterator
from pyucp.proto.assembly import Assembly
from pyucp.proto.engine import Engine
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation
from pyucp.proto.transfer import Transfer
from pyucp.rndv.wire import ATS, DATA, RTS, Opcode
from pyucp.transports.base import Origin, Placement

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
            self.link.start(Fetch(self.link, self, destination, on_fetched))

    def acknowledge(self, status: Status = OK) -> None:
        """Tell the sender that no more is wanted. Its send ends with `status`."""
        if self.link is not None:
            self.link.send_control(ATS.am_id, ATS.pack(self.send_id, status, self.size))


class Fetch(Transfer):
    """Brings the data of an announcement into a buffer, by the scheme that selection gives."""

    __slots__ = ("announcement", "assembly", "on_fetched", "origin")

    internal = True

    def __init__(
        self, link: Link, announcement: Announcement, destination: DataIterator, on_fetched: OnFetched
    ) -> None:
        super().__init__(link, Operation.RNDV_RECV, destination)
        self.length = announcement.size
        self.announcement = announcement
        self.on_fetched = on_fetched
        self.assembly: Assembly | None = None  # for schemes in which the data comes in frames
        self.origin: Origin | None = None

    def depend_on(self, origin: Origin) -> None:
        """The data may come on another connection than the link's own, and that one can be lost alone."""
        self.origin = origin
        self._engine.depend(self, origin)

    def end(self, error: UcpError | None) -> None:
        if self.done:
            return
        if self.assembly is not None:
            self.assembly.aim(None)
            self.assembly = None
        if self.origin is not None:
            self._engine.undepend(self, self.origin)
        super().end(error)
        self.on_fetched(error)


RtsHandler = Callable[[int, Announcement, memoryview, Origin], object]
"""Takes the family's word, the announcement, and what follows the RTS header: a key, then the family's trailer."""


class Announcements:
    """Handles RTS and DATA frames."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._families: dict[int, RtsHandler] = {}
        engine.handle(RTS, self._on_rts)
        engine.handle(DATA, self._on_data, self._place_data)

    def route(self, opcode: Opcode, handler: RtsHandler) -> None:
        self._families[opcode] = handler

    def _on_rts(self, frame: memoryview, origin: Origin) -> None:
        word, link_id, send_id, _address, size, opcode = RTS.parse(frame)
        if opcode not in self._families:
            raise ProtocolError(f"an RTS has opcode {opcode}, which this worker does not serve")
        announcement = Announcement(self._engine.links.find(link_id), send_id, size)
        self._families[opcode](word, announcement, frame[RTS.size :], origin)

    def _on_data(self, frame: memoryview, origin: Origin) -> None:
        receive_id, offset = DATA.parse(frame)
        if (assembly := self._assembly(receive_id, origin)) is not None:
            assembly.add(offset, frame[DATA.size :])

    def _place_data(self, head: memoryview, length: int, origin: Origin) -> Placement | None:
        receive_id, offset = DATA.parse(head)
        assembly = self._assembly(receive_id, origin)
        return None if assembly is None else assembly.place(offset, length - DATA.size, DATA.size)

    def _assembly(self, receive_id: int, origin: Origin) -> Assembly | None:
        fetch = self._engine.transfers.find(receive_id)
        if fetch is None:
            return None
        if not isinstance(fetch, Fetch) or fetch.assembly is None:
            raise ProtocolError("a DATA frame names a request that is not waiting for data")
        if fetch.origin is None:
            fetch.depend_on(origin)
        return fetch.assembly
