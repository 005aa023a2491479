"""The target's side of emulated one-sided operations, which checks every range and permission before an access.

No frame can report a refusal. Silence would hang the initiator, and a CMPL would claim success, so the target fails the
link.
"""

import logging

from pyucp.base.errors import ProtocolError
from pyucp.base.status import Status
from pyucp.memory.regions import AccessRefused, RegionTable
from pyucp.memory.rkey import SERIAL_SHIFT, SERIAL_SIZE
from pyucp.proto.engine import Engine
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation
from pyucp.proto.senders import Copying, MultiFragment
from pyucp.proto.transfer import NO_DATA, Transfer
from pyucp.rma import wire
from pyucp.rma.wire import AtomicOp
from pyucp.tracing.trace import MemoryAccessed
from pyucp.transports.base import Origin

logger = logging.getLogger("pyucp")

_NAMES = {opcode: name for name, opcode in wire.OPCODES.items()}


class GetReply(Transfer):
    """The internal request that sends the data of a get, straight from the mapped memory, in GET_REP frames."""

    __slots__ = ("address", "regions", "request_id", "serial")

    _internal = True

    def __init__(
        self, link: Link, regions: RegionTable, address: int, length: int, request_id: int, serial: int
    ) -> None:
        data = regions.resolve(address, length, "r", serial) if length else NO_DATA
        super().__init__(link, Operation.GET_REPLY, data)
        self.regions = regions
        self.address = address
        self.request_id = request_id
        self.serial = serial

    def advance(self) -> bool:
        """Check the range again at each turn, since the user may have unmapped the memory while the reply waited."""
        if self.length and not self.done:
            try:
                self.regions.resolve(self.address, self.length, "r", self.serial)
            except AccessRefused as refusal:
                _refuse(self.link, f"get of {self.length} bytes at {self.address:#x}", refusal)
        return super().advance()


class _ReplyToGet(MultiFragment[GetReply]):
    """The base of the protocols that cut a `GetReply` into frames."""

    operations = (Operation.GET_REPLY,)
    header_size = wire.GET_REPLY.size
    expected = True

    def header(self, reply: GetReply) -> tuple[int, bytes]:
        return wire.GET_REPLY.am_id, wire.GET_REPLY.pack(reply.request_id, reply.offset)


class ReplyToGetBcopy(_ReplyToGet):
    """Sends GET_REP frames that the transport copies into its own buffers."""

    name = "get/am/reply/bcopy"
    description = "software emulation, copy-in"
    copying = Copying.BCOPY


class ReplyToGetZcopy(_ReplyToGet):
    """Sends GET_REP frames whose payload the transport borrows from the mapped memory."""

    name = "get/am/reply/zcopy"
    description = "software emulation, zero-copy"
    copying = Copying.ZCOPY


class Target:
    """A worker's handlers for PUT, GET_REQ and ATOMIC_REQ."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._regions = engine.regions
        engine.handle(wire.PUT, self._on_put)
        engine.handle(wire.GET_REQUEST, self._on_get)
        engine.handle(wire.ATOMIC_REQUEST, self._on_atomic)

    def _on_put(self, frame: memoryview, origin: Origin) -> None:
        """Write the frame's data, and send a CMPL. For an empty frame, check that one byte could be written."""
        address, link_id, memory = wire.PUT.parse(frame)
        data = frame[wire.PUT.size :]
        if (link := self._link(link_id, "put", address, len(data))) is None:
            return
        try:
            destination = self._regions.resolve(address, len(data) or 1, "w", memory >> SERIAL_SHIFT)
            destination[: len(data)] = data
            if not isinstance(destination, memoryview) and (failure := destination.finish(None)) is not None:
                raise AccessRefused(f"did not reach the device's memory: {failure}")
        except AccessRefused as refusal:
            what = f"put of {len(data)} bytes" if data else "put's last byte"
            _refuse(link, f"{what} at {address:#x}", refusal)
        else:
            link.send_control(wire.COMPLETION.am_id, wire.COMPLETION.pack(link.remote_id))

    def _on_get(self, frame: memoryview, origin: Origin) -> None:
        """Start a `GetReply`, which reads the memory only as it sends each frame."""
        address, length, link_id, request_id, memory = wire.GET_REQUEST.parse(frame)
        if (link := self._link(link_id, "get", address, length)) is None:
            return
        try:
            reply = GetReply(link, self._regions, address, length, request_id, memory >> SERIAL_SHIFT)
        except AccessRefused as refusal:
            _refuse(link, f"get of {length} bytes at {address:#x}", refusal)
        else:
            reply.answer()

    def _on_atomic(self, frame: memoryview, origin: Origin) -> None:
        """Apply an atomic, and answer with the old value if the initiator names a request, or else with a CMPL."""
        address, link_id, request_id, size, opcode = wire.ATOMIC_REQUEST.parse(frame)
        packed = frame[wire.ATOMIC_REQUEST.size :]
        count = 2 if opcode == AtomicOp.CSWAP else 1
        serial = 0
        if len(packed) == count * size + SERIAL_SIZE:
            packed, serial = packed[:-SERIAL_SIZE], int.from_bytes(packed[-SERIAL_SIZE:], "little")
        if opcode not in _NAMES or size not in wire.ATOMIC_SIZES or len(packed) != count * size:
            raise ProtocolError(f"an ATOMIC_REQ has opcode {opcode}, size {size} and {len(packed)} bytes of operands")
        if (link := self._link(link_id, "atomic", address, size)) is None:
            return
        compare, value = int.from_bytes(packed[:-size], "little"), int.from_bytes(packed[-size:], "little")
        try:
            if address % size:
                raise AccessRefused("is not aligned")
            access = "rw" if request_id else "w"
            old = self._regions.update(address, size, access, _NAMES[opcode], value, compare, serial)
        except AccessRefused as refusal:
            _refuse(link, f"atomic of {size} bytes at {address:#x}", refusal)
            return
        if request_id:
            link.send_control(
                wire.ATOMIC_REPLY.am_id, wire.ATOMIC_REPLY.pack(request_id) + old.to_bytes(size, "little")
            )
        else:
            link.send_control(wire.COMPLETION.am_id, wire.COMPLETION.pack(link.remote_id))

    def _link(self, link_id: int, operation: str, address: int, length: int) -> Link | None:
        """Give the link to answer on, and trace the access. The result is None if the link has gone."""
        link = self._engine.links.find(link_id)
        if link is not None and self._engine.trace is not None:
            self._engine.trace.emit(MemoryAccessed, link_id, operation, address, length)
        return link


def _refuse(link: Link, access: str, refusal: AccessRefused) -> None:
    """Log an access that is not allowed, and fail its link."""
    text = f"{link.engine.name} dropped its endpoint to {link.peer}, whose {access} {refusal}"
    logger.warning("%s", text)
    link.fail(ProtocolError(text, Status.OUT_OF_RANGE))
