"""The protocols that send a tagged message. Eager ones send the data at once, wanted or not.

short, single     EAGER_ONLY(tag, payload) -->      between pyucp workers, in a long frame if need be
multi             EAGER_FIRST(tag, total length, id, payload) -->   EAGER_MIDDLE(id, offset, payload) --> ...
sync              SYNC_FIRST(..., send id) -->  EAGER_MIDDLE --> ...      <-- SYNC_ACK, once a receive has it
rendezvous        RTS(tag, size) -->  and on as in `rndv/rts.py`
"""

from collections.abc import Iterator

import attrs

from pyucp.base.errors import ProtocolError, error_for
from pyucp.base.linear import Linear
from pyucp.dt.iterator import DataIterator
from pyucp.proto.cost import data_cost
from pyucp.proto.engine import Engine
from pyucp.proto.lane import PeerKind
from pyucp.proto.link import Link
from pyucp.proto.protocol import Candidate, Operation, Query
from pyucp.proto.senders import Copying, MultiFragment, SingleFragment
from pyucp.proto.transfer import Transfer
from pyucp.rndv.rts import SendRts
from pyucp.rndv.wire import Opcode
from pyucp.tag.wire import EAGER_FIRST, EAGER_MIDDLE, EAGER_ONLY, SYNC_ACK, SYNC_FIRST
from pyucp.transports.base import Origin


class TagSend(Transfer):
    __slots__ = ("message_id",)

    message_id: int  # set with the first fragment

    def __init__(self, link: Link, operation: Operation, data: DataIterator, tag: int) -> None:
        Transfer.__init__(self, link, operation, data, tag)
        self.needs_credit = True


class _EagerSingle(SingleFragment):
    operations = (Operation.TAG_SEND,)
    am_id = EAGER_ONLY.am_id
    header_size = EAGER_ONLY.size
    may_inline = True

    def header(self, send: TagSend) -> bytes:
        return EAGER_ONLY.pack(send.tag)

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        """The kind that sends the lane's largest frames makes a second offer, where there may be long ones."""
        (offer,), lane = super().probe(query), query.lanes.am
        yield offer
        if cls.copying is (Copying.ZCOPY if lane.max_zcopy else Copying.BCOPY) and (longest := _longest_message(query)):
            protocol = cls(cls.header_size + longest)
            protocol.description = "eager long frame"
            send = Linear(lane.device.zcopy_overhead) if protocol.zcopy else query.copy
            receive = query.copy * query.profile.long_frames
            cost = data_cost(lane.device, fragment=longest, multi=False, overhead=0.0, send=send, receive=receive)
            yield attrs.evolve(offer, protocol=protocol, cost=cost.within(offer.cost.segments[-1].last + 1))


class EagerShort(_EagerSingle):
    name = "egr/short"
    description = "eager short"
    copying = Copying.SHORT


class EagerSingleBcopy(_EagerSingle):
    name = "egr/single/bcopy"
    description = "eager copy-in copy-out"
    copying = Copying.BCOPY


class EagerSingleZcopy(_EagerSingle):
    name = "egr/single/zcopy"
    description = "eager zero-copy copy-out"
    copying = Copying.ZCOPY


def _longest_message(query: Query) -> int:
    """The longest message that a frame beyond the lane's segment size may carry; 0 if none may."""
    lane = query.lanes.am
    if query.lanes.peer is not PeerKind.PYUCP or not query.contiguous:
        return 0
    return lane.device.max_long - EAGER_ONLY.size if lane.device.max_long > max(lane.max_bcopy, lane.max_zcopy) else 0


class _EagerMulti(MultiFragment):
    operations = (Operation.TAG_SEND,)
    header_size = EAGER_FIRST.size

    def header(self, send: TagSend) -> tuple[int, bytes]:
        if send.offset:
            return EAGER_MIDDLE.am_id, EAGER_MIDDLE.pack(send.message_id, send.offset)
        send.message_id = send.link.engine.new_message_id()
        return self.first_header(send)

    def first_header(self, send: TagSend) -> tuple[int, bytes]:
        return EAGER_FIRST.am_id, EAGER_FIRST.pack(send.tag, send.length, send.message_id)


class EagerMultiBcopy(_EagerMulti):
    name = "egr/multi/bcopy"
    description = "multi-frag eager copy-in copy-out"
    copying = Copying.BCOPY


class EagerMultiZcopy(_EagerMulti):
    name = "egr/multi/zcopy"
    description = "multi-frag eager zero-copy copy-out"
    copying = Copying.ZCOPY


class EagerSync(_EagerMulti):
    name = "egrsnc/multi/bcopy"
    description = "multi-frag eager copy-in copy-out"
    operations = (Operation.TAG_SEND_SYNC,)
    copying = Copying.BCOPY
    header_size = SYNC_FIRST.size
    needs_remote_id = True

    def first_header(self, send: TagSend) -> tuple[int, bytes]:
        if not send.id:
            send.holds += 1  # for the ack
        header = SYNC_FIRST.pack(send.tag, send.length, send.message_id, send.link.remote_id, send.expose())
        return SYNC_FIRST.am_id, header

    def stage(self, transfer: Transfer) -> str:
        return "a sync send, waiting for the peer to post a matching receive"


class TagRendezvous(SendRts):
    """Serves sync sends too: its data moves only after a match, so it needs no ack."""

    name = "tag/rndv"
    operations = (Operation.TAG_SEND, Operation.TAG_SEND_SYNC)
    opcode = Opcode.TAG

    @classmethod
    def ceiling(cls, query: Query) -> int | None:
        """It leaves room for a long frame, beside which the handshake would add half again."""
        ceiling = super().ceiling(query)
        if ceiling is None or query.operation is Operation.TAG_SEND_SYNC:
            return ceiling
        return max(ceiling, _longest_message(query) + 1)


def handle_sync_acks(engine: Engine) -> None:
    def on_sync_ack(frame: memoryview, origin: Origin) -> None:
        send_id, status = SYNC_ACK.parse(frame)
        if (send := engine.transfers.find(send_id)) is None:
            return
        if not isinstance(send.protocol, EagerSync):
            raise ProtocolError("an EAGER_SYNC_ACK names a request that is not a sync send")
        engine.transfers.remove(send_id)  # so that a second ack cannot release a fragment's hold
        if status:
            send.abort(error_for(status, f"{send.link.peer} refused the message"))
        else:
            send.release()

    engine.handle(SYNC_ACK, on_sync_ack)
