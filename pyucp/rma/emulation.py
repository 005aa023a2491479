"""The initiator's side of one-sided operations that travel as frames, and that the target's progress carries out.

    put      PUT(address, data) --> ...         <-- CMPL, one for each frame
    get      GET_REQ(address, length) -->       <-- GET_REP(offset, data) ...
    atomic   ATOMIC_REQ(address, operand) -->   <-- ATOMIC_REP(old value), or CMPL

The target applies them in the order sent. But it reads for a get only as it sends the replies, so a later put
can overtake a get, and a fence must wait for it.
"""

from collections.abc import Iterator
from typing import TypeVar

import attrs

from pyucp.base.errors import ProtocolError
from pyucp.base.status import NO_RESOURCE, Status
from pyucp.config.syntax import INF
from pyucp.memory.rkey import SERIAL_SHIFT, SERIAL_SIZE, PackedKey
from pyucp.proto.engine import Engine
from pyucp.proto.inbound import handle_data_frames
from pyucp.proto.link import Link
from pyucp.proto.protocol import Candidate, Operation, Query
from pyucp.proto.senders import Copying, MultiFragment, Sender, SingleFragment
from pyucp.proto.transfer import Transfer
from pyucp.rma import wire
from pyucp.rma.fence import Ordering
from pyucp.rma.operations import Atomic, Get, Put
from pyucp.rma.target import Target
from pyucp.transports.base import Completion, Origin, Payload

Served = TypeVar("Served", bound=Transfer)


class _Emulated(Sender[Served]):
    """The base of the protocols that send a one-sided operation as frames."""

    description = "software emulation"
    copying = Copying.BCOPY
    needs_remote_id = True
    expected = True

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        """Offer the protocol as a last resort, since it works only while the target makes progress."""
        return (attrs.evolve(candidate, threshold=INF) for candidate in super().probe(query))

    @classmethod
    def install(cls, engine: Engine) -> None:
        engine.part(Target)
        engine.part(_handle_answers)

    def stage(self, transfer: Served) -> str:
        return "waiting for the peer to carry it out, which it does only while its worker makes progress"


class PutByFrames(_Emulated[Put], MultiFragment[Put]):
    """Sends a put as PUT frames. The request completes when they have gone, and a flush waits for their CMPLs."""

    name = "put/am/bcopy"
    operations = (Operation.PUT,)
    header_size = wire.PUT.size

    def header(self, put: Put) -> tuple[int, bytes]:
        return wire.PUT.am_id, wire.PUT.pack(put.address + put.offset, put.link.remote_id, _memory_field(put.key))

    def progress(self, put: Put) -> bool:
        before, fragment = put.offset, self.frame_size - self.header_size
        if put.length > fragment and not put.last_byte_check_sent and not _send_last_byte_check(put):
            return False
        finished = super().progress(put)
        for _ in range(before, put.offset, fragment):
            _expect_completion(put.link)
        return finished


def _send_last_byte_check(put: Put) -> bool:
    """Send an empty PUT to the last byte of a put that needs several frames. Answer False if that has to wait.

    The target checks each frame alone, so a put that overran its region would otherwise be refused only when it was
    half done. A pyucp target checks the empty frame's address. To libucp that frame is a put of nothing.
    """
    link = put.link
    if link.has_remote_id():
        frame = wire.PUT.pack(put.address + put.length - 1, link.remote_id, _memory_field(put.key))
        if link.am.am_send(wire.PUT.am_id, frame, b"", None) is not NO_RESOURCE:
            put.last_byte_check_sent = True
            _expect_completion(link)
    return put.last_byte_check_sent


def _memory_field(key: PackedKey) -> int:
    """Return the `memory_type` field of a put or get, which also carries the key's serial."""
    return key.memory_type | key.serial << SERIAL_SHIFT


def _expect_completion(link: Link) -> None:
    """Note that one more CMPL is due, so that a flush or a fence can wait for it."""
    ordering = link.part(Ordering)
    ordering.completions_due.append(ordering.in_order.add())


