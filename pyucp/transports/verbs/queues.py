"""Holds one worker's verbs objects: a completion queue, a shared receive queue, and each channel's queue pair.

Every work request is made once and used again. Every send is signalled and takes one slot until it completes, and so
the completion queue cannot overflow.
"""

import math
import mmap
import os
import sys
from typing import Any, Final

import attrs

from pyucp.base.errors import NoMemory, Unsupported
from pyucp.config.settings import Settings
from pyucp.transports.verbs import library, wire, work_requests
from pyucp.transports.verbs.domain import Domain, Pin
from pyucp.transports.verbs.ports import Gid

RECEIVES: Final = 256  # The shared receive queue has this many slots.
SEND_DEPTH: Final = 128  # One queue pair may have this many work requests in flight.
SENT: Final = RECEIVES  # This is the id of every work request but the receives, which are numbered from 0.

_MOST_SEND_SLOTS: Final = 4096 - RECEIVES - 64
_SLOTS_AT_A_TIME: Final = 64
_GRH_REQUIRED: Final = 1  # This is IBV_QPF_GRH_REQUIRED.
_HOP_LIMIT: Final = 255
_FIRST_UDP_PORT: Final = 0xC000  # RoCE v2 sends from this port or above. Some drivers take the port from the LID.
_READS_IN_FLIGHT: Final = 4  # libucp 1.13 lets a peer have no more.
_RNR_TIMER_1MS: Final = 13
_RNR_FOR_EVER: Final = 7  # "Receiver not ready" is retried without limit, since a peer that is busy is not dead.
_TIMEOUT_UNIT: Final = 4.096e-6


@attrs.frozen(eq=False)
class Slot:
    """A piece of registered memory that holds one message. `key` is its local key."""

    view: memoryview
    address: int
    key: int


