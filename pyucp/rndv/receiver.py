"""The receiver's half of a rendezvous: it hands each RTS to its family, which fetches the data or declines it."""

from collections.abc import Callable

import attrs

from pyucp.base.errors import Canceled, ProtocolError, UcpError, error_for
from pyucp.base.status import NO_RESOURCE, OK, Status
from pyucp.dt.iterator import DataIterator
from pyucp.memory.rkey import PackedKey
from pyucp.proto.engine import Engine
from pyucp.proto.inbound import Inbound, handle_data_frames
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation
from pyucp.proto.stash import Stash
from pyucp.rndv.registration import keep_while_writable, parse_rkey
from pyucp.rndv.wire import ATP, ATS, DATA, RTS, SHORT_ATP, Opcode
from pyucp.transports.base import Origin

OnFetched = Callable[[UcpError | None], object]


@attrs.define(eq=False)
class Rts:
    """A message whose data is still with its sender. `link` is None if our end had gone before the RTS came."""

    link: Link | None
    send_id: int
    size: int
    address: int = 0  # of the sender's buffer
    key: PackedKey | None = None  # None if that is not open to us
    start: int = 0  # in the message, if this is one fragment of a pipeline

    def fetch(self, destination: DataIterator, on_fetched: OnFetched) -> "RndvRecv | None":
        if self.link is None:
            on_fetched(Canceled("the message came by rendezvous on an endpoint that has been closed or has failed"))
            return None
        rndv = RndvRecv(self.link, self, destination, on_fetched)
        rndv.answer()
        return rndv

    def acknowledge(self, status: Status = OK) -> None:
        """Tell the sender that no more is wanted. Its send ends with `status`."""
        if self.link is not None:
            self.link.send_control(ATS.am_id, ATS.pack(self.send_id, status, self.size))


class RndvRecv(Inbound):
    """Brings the data of an announcement into a buffer, by the scheme that selection gives."""

    __slots__ = ("gets_due", "irrevocable", "key", "on_fetched", "open_to_puts", "put_bytes", "rts")

    _internal = True

    def __init__(self, link: Link, rts: Rts, destination: DataIterator, on_fetched: OnFetched) -> None:
        super().__init__(link, Operation.RNDV_RECV, destination)
        self.length = self.footprint = rts.size
        self.rts = rts
        self.on_fetched = on_fetched
        self.key = rts.key
        self.gets_due = 0  # gets that have yet to complete
        self.put_bytes = 0  # The sender's ATP frames have reported so many bytes as written.
        self.open_to_puts = self.irrevocable = False

    def acknowledge(self) -> bool:
        """We have the data. The receive ends only once the ATS is on its way, for its user may then stop progress."""
        ats = ATS.pack(self.rts.send_id, OK, self.length)
        if self.link.am.am_send(ATS.am_id, ats, b"", None) is NO_RESOURCE:
            return False
        self.release()
        return True

    def divert(self, stash: Stash) -> None:
        """Bring the rest into a stash that has a copy of the buffer, since the receive wants its buffer back."""
        buffer = self.data
        if not self.gets_due and (self.registration is None or self.registration.move_to(stash.view)):
            self.data, self.on_fetched = stash.view, stash.on_filled
            if self.assembly is not None:
                self.assembly.move_to(stash.view)
            return

        def copy_late(error: UcpError | None) -> None:  # A device is writing to the buffer, and cannot be stopped.
            stash.view[:] = buffer[: self.length]
            stash.on_filled(error)

        self.on_fetched = copy_late

    def end(self, error: UcpError | None) -> None:
        if not self.done:
            if error is not None and self.irrevocable:
                keep_while_writable(self.data, self.link, error)
            self.on_fetched(error)
            super().end(error)


RtsHandler = Callable[[int, Rts, memoryview, Origin], object]
"""Takes the family's word, the announcement, and what follows the RTS header: a key, then the family's trailer."""


class RtsReceiver:
    """Handles RTS, DATA and ATP frames."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._families: dict[int, RtsHandler] = {}
        engine.handle(RTS, self._on_rts)
        engine.handle(ATP, self._on_atp)
        handle_data_frames(engine, DATA, RndvRecv)

    def route(self, opcode: Opcode, handler: RtsHandler) -> None:
        self._families[opcode] = handler

    def _on_rts(self, frame: memoryview, origin: Origin) -> None:
        word, link_id, send_id, address, size, opcode = RTS.parse(frame)
        if opcode not in self._families:
            raise ProtocolError(f"an RTS has opcode {opcode}, which this worker does not serve")
        link, rest = self._engine.links.find(link_id), frame[RTS.size :]
        self._families[opcode](word, Rts(link, send_id, size, address, parse_rkey(address, rest)), rest, origin)

    def _on_atp(self, frame: memoryview, origin: Origin) -> None:
        receive_id, status, *sized = (ATP if len(frame) > SHORT_ATP.size else SHORT_ATP).parse(frame)
        if (rndv := self._engine.transfers.find(receive_id)) is None:
            return
        if not isinstance(rndv, RndvRecv) or not rndv.open_to_puts or (rndv.assembly and rndv.assembly.received):
            raise ProtocolError("an ATP names a request that is not waiting for a put")
        size = sized[0] if sized else rndv.length
        if status:
            rndv.abort(error_for(status, f"{rndv.link.peer} could not write the message"))
        elif rndv.put_bytes + size > rndv.length:
            raise ProtocolError(f"the ATPs of a rendezvous add up to more than its {rndv.length} bytes")
        else:
            rndv.put_bytes += size
            if rndv.put_bytes == rndv.length:
                rndv.release()
