"""The request that sends an active message, and its protocols.

The protocols have the same shapes as those of tagged messages: one frame, a run of fragments, or a rendezvous. The
eager ones come in variants for how the payload reaches the lane (short, bcopy or zcopy), and those of one frame also
for whether the sender asks for a reply. Their names are libucp's.
"""

from typing import ClassVar, Final

from pyucp.am import wire
from pyucp.am.receiver import AmReceiver
from pyucp.base.errors import InvalidParam
from pyucp.base.status import Status
from pyucp.dt.iterator import DataIterator
from pyucp.proto.engine import Engine
from pyucp.proto.flow.window import MessageSend
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation
from pyucp.proto.senders import Copying, MultiFragment, SingleFragment
from pyucp.rndv.receiver import RtsReceiver
from pyucp.rndv.sender import SendRts
from pyucp.rndv.wire import Opcode
from pyucp.transports.base import Completion, Payload

_pack_word: Final = wire.SINGLE.pack

_PLAIN: Final = Operation.AM_SEND, Operation.AM_SEND_EAGER
_WITH_REPLY: Final = Operation.AM_SEND_REPLY, Operation.AM_SEND_EAGER_REPLY
_BY_PROTOCOL: Final = {  # Each pair has the operation without a reply, and then the one with a reply.
    None: (Operation.AM_SEND, Operation.AM_SEND_REPLY),
    "eager": (Operation.AM_SEND_EAGER, Operation.AM_SEND_EAGER_REPLY),
    "rndv": (Operation.AM_SEND_RNDV, Operation.AM_SEND_RNDV),
}


def am_operation(protocol: str | None, reply: bool) -> Operation:
    """Give the operation whose table serves an `am_send` with these arguments, and so limits the protocols."""
    if protocol not in _BY_PROTOCOL:
        raise InvalidParam(f"protocol is 'eager', 'rndv' or None, not {protocol!r}")
    return _BY_PROTOCOL[protocol][bool(reply)]


AmEnvelope = tuple[int, int, bytes]
"""The envelope is all of a message but its data: the id of its handler, its flags, and the user's header."""


class AmSend(MessageSend):
    """The send of one active message. The user's header counts toward the size by which a protocol is selected."""

    __slots__ = ("envelope", "user_header", "word")

    def __init__(
        self, link: Link, am_id: int, header: bytes, data: DataIterator, reply: bool, operation: Operation
    ) -> None:
        MessageSend.__init__(self, link, operation, data)
        self.footprint += len(header)
        self.envelope: AmEnvelope = am_id, wire.REPLY_FLAG if reply else 0, header
        self.user_header = header
        self.word = _pack_word(am_id, self.envelope[1], len(header))  # Each kind of first frame starts with this.

    def header_fits(self) -> bool:
        """Say whether the user's header fits in a frame to this peer, and fail the send if it does not.

        `am_send` has checked the header against our own limit, but a peer may state a lower one.
        """
        assert self.link.config is not None
        limit = self.link.config.am.max_bcopy - wire.HEADER_MARGIN
        if len(self.user_header) > limit:
            self.abort(InvalidParam(f"the header has {len(self.user_header)} bytes; {self.link.peer} takes {limit}"))
        return not self.done

    def _describe(self) -> str:
        return f"{super()._describe()}, for handler {wire.SINGLE.parse(self.word)[0]}"


class _Single(SingleFragment[AmSend, AmEnvelope]):
    """The base of the protocols that send data and header in one AM_SINGLE frame."""

    operations: ClassVar[tuple[Operation, ...]] = _PLAIN
    headers = (wire.SINGLE,)
    am_id = wire.SINGLE.am_id
    header_size = wire.SINGLE.size
    may_inline = True

    def envelope(self, send: AmSend) -> AmEnvelope:
        return send.envelope

    def send_frame(self, link: Link, envelope: AmEnvelope, payload: Payload, completion: Completion) -> Status:
        """Send the frame. The user's header and the footer follow the data, so joining them on costs a copy."""
        am_id, flags, header = envelope
        if header:
            payload = b"".join((payload, header))
        if self.needs_remote_id:
            payload = b"".join((payload, wire.SINGLE_REPLY_FOOTER.pack(link.remote_id)))
        if self.zcopy:
            return link.am.am_zcopy(self.am_id, _pack_word(am_id, flags, len(header)), payload, completion)
        return link.am.am_send(self.am_id, _pack_word(am_id, flags, len(header)), payload, completion)

    @classmethod
    def install(cls, engine: Engine) -> None:
        engine.handle(wire.SINGLE, engine.part(AmReceiver).on_single)


