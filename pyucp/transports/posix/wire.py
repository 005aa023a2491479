"""Defines the bytes that two processes share: a FIFO, and the address and keys that lead to segments.

    FIFO      0  u64 head: frames claimed so far, and ARMED if the reader wants a datagram
              8  u32 length of the signal socket's address, then that address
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

# The head and the tail are found at these indexes when the FIFO is viewed as u64 words.
HEAD_WORD: Final = 0
TAIL_WORD: Final = 16
ARMED: Final = 1 << 63
COUNT: Final = ARMED - 1  # This mask takes ARMED off the head.
# This is libucp's `uct_mm_fifo_ctl_t`. It gives the signal address's length, family and name, and the reader's pid.
CONTROL: Final = struct.Struct("<8xIH108s14xi52x")
PROOF: Final = slice(160, 192)

SLOTS_AT: Final = CONTROL.size
SLOT_SIZE: Final = 128
SLOT: Final = struct.Struct("<BBH16xQ")  # The fields are the flags, the frame id, the length and the stamp.
BUFFER: Final = struct.Struct("<4xQII")  # The fields are the segment id, the segment's size and the offset.
LONG_LENGTH: Final = struct.Struct("<I")  # The first slot of a long frame holds its length inline.
INLINE_AT: Final = SLOT.size
MAX_INLINE: Final = SLOT_SIZE - INLINE_AT

# These are a slot's flags. libucp knows the first two, and the rest occur only in the FIFO of a pyucp reader.
OWNER: Final = 1
INLINE: Final = 2
STAMPED: Final = 4  # The slot holds its writer's stamp.
LONG: Final = 8 | STAMPED  # The frame runs on through the buffers of the next slots.
FILLER: Final = 16  # The slot's buffer holds part of the long frame before it.
EMPTY: Final = 0x81  # The reader has read the slot. No writer looks at this value.

# An empty frame with this id uses up a slot. A writer sends it because a long frame cannot straddle two laps.
SKIP_ID: Final = 0xFE

LIBUCP_BUFFER_SIZE: Final = 8256
BUFFER_SIZE: Final = 1 << 16  # pyucp's buffers are this large so that no u16 length can overrun one.
LONG_FRAME: Final = 6 * BUFFER_SIZE  # Beyond this size, fragments gain more by overlapping than they cost.
DEFAULT_SLOTS: Final = 256  # This is libucp's default since release 1.16.
OLD_DEFAULT_SLOTS: Final = 64

# These bits of a segment id say where its file is. With neither of the first two, a folder is named beside the id.
IN_PROC: Final = 1 << 63  # The file is /proc/<pid>/fd/<fd>.
IN_DEV_SHM: Final = 1 << 62  # The file is in /dev/shm, unless IN_PROC is set too.
IN_PID_NAMESPACE: Final = 1 << 60
NUMBER: Final = IN_PID_NAMESPACE - 1
PID_BITS: Final = 30

# A remote key holds a segment id, the region's address in its owner, and its length. A folder or a nonce follows.
KEY: Final = struct.Struct("<QQQ")

# pyucp peers send these one-byte codes on the socket that goes with each channel.
PING: Final = b"?"  # The writer asks to be woken once the frames that are in the FIFO have been read.
PONG: Final = b"!"  # The reader answers a PING.
FIN: Final = b","  # The channel is closing.
DROPPED: Final = b"x"  # The reader ignores this channel's frames from here on, so its tail confirms nothing.
GOODBYE: Final = b"."  # The worker is closing in good order.

_ID: Final = struct.Struct("<Q")
_MARK: Final = struct.Struct("<4sQQHH")
_MAGIC: Final = b"pyu2"


class Mark(NamedTuple):
    """Describes a worker's FIFO for pyucp writers. It follows libucp's address, where libucp does not look."""

    segment_id: int
    nonce: int  # This random number identifies the FIFO, since the descriptor in its id may be reused.
    slots: int
    window: int  # A pyucp writer may run this many frames ahead of the reader.


class FifoAddress(NamedTuple):
    """An interface address, which says where a worker's FIFO is (`uct_mm_iface_addr_t`)."""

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
        """Read an address, or raise `ProtocolError`.

        The segment id says what follows it: a folder for a named file, or else a pid namespace if the id has that bit,
        and then perhaps a mark.
        """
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
    """Compute what a reader stores in its FIFO to show which `PYUCP_KEY` it has.

    The proof keeps one user's jobs apart. Other users are kept out by the system, which lets none of them map a FIFO.
    """
    if key is None:
        return bytes(32)
    import hmac  # The import is lazy because it loads OpenSSL, which takes megabytes.

    return hmac.digest(key, b"posix" + _ID.pack(nonce), "sha256")


def _parse_mark(data: bytes) -> Mark | None:
    """Read and check the mark at the end of an address. A libucp address has none."""
    if not data.startswith(_MAGIC):
        return None
    mark = Mark(*_MARK.unpack_from(data)[1:])
    if not is_slot_count(mark.slots) or not 0 < mark.window <= mark.slots:
        raise ProtocolError(f"its address states {mark.slots} slots and a window of {mark.window}")
    return mark


def longest_frame(mark: Mark | None) -> int:
    """Give the size of the longest frame that a FIFO takes. A FIFO without a mark is libucp's."""
    return LIBUCP_BUFFER_SIZE if mark is None else min(LONG_FRAME, mark.window * BUFFER_SIZE)


def is_slot_count(count: int) -> bool:
    """Say whether a FIFO can have so many slots, which takes a power of two."""
    return count > 1 and not count & count - 1


def slot_offsets(slots: int) -> range:
    return range(SLOTS_AT, SLOTS_AT + slots * SLOT_SIZE, SLOT_SIZE)


def buffers_at(slots: int) -> int:
    """Give the offset of the buffers in a pyucp FIFO's file. libucp maps a little more than the slots."""
    return (slot_offsets(slots).stop // BUFFER_SIZE + 1) * BUFFER_SIZE


def fifo_file_size(slots: int) -> int:
    return buffers_at(slots) + slots * BUFFER_SIZE


def alias(segment_id: int) -> int:
    """Give a second id for a segment in /proc, by flipping a bit that means nothing there.

    libucp keeps one mapping for each id, and its mapping of a FIFO ends with the slots. So it needs another id for
    the buffers that follow them.
    """
    return segment_id ^ IN_DEV_SHM


def socket_name(number: int) -> bytes:
    """Name a socket after a nonce or a stamp. The name is in Linux's abstract namespace, so it leaves no file."""
    return b"\0pyucp-%016x" % number


def number_in(name: bytes | str) -> int | None:
    """Recover the number from a `socket_name`, or give None for any other name."""
    found = re.fullmatch(rb"\0pyucp-([0-9a-f]{16})", name) if isinstance(name, bytes) else None
    return None if found is None else int(found[1], 16)


def channel_name(stamp: int) -> str:
    return f"posix {stamp:016x}"