class GetByFrames(_Emulated[Get]):
    """Sends a GET_REQ. The request completes when GET_REP frames have brought every byte."""

    name = "get/am/bcopy"
    operations = (Operation.GET,)
    header_size = wire.GET_REQUEST.size
    multi = True

    def progress(self, get: Get) -> bool:
        link = get.link
        if not link.has_remote_id():
            return False
        frame = wire.GET_REQUEST.pack(
            get.address, get.length, link.remote_id, get.expect_frames(), _memory_field(get.key)
        )
        if link.am.am_send(wire.GET_REQUEST.am_id, frame, b"", None) is NO_RESOURCE:
            return False
        get.ticket = link.part(Ordering).out_of_order.add()
        return True


class _AtomicByFrame(_Emulated[Atomic], SingleFragment[Atomic, Atomic]):
    """The base of the protocols that send an atomic as one ATOMIC_REQ frame."""

    header_size = wire.ATOMIC_REQUEST.size

    def envelope(self, atomic: Atomic) -> Atomic:
        return atomic

    def send_frame(self, link: Link, atomic: Atomic, payload: Payload, completion: Completion) -> Status:
        header = wire.ATOMIC_REQUEST.pack(
            atomic.address, link.remote_id, atomic.id, atomic.size, wire.OPCODES[atomic.op]
        )
        return link.am.am_send(wire.ATOMIC_REQUEST.am_id, header, payload, completion)

    def payload(self, atomic: Atomic) -> bytes:
        value = atomic.value.to_bytes(atomic.size, "little")
        if atomic.key.serial:
            value += atomic.key.serial.to_bytes(SERIAL_SIZE, "little")
        return atomic.compare.to_bytes(atomic.size, "little") + value if atomic.op == "cswap" else value


class PostAtomicByFrame(_AtomicByFrame):
    """Sends an atomic that fetches nothing. The request completes when sent, and a flush waits for the CMPL."""

    name = "amo/post/sw"
    operations = (Operation.AMO_POST,)

    def progress(self, atomic: Atomic) -> bool:
        if sent := super().progress(atomic):
            _expect_completion(atomic.link)
        return sent


class FetchAtomicByFrame(_AtomicByFrame):
    """Sends an atomic that fetches. The request completes when the ATOMIC_REP brings the old value."""

    name = "amo/fetch/sw"
    operations = (Operation.AMO_FETCH,)

    def progress(self, atomic: Atomic) -> bool:
        if not atomic.id:
            atomic.expose()
            atomic.holds += 1  # The ATOMIC_REP releases this hold.
        if sent := super().progress(atomic):
            atomic.ticket = atomic.link.part(Ordering).in_order.add()
        return sent


def _handle_answers(engine: Engine) -> None:
    """Install the initiator's handlers for CMPL, ATOMIC_REP and GET_REP."""

    def on_completion(frame: memoryview, origin: Origin) -> None:
        """Close the ticket of the oldest put frame or atomic that is waiting for a CMPL."""
        (link_id,) = wire.COMPLETION.parse(frame)
        if (link := engine.links.find(link_id)) is not None:
            ordering = link.part(Ordering)
            if not ordering.completions_due:
                raise ProtocolError("a CMPL came, but no put or atomic is waiting for one")
            ordering.in_order.retire(ordering.completions_due.popleft())

    def on_atomic_reply(frame: memoryview, origin: Origin) -> None:
        """Complete a fetching atomic with its old value, and close its ticket."""
        (request_id,) = wire.ATOMIC_REPLY.parse(frame)
        if (atomic := engine.transfers.find(request_id)) is None:
            return
        old = frame[wire.ATOMIC_REPLY.size :]
        if not isinstance(atomic, Atomic) or not atomic.ticket or len(old) != atomic.size:
            raise ProtocolError(f"an ATOMIC_REP of {len(old)} bytes names a request that is not waiting for one")
        engine.transfers.remove(request_id)
        atomic.on_old_value(int.from_bytes(old, "little"))
        atomic.link.part(Ordering).in_order.retire(atomic.ticket)

    engine.handle(wire.COMPLETION, on_completion)
    engine.handle(wire.ATOMIC_REPLY, on_atomic_reply)
    handle_data_frames(engine, wire.GET_REPLY, Get)
