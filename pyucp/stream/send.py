"""The protocols that send stream bytes. There is no rendezvous at any size, only credit for each fragment."""

from pyucp.proto.protocol import Operation
from pyucp.proto.senders import Copying, MultiFragment
from pyucp.proto.transfer import Transfer
from pyucp.stream.wire import STREAM_DATA


class _StreamMulti(MultiFragment):
    operations = (Operation.STREAM_SEND,)
    header_size = STREAM_DATA.size
    needs_remote_id = True
    may_inline = True
    pays_by_fragment = True

    def progress(self, send: Transfer) -> bool:
        if send.length:
            return super().progress(send)
        send.release()  # it says nothing, and an empty frame aborts libucp 1.13
        return True

    def header(self, send: Transfer) -> tuple[int, bytes]:
        return STREAM_DATA.am_id, STREAM_DATA.pack(send.link.remote_id)


class StreamBcopy(_StreamMulti):
    name = "stream/multi/bcopy"
    description = "multi-frag stream copy-in copy-out"
    copying = Copying.BCOPY


class StreamZcopy(_StreamMulti):
    name = "stream/multi/zcopy"
    description = "multi-frag stream zero-copy copy-out"
    copying = Copying.ZCOPY
