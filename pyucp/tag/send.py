"""The protocols that send a tagged message. The eager ones send the data at once, whether or not it is wanted yet.

    short, single   EAGER_ONLY(tag, payload) -->
    multi           EAGER_FIRST(tag, total length, id, payload) -->   EAGER_MIDDLE(id, offset, payload) --> ...
    sync            SYNC_FIRST(..., send id) -->   EAGER_MIDDLE --> ...      <-- SYNC_ACK, once a receive has matched
    rendezvous      RTS(tag, size) -->   and on as `rndv` explains

Between pyucp workers, some transports can carry a *long frame*, which is far larger than the lane's segment size. One
EAGER_ONLY then does the work of many fragments, each of which would cost the interpreter a round of its own.
"""

import functools
from collections.abc import Iterator
from typing import ClassVar, Final

import attrs

from pyucp.base.errors import ProtocolError, error_for
from pyucp.base.header import Header
from pyucp.base.linear import Linear
from pyucp.base.status import Status
from pyucp.proto.cost import data_cost
from pyucp.proto.engine import Engine
from pyucp.proto.flow.window import MessageSend
from pyucp.proto.lane import PeerKind
from pyucp.proto.link import Link
from pyucp.proto.protocol import Candidate, Operation, Query
from pyucp.proto.senders import Copying, MultiFragment, SingleFragment
from pyucp.rndv.receiver import RtsReceiver
from pyucp.rndv.sender import SendRts
from pyucp.rndv.wire import Opcode
from pyucp.tag.receiver import TagReceiver
from pyucp.tag.wire import EAGER_FIRST, EAGER_MIDDLE, EAGER_ONLY, SYNC_ACK, SYNC_FIRST, SYNC_ONLY
from pyucp.transports.base import Completion, Origin, Payload

_ONLY_ID: Final = EAGER_ONLY.am_id
_pack_only: Final = EAGER_ONLY.pack


class EagerSingle(SingleFragment[MessageSend, int]):
    """Sends a tagged message as one EAGER_ONLY frame. Its subclasses differ in how the payload reaches the lane."""

    operations = (Operation.TAG_SEND,)
    headers: ClassVar[tuple[Header, ...]] = (EAGER_ONLY,)
    header_size = EAGER_ONLY.size
    may_inline = True

    def envelope(self, send: MessageSend) -> int:
        assert send.tag is not None
        return send.tag

    def send_frame(self, link: Link, tag: int, payload: Payload, completion: Completion) -> Status:
        if self.zcopy:
            return link.am.am_zcopy(_ONLY_ID, _pack_only(tag), payload, completion)
        return link.am.am_send(_ONLY_ID, _pack_only(tag), payload, completion)

    @classmethod
    def install(cls, engine: Engine) -> None:
        tags = engine.part(TagReceiver)
        engine.handle(EAGER_ONLY, tags.on_only, tags.place_only)

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        """Offer the usual frame, and also a long frame for the larger sizes, if the lane and the peer allow those.

        Only one of the three subclasses offers the long frame: zcopy if the lane has that, and otherwise bcopy.
        """
        (offer,), lane = super().probe(query), query.lanes.am
        yield offer
        if cls.copying is (Copying.ZCOPY if lane.max_zcopy else Copying.BCOPY) and (longest := _longest_message(query)):
            protocol = cls(cls.header_size + longest)
            protocol.description = "eager long frame"
            send = Linear(lane.device.zcopy_overhead) if protocol.zcopy else query.copy
            receive = query.copy * query.profile.long_frames
            cost = data_cost(lane.device, fragment=longest, multi=False, overhead=0.0, send=send, receive=receive)
            yield attrs.evolve(offer, protocol=protocol, cost=cost.within(offer.cost.segments[-1].last + 1))


class EagerShort(EagerSingle):
    """Sends the smallest messages, from contiguous memory."""

    name = "egr/short"
    description = "eager short"
    copying = Copying.SHORT


class EagerSingleBcopy(EagerSingle):
    """Packs a buffer of any datatype into one frame."""

    name = "egr/single/bcopy"
    description = "eager copy-in copy-out"
    copying = Copying.BCOPY


class EagerSingleZcopy(EagerSingle):
    """Lends a contiguous buffer to the transport. The send ends when the transport gives it back."""

    name = "egr/single/zcopy"
    description = "eager zero-copy copy-out"
    copying = Copying.ZCOPY


