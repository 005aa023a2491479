"""The protocols that send stream bytes. There is no rendezvous at any size, only credit for each fragment."""

from typing import Final

from pyucp.base.status import NO_RESOURCE, Status
from pyucp.proto.engine import Engine
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation
from pyucp.proto.senders import Copying, FrameSender, MultiFragment
from pyucp.proto.transfer import Transfer
from pyucp.stream.receiver import Streams
from pyucp.stream.wire import STREAM_DATA
from pyucp.transports.base import Completion, Payload

_DATA_ID: Final = STREAM_DATA.am_id
_pack_header: Final = STREAM_DATA.pack


class _StreamMulti(MultiFragment[Transfer], FrameSender[None]):
    """The base of the stream protocols, which cut a send into STREAM_DATA frames that all have the same header."""

    operations = (Operation.STREAM_SEND,)
    headers = (STREAM_DATA,)
    header_size = STREAM_DATA.size
    needs_remote_id = True
    may_inline = True
    pays_by_fragment = True

    def progress(self, send: Transfer) -> bool:
        if send.length:
            return super().progress(send)
        send.release()  # An empty send says nothing, and an empty frame aborts libucp 1.13.
        return True

    def header(self, send: Transfer) -> tuple[int, bytes]:
        return _DATA_ID, _pack_header(send.link.remote_id)

    def send_frame(self, link: Link, envelope: None, payload: Payload, completion: Completion) -> Status:
        """Send bytes that fit in one frame, for an inline send.

        `NO_RESOURCE` makes the caller post a transfer, so `progress` deals with an empty send and an unknown link id.
        """
        if not link.remote_id or not len(payload):
            return NO_RESOURCE
        return link.am.am_send(_DATA_ID, _pack_header(link.remote_id), payload, completion)

    @classmethod
    def install(cls, engine: Engine) -> None:
        engine.handle(STREAM_DATA, engine.part(Streams).on_data)


class StreamBcopy(_StreamMulti):
    """Sends frames that the transport copies into its own buffers."""

    name = "stream/multi/bcopy"
    description = "multi-frag stream copy-in copy-out"
    copying = Copying.BCOPY


class StreamZcopy(_StreamMulti):
    """Sends frames whose payload the transport borrows from the user's buffer."""

    name = "stream/multi/zcopy"
    description = "multi-frag stream zero-copy copy-out"
    copying = Copying.ZCOPY
