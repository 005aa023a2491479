"""A peer's FIFO, as a writer sees it: mapped, measured and checked."""

import errno
import itertools
import mmap
import socket
import struct
from typing import Final

from pyucp.base.errors import Unreachable
from pyucp.transports.posix import linux, wire
from pyucp.transports.posix.regions import RemoteRegions
from pyucp.transports.posix.segments import attach

_FAMILY_SIZE: Final = 2
_ALIKE: Final = "pyucp takes only libucp's default"


class Outbox:
    """Shared by the channels of one interface to one peer. Raises `Unreachable` for a FIFO that cannot be used."""

    def __init__(self, address: wire.FifoAddress, regions: RemoteRegions) -> None:
        self.mark = mark = address.mark
        self._folder = address.folder
        self._nonce = None if mark is None else mark.nonce
        self.memory = attach((mark or address).segment_id, self._folder, self._nonce)
        if len(self.memory) < wire.slot_offsets(2 if mark is None else mark.slots).stop:
            raise Unreachable(f"its FIFO has only {len(self.memory)} bytes")
        bell_length, _, bell, self.pid = wire.CONTROL.unpack_from(self.memory)
        self.bell: bytes = bell[: bell_length - _FAMILY_SIZE]
        self.words = memoryview(self.memory)[: wire.SLOTS_AT].cast("Q")
        self.halves = memoryview(self.memory)[: len(self.memory) & ~1].cast("H")
        self.regions = regions
        self.segments: dict[int, mmap.mmap] = {}  # that hold its buffers
        self.slots = self._measure() if mark is None else mark.slots
        self.window = self.slots if mark is None else mark.window
        self.buffer_size = min(wire.longest_frame(mark), wire.BUFFER_SIZE - 1)
        self.longest_frame = wire.longest_frame(mark)
        if mark is None:
            self.attach_buffers(wire.BUFFER.unpack_from(self.memory, wire.SLOTS_AT)[0])
        else:
            self.segments[wire.alias(mark.segment_id)] = self.memory

    def attach_buffers(self, segment_id: int) -> mmap.mmap:
        """libucp gives a slot a new buffer whenever it keeps a frame, and adds segments as it goes."""
        segment = self.segments[segment_id] = attach(segment_id, self._folder, self._nonce)
        return segment

    def is_listening(self) -> bool:
        """Whether its bell exists, as it does until the worker closes or dies. Nothing is sent."""
        try:
            with linux.local_socket(socket.SOCK_DGRAM) as probe:
                probe.connect(self.bell)
        except OSError as error:
            return error.errno in (errno.EMFILE, errno.ENFILE)  # which say nothing of the peer
        return True

    def _measure(self) -> int:
        """No address states libucp's geometry. But every slot names a buffer, and what follows the last is zero."""
        offsets = wire.slot_offsets((len(self.memory) - wire.SLOTS_AT) // wire.SLOT_SIZE)
        named = (wire.BUFFER.unpack_from(self.memory, at) for at in offsets)
        buffers = list(itertools.takewhile(lambda buffer: buffer[0], named))
        halfway = struct.unpack_from("<QI", self.memory, wire.SLOTS_AT + wire.SLOT_SIZE // 2 + 4)
        if not wire.is_slot_count(len(buffers)) or any(halfway == buffer[:2] for buffer in buffers):
            raise Unreachable(f"its FIFO has another geometry: {_ALIKE} UCX_POSIX_FIFO_ELEM_SIZE, {wire.SLOT_SIZE}")
        for one, other in itertools.pairwise(sorted(buffers)):
            if one[0] == other[0] and 0 < other[2] - one[2] < wire.LIBUCP_BUFFER_SIZE:
                raise Unreachable(
                    f"its FIFO has another geometry: {_ALIKE} UCX_POSIX_SEG_SIZE, {wire.LIBUCP_BUFFER_SIZE}, or more"
                )
        return len(buffers)