class Queues:
    """Makes, uses and destroys one worker's pyverbs objects, so that channels need not know pyverbs' calls."""

    def __init__(self, domain: Domain, settings: Settings) -> None:
        self.verbs = library.load()
        self.free_slots: list[Slot] = []
        self._domain = domain
        self._settings = settings
        self._send_slots = 0
        # These objects are closed in the reverse of the order in which they were made.
        self._owned: dict[Any, None] = {}
        self._borrowed: list[tuple[Any, Any]] = []
        domain.join(self)
        try:
            with library.attempt(f"open {domain.port.name}"):
                self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        """Make the queues, post every receive, and make the first slots for sending."""
        verbs, context, port = self.verbs, self._domain.context, self._domain.port
        state = context.query_port(port.number)
        if state.max_msg_sz < wire.MAX_ACCESS:
            raise Unsupported(f"{port.name} moves {state.max_msg_sz} bytes at a time; {wire.MAX_ACCESS} are needed")
        self.attachment = port.attach(self._settings, state.active_mtu, bool(state.flags & _GRH_REQUIRED), self._works)
        self._limits = context.query_device()
        self._events, self.descriptor = library.open_completion_channel(context)
        self._own(self._events)
        if sys.platform != "win32":
            os.set_blocking(self.descriptor, False)  # pyverbs would otherwise block with the GIL held.
        self._completions = self._own(verbs.CQ(context, RECEIVES + _MOST_SEND_SLOTS, None, self._events))
        self.poll = self._completions.poll
        self.arm = self._completions.req_notify

        self.receive_slots = self._new_slots(RECEIVES)
        wanted = verbs.SrqInitAttr(verbs.SrqAttr(max_wr=RECEIVES, max_sge=1))
        self._shared = self._own(verbs.SRQ(self._domain.protection, wanted))
        pieces = (verbs.SGE(slot.address, wire.SEGMENT_SIZE, slot.key) for slot in self.receive_slots)
        self._receives = [verbs.RecvWR(wr_id=number, num_sge=1, sg=[piece]) for number, piece in enumerate(pieces)]
        for number in range(RECEIVES):
            self.post_receive(number)

        # Sends are solicited, since libucp has a mode in which nothing else wakes it.
        flags = verbs.IBV_SEND_SIGNALED | verbs.IBV_SEND_SOLICITED
        self._send, self._send_piece = self._send_request(flags)
        self._access, self._access_piece = self._send_request(verbs.IBV_SEND_SIGNALED)
        self._add_send_slots()

    def close(self) -> None:
        """Destroy the verbs objects, newest first, since each may depend on earlier ones."""
        while self._owned:
            self._owned.popitem()[0].close()
        while self._borrowed:
            work_requests.give_back(self._borrowed.pop())
        self._domain.leave(self)

    def _works(self, gid: Gid) -> bool:
        """Say whether the device can send from a RoCE address. In a container the table lists others' too."""
        verbs = self.verbs
        route = verbs.GlobalRoute(dgid=verbs.GID(gid.raw.hex(":", 2)), sgid_index=gid.index, hop_limit=_HOP_LIMIT)
        to_itself = verbs.AHAttr(dlid=_FIRST_UDP_PORT, is_global=1, port_num=self._domain.port.number, gr=route)
        try:
            verbs.AH(self._domain.protection, attr=to_itself).close()
        except verbs.PyverbsError:
            return False
        return True

    # These methods deal with slots and work requests.

    def has_slot(self) -> bool:
        """Say whether a send slot is free. More are made on demand, so that slow peers leave some for the others."""
        if not self.free_slots and self._send_slots < _MOST_SEND_SLOTS:
            try:
                self._add_send_slots()
            except NoMemory as error:
                self._domain.warn_of_limit(error)
                self._send_slots = _MOST_SEND_SLOTS
        return bool(self.free_slots)

    def post_receive(self, number: int) -> None:
        self._shared.post_recv(self._receives[number])

    def post_send(self, pair: Any, slot: Slot, length: int) -> None:
        """Post the first `length` bytes of a slot as a SEND. The device copies the request, so one serves for all."""
        piece = self._send_piece
        piece.addr, piece.length, piece.lkey = slot.address, length, slot.key
        pair.post_send(self._send)

    def post_access(self, pair: Any, local: tuple[int, int, int], address: int, key: int, *, reads: bool) -> None:
        """Post an RDMA READ or WRITE. `local` is an address, a length and a key. An empty write needs no keys."""
        request, piece = self._access, self._access_piece
        piece.addr, piece.length, piece.lkey = local
        request.num_sge = 1 if local[1] else 0  # To some devices a length of 0 means 2 GiB.
        request.opcode = self.verbs.IBV_WR_RDMA_READ if reads else self.verbs.IBV_WR_RDMA_WRITE
        request.set_wr_rdma(key, address)
        pair.post_send(request)

    def take_event(self) -> None:
        """Empty the descriptor. The completion queue must then be armed again."""
        try:
            self._events.get_cq_event(self._completions)
        except self.verbs.PyverbsError:
            return  # There was no event.
        self._completions.ack_events(1)

    def _send_request(self, flags: int) -> tuple[Any, Any]:
        self._borrowed.append(work_requests.borrow(SENT, flags))
        return self._borrowed[-1]

    def _add_send_slots(self) -> None:
        self.free_slots += self._new_slots(_SLOTS_AT_A_TIME)
        self._send_slots += _SLOTS_AT_A_TIME

    def _new_slots(self, count: int) -> list[Slot]:
        """Register one block of memory, and cut it into `count` slots."""
        size = wire.SEGMENT_SIZE
        slab = memoryview(mmap.mmap(-1, count * size))
        pin = self._own(Pin(self._domain, slab, self.verbs.IBV_ACCESS_LOCAL_WRITE))
        return [Slot(slab[at : at + size], pin.address + at, pin.local_key) for at in range(0, len(slab), size)]

    def _own(self, thing: Any) -> Any:
        self._owned[thing] = None
        return thing

    # These methods deal with queue pairs.

    def create_pair(self) -> Any:
        """Create an RC queue pair that receives into the shared queue and reports to the one completion queue."""
        verbs, queue = self.verbs, self._completions
        room = verbs.QPCap(max_send_wr=SEND_DEPTH, max_recv_wr=0, max_send_sge=1, max_recv_sge=0)
        wanted = verbs.QPInitAttr(qp_type=verbs.IBV_QPT_RC, scq=queue, rcq=queue, srq=self._shared, cap=room)
        with library.attempt(f"create a queue pair on {self._domain.port.name}"):
            return self._own(verbs.QP(self._domain.protection, wanted))

    def connect_pair(self, pair: Any, peer: wire.DeviceAddress, number: int) -> None:
        """Connect a queue pair to the peer's queue pair `number`, and bring it to the ready-to-send state."""
        verbs, settings, here = self.verbs, self._settings, self.attachment
        wanted = verbs.QPAttr(port_num=self._domain.port.number)
        wanted.pkey_index, wanted.ah_attr = here.partition_index, self._route_to(peer)
        wanted.dest_qp_num, wanted.path_mtu = number, min(here.address.mtu, peer.mtu)
        wanted.qp_access_flags = verbs.IBV_ACCESS_REMOTE_READ | verbs.IBV_ACCESS_REMOTE_WRITE
        wanted.rq_psn = wanted.sq_psn = 0
        wanted.max_rd_atomic = min(_READS_IN_FLIGHT, self._limits.max_qp_init_rd_atom)
        wanted.max_dest_rd_atomic = self._limits.max_qp_rd_atom
        wanted.min_rnr_timer, wanted.rnr_retry = _RNR_TIMER_1MS, _RNR_FOR_EVER
        wanted.timeout, wanted.retry_cnt = _timeout_code(settings.rc_timeout), min(settings.rc_retry_count, 7)
        with library.attempt(f"connect {self._domain.port.name} to {peer}"):
            pair.to_rts(wanted)

    def halt_pair(self, pair: Any) -> None:
        """Move a queue pair to the error state. It sends and takes nothing more, and its posted work fails."""
        try:
            pair.modify(self.verbs.QPAttr(qp_state=self.verbs.IBV_QPS_ERR), self.verbs.IBV_QP_STATE)
        except self.verbs.PyverbsError:
            pass  # The queue pair was never connected, or the device has gone.

    def destroy_pair(self, pair: Any) -> None:
        del self._owned[pair]
        pair.close()

    def _route_to(self, peer: wire.DeviceAddress) -> Any:
        """Make the address handle's attributes, which say how packets reach the peer's port."""
        verbs, settings = self.verbs, self._settings
        route = verbs.GlobalRoute(
            dgid=verbs.GID(peer.gid.hex(":", 2)),
            sgid_index=self.attachment.gid_index,
            hop_limit=_HOP_LIMIT,
            traffic_class=self.attachment.traffic_class,
        )
        port = self._domain.port.number
        return verbs.AHAttr(dlid=peer.lid, sl=settings.ib_sl or 0, is_global=peer.is_global, port_num=port, gr=route)


def _timeout_code(seconds: float) -> int:
    """Encode an acknowledgement timeout as a device takes it: as a power of two, or 0 for no limit."""
    if not 0 < seconds < math.inf:
        return 0
    return min(max(round(math.log2(seconds / _TIMEOUT_UNIT)), 1), 31)