class _SingleReply(_Single):
    """The base of the protocols that send one AM_SINGLE_REPLY frame, which names the link to reply on."""

    operations = _WITH_REPLY
    headers = (wire.SINGLE_REPLY,)
    am_id = wire.SINGLE_REPLY.am_id
    header_size = wire.SINGLE_REPLY.size + wire.SINGLE_REPLY_FOOTER.size
    needs_remote_id = True
    may_inline = False

    @classmethod
    def install(cls, engine: Engine) -> None:
        engine.handle(wire.SINGLE_REPLY, engine.part(AmReceiver).on_single_reply)


class Short(_Single):
    """Sends a small contiguous message with the least set-up."""

    name = "am/egr/short"
    description = "short"
    copying = Copying.SHORT


class SingleBcopy(_Single):
    """Sends one frame, which the transport copies into its own buffer."""

    name = "am/egr/single/bcopy"
    description = "copy-in"
    copying = Copying.BCOPY


class SingleZcopy(_Single):
    """Sends one frame, whose payload the transport borrows."""

    name = "am/egr/single/zcopy"
    description = "zero-copy"
    copying = Copying.ZCOPY


class ShortReply(_SingleReply):
    """Sends as `Short` does, and asks for a reply."""

    name = "am/egr/short/reply"
    description = "short"
    copying = Copying.SHORT


class SingleBcopyReply(_SingleReply):
    """Sends as `SingleBcopy` does, and asks for a reply."""

    name = "am/egr/single/bcopy/reply"
    description = "copy-in"
    copying = Copying.BCOPY


class SingleZcopyReply(_SingleReply):
    """Sends as `SingleZcopy` does, and asks for a reply."""

    name = "am/egr/single/zcopy/reply"
    description = "zero-copy"
    copying = Copying.ZCOPY


class _Multi(MultiFragment[AmSend]):
    """The base of the protocols that send an AM_FIRST frame and then AM_MIDDLE frames.

    Every fragment names the link, so asking for a reply takes only a flag, and needs no protocol of its own.
    """

    operations = _PLAIN + _WITH_REPLY
    headers = (wire.FIRST, wire.MIDDLE)
    header_size = wire.FIRST.size
    needs_remote_id = True

    @classmethod
    def install(cls, engine: Engine) -> None:
        engine.handle(wire.FIRST, engine.part(AmReceiver).on_first)
        engine.handle(wire.MIDDLE, engine.part(AmReceiver).on_middle)

    def progress(self, send: AmSend) -> bool:
        return not send.header_fits() or super().progress(send)

    def header(self, send: AmSend) -> tuple[int, bytes]:
        if send.offset:
            return wire.MIDDLE.am_id, wire.MIDDLE.pack(send.offset)
        send.message_id = send.link.engine.new_message_id()
        return wire.FIRST.am_id, send.word

    def trailer(self, send: AmSend) -> bytes:
        if send.offset:
            return wire.MIDDLE_FOOTER.pack(send.message_id, send.link.remote_id)
        return send.user_header + wire.FIRST_FOOTER.pack(send.message_id, send.link.remote_id, send.length)


class MultiBcopy(_Multi):
    """Sends fragments that the transport copies into its own buffers."""

    name = "am/egr/multi/bcopy"
    description = "multi-frag copy-in"
    copying = Copying.BCOPY


class MultiZcopy(_Multi):
    """Sends fragments by the transport's zero-copy call."""

    name = "am/egr/multi/zcopy"
    description = "multi-frag zero-copy"
    copying = Copying.ZCOPY


class AmRendezvous(SendRts[AmSend]):
    """Sends an RTS that carries the handler's id and the user's header. The data waits for the handler's `recv`."""

    name = "am/rndv"
    operations = (Operation.AM_SEND, Operation.AM_SEND_REPLY, Operation.AM_SEND_RNDV)
    opcode = Opcode.AM
    awaited = "the peer's handler to fetch or decline it"

    @classmethod
    def install(cls, engine: Engine) -> None:
        super().install(engine)
        engine.part(RtsReceiver).route(Opcode.AM, engine.part(AmReceiver).on_rts)

    def progress(self, send: AmSend) -> bool:
        return not send.header_fits() or super().progress(send)

    def word_and_trailer(self, send: AmSend) -> tuple[int, bytes]:
        return int.from_bytes(send.word, "little"), send.user_header
