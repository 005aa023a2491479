"""The receiver's half of a rendezvous: it takes the RTS, and brings the data in once there is a buffer for it.

1. `RtsReceiver` parses the frame into an `Rts`, and hands that to the tag matcher or to the active message receiver.
2. When a receive wants the message, its family calls `Rts.fetch`, which starts an internal request, a `RndvRecv`.
3. Selection gives that request its protocol, and this is where the scheme is chosen: `get.py` or `rkey_ptr.py` if the
   receiver reads the data itself, `rtr.py` if it asks the sender, and `ats.py` if the message is empty.
4. The `RndvRecv` ends when its ATS has gone, or when the ATP or the last DATA frame has come. It then calls
   `on_fetched`, which completes the user's receive.
"""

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
    """An RTS that has arrived, and stands for a message whose data is still with the sender."""

    link: Link | None  # This is None if our end of the link had gone before the RTS came.
    send_id: int
    size: int
    address: int = 0  # This is where the message lies in the sender's memory.
    key: PackedKey | None = None  # This is the rkey to that memory, or None if the sender has not registered it.
    start: int = 0  # A pipeline makes an `Rts` for each fragment, which begins at this offset in the message.

    def fetch(self, destination: DataIterator, on_fetched: OnFetched) -> "RndvRecv | None":
        """Start bringing the data into `destination`, and call `on_fetched` when it is there or has been lost.

        The call may come before this method returns. The result is None if there is no link to fetch the data over.
        """
        if self.link is None:
            on_fetched(Canceled("the message came by rendezvous on an endpoint that has been closed or has failed"))
            return None
        rndv = RndvRecv(self.link, self, destination, on_fetched)
        rndv.answer()
        return rndv

    def decline(self, status: Status = OK) -> None:
        """Send an ATS without fetching the data, which ends the peer's send with `status`."""
        if self.link is not None:
            self.link.send_control(ATS.am_id, ATS.pack(self.send_id, status, self.size))


class RndvRecv(Inbound):
    """The internal request that brings the data of one RTS into a buffer (libucp's `UCP_OP_ID_RNDV_RECV`).

    It has one hold. If the receiver reads the data, `offset` counts the bytes that it has started to read, and
    `acknowledge` releases the hold. After an RTR the sender moves the data, so `offset` stays 0. The hold is then
    released by the last ATP, or by the assembly that `Inbound` keeps for DATA frames.
    """

    __slots__ = ("gets_due", "irrevocable", "key", "on_fetched", "open_to_puts", "put_bytes", "rts")

    _internal = True

    def __init__(self, link: Link, rts: Rts, destination: DataIterator, on_fetched: OnFetched) -> None:
        super().__init__(link, Operation.RNDV_RECV, destination)
        self.length = self.footprint = rts.size
        self.rts = rts
        self.on_fetched = on_fetched
        self.key = rts.key  # Selection offers only the schemes whose lanes this rkey opens.
        self.gets_due = 0  # So many gets have been started and have yet to complete.
        self.put_bytes = 0  # The sender's ATP frames have reported so many bytes as written.
        self.open_to_puts = False  # The RTR has given the sender the buffer's address.
        self.irrevocable = False  # The sender could write there even after the buffer has been deregistered.

    def acknowledge(self) -> bool:
        """Send the ATS for data that has been read, and end this request. Answer False if the lane has no room.

        The receive must not complete while its ATS waits in a queue. The user might make no more progress after that,
        and the sender would wait for ever.
        """
        ats = ATS.pack(self.rts.send_id, OK, self.length)
        if self.link.am.am_send(ATS.am_id, ats, b"", None) is NO_RESOURCE:
            return False
        self.release()
        return True

    def divert(self, stash: Stash) -> None:
        """Bring the rest of the data into `stash`, because the task that awaited the receive has been cancelled.

        The stash already has a copy of what has landed in the user's buffer, and keeps the message for a later receive.
        """
        buffer = self.data
        if not self.gets_due and (self.registration is None or self.registration.move_to(stash.view)):
            self.data, self.on_fetched = stash.view, stash.on_filled
            if self.assembly is not None:
                self.assembly.move_to(stash.view)
            return

        # A device is writing to the user's buffer and cannot be redirected, so the stash gets its copy at the end.
        def copy_late(error: UcpError | None) -> None:
            stash.view[:] = buffer[: self.length]
            stash.on_filled(error)

        self.on_fetched = copy_late

    def end(self, error: UcpError | None) -> None:
        """Complete the user's receive, and then finish this request, which deregisters the buffer."""
        if not self.done:
            if error is not None and self.irrevocable:
                keep_while_writable(self.data, self.link, error)
            self.on_fetched(error)
            super().end(error)


RtsHandler = Callable[[int, Rts, memoryview, Origin], object]
"""A family's handler. It takes the RTS's first field, the `Rts`, the bytes after the header, and the frame's origin."""


class RtsReceiver:
    """A worker's handlers for RTS, DATA and ATP, the frames that the receiver of a rendezvous gets."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._families: dict[int, RtsHandler] = {}
        engine.handle(RTS, self._on_rts)
        engine.handle(ATP, self._on_atp)
        handle_data_frames(engine, DATA, RndvRecv)

    def route(self, opcode: Opcode, handler: RtsHandler) -> None:
        """Hand each RTS with this opcode to `handler`."""
        self._families[opcode] = handler

    def _on_rts(self, frame: memoryview, origin: Origin) -> None:
        """Pass an RTS to its family. Nothing is sent until that family fetches the data or declines it."""
        word, link_id, send_id, address, size, opcode = RTS.parse(frame)
        if opcode not in self._families:
            raise ProtocolError(f"an RTS has opcode {opcode}, which this worker does not serve")
        link, rest = self._engine.links.find(link_id), frame[RTS.size :]
        self._families[opcode](word, Rts(link, send_id, size, address, parse_rkey(address, rest)), rest, origin)

    def _on_atp(self, frame: memoryview, origin: Origin) -> None:
        """Count the bytes that the sender has put, and complete the receive once all of them are there."""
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
