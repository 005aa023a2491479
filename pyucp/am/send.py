"""The protocols that send an active message. They are the shapes of the tag ones, with other headers."""

from typing import ClassVar, Final

from pyucp.am import wire
from pyucp.base.errors import InvalidParam
from pyucp.dt.iterator import DataIterator
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation
from pyucp.proto.senders import Copying, MultiFragment, SingleFragment
from pyucp.proto.transfer import Transfer
from pyucp.rndv.rts import SendRts
from pyucp.rndv.wire import Opcode
from pyucp.transports.base import Payload

_PLAIN: Final = Operation.AM_SEND, Operation.AM_SEND_EAGER
_WITH_REPLY: Final = Operation.AM_SEND_REPLY, Operation.AM_SEND_EAGER_REPLY
_BY_PROTOCOL: Final = {  # without a reply endpoint, and with one
    None: (Operation.AM_SEND, Operation.AM_SEND_REPLY),
    "eager": (Operation.AM_SEND_EAGER, Operation.AM_SEND_EAGER_REPLY),
    "rndv": (Operation.AM_SEND_RNDV, Operation.AM_SEND_RNDV),
}


def am_operation(protocol: str | None, reply: bool) -> Operation:
    if protocol not in _BY_PROTOCOL:
        raise InvalidParam(f"protocol is 'eager', 'rndv' or None, not {protocol!r}")
    return _BY_PROTOCOL[protocol][bool(reply)]


class AmSend(Transfer):
    __slots__ = ("message_id", "user_header", "word")

    message_id: int  # set with the first fragment

    def __init__(
        self, link: Link, am_id: int, header: bytes, data: DataIterator, reply: bool, operation: Operation
    ) -> None:
        Transfer.__init__(self, link, operation, data)
        self.needs_credit = True
        self.footprint += len(header)
        self.user_header = header
        self.word = wire.SINGLE.pack(am_id, wire.REPLY_FLAG if reply else 0, len(header))

    def header_fits(self) -> bool:
        """The call has checked it against our own limit. A peer may state a lower one; then this ends the send."""
        assert self.link.config is not None
        limit = self.link.config.am.max_bcopy - wire.HEADER_MARGIN
        if len(self.user_header) > limit:
            self.abort(InvalidParam(f"the header has {len(self.user_header)} bytes; {self.link.peer} takes {limit}"))
        return not self.done

    def _describe(self) -> str:
        return f"{super()._describe()}, for handler {wire.SINGLE.parse(self.word)[0]}"


class _Single(SingleFragment):
    operations: ClassVar[tuple[Operation, ...]] = _PLAIN
    am_id = wire.SINGLE.am_id
    header_size = wire.SINGLE.size
    may_inline = True

    def header(self, send: AmSend) -> bytes:
        return send.word

    def payload(self, send: AmSend) -> Payload:
        return b"".join((send.data[:], send.user_header)) if send.user_header else send.data[:]


class _SingleReply(_Single):
    operations = _WITH_REPLY
    am_id = wire.SINGLE_REPLY.am_id
    header_size = wire.SINGLE_REPLY.size + wire.SINGLE_REPLY_FOOTER.size
    needs_remote_id = True
    may_inline = False

    def payload(self, send: AmSend) -> Payload:
        return b"".join((send.data[:], send.user_header, wire.SINGLE_REPLY_FOOTER.pack(send.link.remote_id)))


class Short(_Single):
    name = "am/egr/short"
    description = "short"
    copying = Copying.SHORT


class SingleBcopy(_Single):
    name = "am/egr/single/bcopy"
    description = "copy-in"
    copying = Copying.BCOPY


class SingleZcopy(_Single):
    name = "am/egr/single/zcopy"
    description = "zero-copy"
    copying = Copying.ZCOPY


class ShortReply(_SingleReply):
    name = "am/egr/short/reply"
    description = "short"
    copying = Copying.SHORT


class SingleBcopyReply(_SingleReply):
    name = "am/egr/single/bcopy/reply"
    description = "copy-in"
    copying = Copying.BCOPY


class SingleZcopyReply(_SingleReply):
    name = "am/egr/single/zcopy/reply"
    description = "zero-copy"
    copying = Copying.ZCOPY


class _Multi(MultiFragment):
    operations = _PLAIN + _WITH_REPLY
    header_size = wire.FIRST.size
    needs_remote_id = True

    def progress(self, send: Transfer) -> bool:
        assert isinstance(send, AmSend)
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
    name = "am/egr/multi/bcopy"
    description = "multi-frag copy-in"
    copying = Copying.BCOPY


class MultiZcopy(_Multi):
    name = "am/egr/multi/zcopy"
    description = "multi-frag zero-copy"
    copying = Copying.ZCOPY


class AmRendezvous(SendRts):
    name = "am/rndv"
    operations = (Operation.AM_SEND, Operation.AM_SEND_REPLY, Operation.AM_SEND_RNDV)
    opcode = Opcode.AM
    awaited = "the peer's handler to fetch or decline it"

    def progress(self, send: Transfer) -> bool:
        assert isinstance(send, AmSend)
        return not send.header_fits() or super().progress(send)

    def word_and_trailer(self, send: Transfer) -> tuple[int, bytes]:
        assert isinstance(send, AmSend)
        return int.from_bytes(send.word, "little"), send.user_header