def _longest_message(query: Query) -> int:
    """Give the length of the longest message that a long frame may carry, or 0 if there are no long frames."""
    lane = query.lanes.am
    if query.lanes.peer is not PeerKind.PYUCP or not query.contiguous:
        return 0
    return lane.device.max_long - EAGER_ONLY.size if lane.device.max_long > max(lane.max_bcopy, lane.max_zcopy) else 0


class _EagerMulti(MultiFragment[MessageSend]):
    """Sends a tagged message as EAGER_FIRST and then EAGER_MIDDLE frames. Only the first has the tag."""

    operations = (Operation.TAG_SEND,)
    headers: ClassVar[tuple[Header, ...]] = (EAGER_FIRST, EAGER_MIDDLE)
    header_size = EAGER_FIRST.size

    @classmethod
    def install(cls, engine: Engine) -> None:
        tags = engine.part(TagReceiver)
        engine.handle(EAGER_FIRST, tags.on_first)
        engine.handle(EAGER_MIDDLE, tags.on_middle, tags.place_middle)

    def header(self, send: MessageSend) -> tuple[int, bytes]:
        if send.offset:
            return EAGER_MIDDLE.am_id, EAGER_MIDDLE.pack(send.message_id, send.offset)
        send.message_id = send.link.engine.new_message_id()
        return self.first_header(send)

    def first_header(self, send: MessageSend) -> tuple[int, bytes]:
        """Give the id and header of the first fragment, which is all that a sync send does differently."""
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
    """Sends a message eagerly, and keeps the send pending until the receiver acknowledges the match.

    The receiver needs a link on which to send the ack. So this protocol waits until wireup has told it the peer's link
    id.
    """

    name = "egrsnc/multi/bcopy"
    description = "multi-frag eager copy-in copy-out"
    operations = (Operation.TAG_SEND_SYNC,)
    copying = Copying.BCOPY
    header_size = SYNC_FIRST.size
    needs_remote_id = True
    headers = (SYNC_FIRST, EAGER_MIDDLE)

    @classmethod
    def install(cls, engine: Engine) -> None:
        super().install(engine)
        tags = engine.part(TagReceiver)
        engine.handle(SYNC_ONLY, tags.on_sync_only)
        engine.handle(SYNC_FIRST, tags.on_sync_first)
        engine.handle(SYNC_ACK, functools.partial(_on_sync_ack, engine))

    def first_header(self, send: MessageSend) -> tuple[int, bytes]:
        if not send.id:
            send.holds += 1  # The ack releases this hold.
        header = SYNC_FIRST.pack(send.tag, send.length, send.message_id, send.link.remote_id, send.expose())
        return SYNC_FIRST.am_id, header

    def stage(self, transfer: MessageSend) -> str:
        return "a sync send, waiting for the peer to post a matching receive"


class TagRendezvous(SendRts[MessageSend]):
    """Sends a tagged message by rendezvous. A sync send needs no ack here, since data moves only after a match."""

    name = "tag/rndv"
    operations = (Operation.TAG_SEND, Operation.TAG_SEND_SYNC)
    opcode = Opcode.TAG

    @classmethod
    def install(cls, engine: Engine) -> None:
        super().install(engine)
        tags = engine.part(TagReceiver)
        engine.part(RtsReceiver).route(Opcode.TAG, tags.on_rts)
        engine.part(RtsReceiver).route(Opcode.TAG_HELD_BACK, tags.on_held_back)

    @classmethod
    def forced_size(cls, query: Query) -> int | None:
        """Give the size from which a rendezvous is forced, raised above the longest message of a long frame.

        Up to that size, the handshake would add about half to the time that the long frame takes.
        """
        forced_size = super().forced_size(query)
        if forced_size is None or query.operation is Operation.TAG_SEND_SYNC:
            return forced_size
        return max(forced_size, _longest_message(query) + 1)


def _on_sync_ack(engine: Engine, frame: memoryview, origin: Origin) -> None:
    """Handle SYNC_ACK, which says that a receive has matched one of our sync sends."""
    send_id, status = SYNC_ACK.parse(frame)
    if (send := engine.transfers.find(send_id)) is None:
        return
    if not isinstance(send, MessageSend) or not isinstance(send.protocol, EagerSync):
        raise ProtocolError("an EAGER_SYNC_ACK names a request that is not a sync send")
    engine.transfers.remove(send_id)  # A second ack must not release the hold of a fragment.
    if status:
        send.abort(error_for(status, f"{send.link.peer} refused the message"))
    else:
        send.release()
