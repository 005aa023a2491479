"""The bytes that two processes share: a FIFO, and the address and keys that lead to segments.

    FIFO      0  u64 head: frames claimed so far, and ARMED if the reader wants a datagram
              8  u32 length of the bell's socket address, then that address
            128  u64 tail: frames handled so far
            136  i32 the reader's pid
            160  in a pyucp FIFO, 32 bytes of proof of the reader's PYUCP_KEY; zero with none
            192  the slots, 128 bytes each. In the file of a pyucp worker, their buffers follow

    slot      0  u8 flags, written last; u8 frame id; u16 length
              4  u64 segment id, u32 size and u32 offset of the slot's buffer
             20  8 bytes that are the reader's own. A pyucp reader lends them to pyucp writers, for their stamps
             28  the frame, if it is INLINE

Frame n is in slot n mod slots, and OWNER is set on every second lap. Each writer applies its own idea of `slots`.
The address of a pyucp worker leads libucp to one FIFO, and by its mark leads pyucp to another.
"""

import re
import struct
from typing import Final, NamedTuple, Self

from pyucp.base.errors import ProtocolError
from pyucp.transports.locality import INODE

HEAD_WORD: Final = 0
TAIL_WORD: Final = 16
ARMED: Final = 1 << 63
COUNT: Final = ARMED - 1
CONTROL: Final = struct.Struct("<8xIH108s14xi52x")  # the bell's length, family and name; the pid
PROOF: Final = slice(160, 192)

SLOTS_AT: Final = CONTROL.size
SLOT_SIZE: Final = 128
SLOT: Final = struct.Struct("<BBH16xQ")  # flags, frame id, length, stamp
BUFFER: Final = struct.Struct("<4xQII")
LONG_LENGTH: Final = struct.Struct("<I")  # inline, in the first slot of a long frame
INLINE_AT: Final = SLOT.size
MAX_INLINE: Final = SLOT_SIZE - INLINE_AT

OWNER: Final = 1
INLINE: Final = 2
STAMPED: Final = 4  # only in a pyucp reader's FIFO
LONG: Final = 8 | STAMPED  # the same: the frame runs on through the buffers of the next slots
FILLER: Final = 16  # each of those slots
EMPTY: Final = 0x81  # what a pyucp reader leaves in the flags of a slot that it has read. No writer looks

SKIP_ID: Final = 0xFE  # of an empty frame that uses up a slot, since a long frame cannot straddle two laps

LIBUCP_BUFFER_SIZE: Final = 8256
BUFFER_SIZE: Final = 1 << 16  # ours: no length that a slot can state overruns one
LONG_FRAME: Final = 6 * BUFFER_SIZE  # beyond this, fragments gain more by overlapping than they cost
DEFAULT_SLOTS: Final = 256  # libucp's since 1.16
OLD_DEFAULT_SLOTS: Final = 64

# The bits of a segment id.
IN_PROC: Final = 1 << 63  # it is /proc/<pid>/fd/<fd>
IN_DEV_SHM: Final = 1 << 62  # if not that, a file in /dev/shm; if neither, in a folder that is named beside the id
IN_PID_NAMESPACE: Final = 1 << 60
NUMBER: Final = IN_PID_NAMESPACE - 1
PID_BITS: Final = 30

KEY: Final = struct.Struct("<QQQ")  # segment id, address in its owner, length; then the folder, or a pyucp nonce

# What pyucp peers say on the socket that goes with each channel.
PING: Final = b"?"  # the writer would like to sleep until what is in the FIFO has been read
PONG: Final = b"!"
FIN: Final = b","  # the channel is closing
DROPPED: Final = b"x"  # the reader passes over this channel's frames from now on, so its tail confirms nothing
GOODBYE: Final = b"."  # the worker is closing in good order

_ID: Final = struct.Struct("<Q")
_MARK: Final = struct.Struct("<4sQQHH")
_MAGIC: Final = b"pyu2"


class Mark(NamedTuple):
    """Follows a pyucp worker's address, where libucp does not look, and describes its FIFO for pyucp writers."""

    segment_id: int
    nonce: int  # descriptor numbers are used again, and this is not
    slots: int
    window: int  # how far a pyucp writer may run ahead of the reader


class FifoAddress(NamedTuple):
    segment_id: int
    pid_namespace: int | None = None
    folder: bytes = b""
    mark: Mark | None = None

    def pack(self) -> bytes:
        namespace = b"" if self.pid_namespace is None else _ID.pack(self.pid_namespace)
        mark = b"" if self.mark is None else _MARK.pack(_MAGIC, *self.mark)
        return _ID.pack(self.segment_id) + namespace + mark

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            (segment_id,) = _ID.unpack_from(data)
            rest = data[_ID.size :]
            if not segment_id & IN_PROC:
                return cls(segment_id, folder=rest.partition(b"\0")[0])
            if not segment_id & IN_PID_NAMESPACE:
                return cls(segment_id, mark=_parse_mark(rest))
            return cls(segment_id, INODE.unpack_from(rest)[0], mark=_parse_mark(rest[_ID.size :]))
        except struct.error:
            raise ProtocolError("its address is cut short") from None


def proof(key: bytes | None, nonce: int) -> bytes:
    """Keeps jobs apart. What keeps other users out is the system, which lets none of them map a FIFO."""
    if key is None:
        return bytes(32)
    import hmac  # it loads OpenSSL, which is megabytes

    return hmac.digest(key, b"posix" + _ID.pack(nonce), "sha256")


def _parse_mark(data: bytes) -> Mark | None:
    if not data.startswith(_MAGIC):
        return None
    mark = Mark(*_MARK.unpack_from(data)[1:])
    if not is_slot_count(mark.slots) or not 0 < mark.window <= mark.slots:
        raise ProtocolError(f"its address states {mark.slots} slots and a window of {mark.window}")
    return mark


def longest_frame(mark: Mark | None) -> int:
    """That a FIFO takes. One without a mark is libucp's."""
    return LIBUCP_BUFFER_SIZE if mark is None else min(LONG_FRAME, mark.window * BUFFER_SIZE)


def is_slot_count(count: int) -> bool:
    return count > 1 and not count & count - 1


def slot_offsets(slots: int) -> range:
    return range(SLOTS_AT, SLOTS_AT + slots * SLOT_SIZE, SLOT_SIZE)


def buffers_at(slots: int) -> int:
    """Where the buffers begin in the file of a pyucp worker's FIFO. libucp maps a little more than the slots."""
    return (slot_offsets(slots).stop // BUFFER_SIZE + 1) * BUFFER_SIZE


def fifo_file_size(slots: int) -> int:
    return buffers_at(slots) + slots * BUFFER_SIZE


def alias(segment_id: int) -> int:
    """A second id for a segment in /proc, made by flipping a bit that means nothing there.

    libucp keeps one mapping for each id, and its mapping of a FIFO ends with the slots. So it needs another id for
    the buffers that follow them.
    """
    return segment_id ^ IN_DEV_SHM


def socket_name(number: int) -> bytes:
    """In Linux's abstract namespace, so that it goes with its process. `number` is a nonce or a stamp."""
    return b"\0pyucp-%016x" % number


def number_in(name: bytes | str) -> int | None:
    found = re.fullmatch(rb"\0pyucp-([0-9a-f]{16})", name) if isinstance(name, bytes) else None
    return None if found is None else int(found[1], 16)


def channel_name(stamp: int) -> str:
    return f"posix {stamp:016x}"
