"""Writes frames into a peer's FIFO, and accesses the regions that the peer has allocated (`mm_ep.c`).

A writer claims a slot by moving the head, fills it, and publishes it by storing its flags. The reader stops at a slot
that is claimed and not published, and every other writer then waits too. So all that can fail is done before the claim,
and from there to the flags the code makes no Python call, at which another thread could take over. The statements `for
... in ...: break` are the swap and the fence; `atomics.py` explains them.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
from collections import deque
from typing import TYPE_CHECKING, Final

from pyucp.base.errors import ConnectionReset, InvalidParam, ProtocolError, UcpError, Unreachable
from pyucp.base.status import INPROGRESS, NO_RESOURCE, OK, Status
from pyucp.transports.base import Channel, ChannelOwner, Completion, Payload
from pyucp.transports.posix import atomics, wire
from pyucp.transports.posix.channel_socket import ChannelSocket, open_socket
from pyucp.transports.posix.remote_fifo import RemoteFifo
from pyucp.transports.posix.wire import (
    ARMED,
    COUNT,
    HEAD_WORD,
    INLINE,
    INLINE_AT,
    MAX_INLINE,
    OWNER,
    SLOT_SIZE,
    STAMPED,
    TAIL_WORD,
)

if TYPE_CHECKING:
    from pyucp.transports.posix.interface import PosixInterface

_FILLER: Final = bytes([wire.FILLER])
_unpack_buffer: Final = wire.BUFFER.unpack_from

# A place holds the offsets of a slot's flags, id, length (counted in u16s) and stamp, and the flags of an inline frame.
_Place = tuple[int, int, int, int, int]


@functools.cache
def _places(slots: int, *, stamped: bool) -> list[_Place]:
    """List the place of each frame of two laps, after which the OWNER bit repeats. A send then computes no offset."""
    stamp_at, flags = (INLINE_AT - 8, STAMPED) if stamped else (INLINE_AT, 0)
    offsets = wire.slot_offsets(slots)
    return [(at, at + 1, at // 2 + 1, at + stamp_at, flags | lap | INLINE) for lap in (0, OWNER) for at in offsets]


class PosixChannel(Channel):
    """Sends to one peer by writing into its FIFO.

    Every send copies its frame and is done at once. While the FIFO is full or a flush is unfinished, the channel is in
    its interface's waiting list, and is served in each progress round.
    """

    connected = True

    def __init__(self, interface: PosixInterface, remote: RemoteFifo, owner: ChannelOwner, stamp: int) -> None:
        self.name = wire.channel_name(stamp)
        self.peer = f"the worker in process {remote.pid}"
        self.remote = remote
        self.socket: ChannelSocket | None = None  # A channel to libucp has no socket.
        self.reply_writers = interface.writers_like(remote.mark)  # The peer's own frames come through this table.
        self._interface = interface
        self._owner: ChannelOwner | None = owner
        self._fences = atomics.fifo_fences()
        self._full_fences = atomics.fences()  # These keep puts and gets in order.
        self._memory, self._halves = remote.memory, remote.halves
        swap = atomics.HeadSwap(remote.words)
        self._operands, self._swaps = swap.operands, swap.attempts
        self._places = _places(remote.slots, stamped=remote.mark is not None)
        self._two_laps = len(self._places) - 1
        self._next_place: _Place | None = None  # The swap is set to claim this slot, and fails if another writer has.
        self._stamp = b"" if remote.mark is None else stamp.to_bytes(8, "little")
        self._limit = 0  # Every frame with a lower number is known to have a free slot.
        self._sent = 0  # The reader has handled all of this channel's frames once its tail is here.
        self._confirmed = 0  # This is the highest value of `_sent` that the reader is known to have reached.
        self._refusing = False  # Sends answer NO_RESOURCE until the owner has been told of room.
        self._wanted = 1  # The refused send needs this many free slots.
        self.failing = False  # The channel is lost or released, and refuses sends for good.
        self._pinged = False  # A PING is unanswered.
        self._flushes: deque[tuple[int, Completion]] = deque()  # Each flush waits for the tail to reach its number.
        self._farewell: tuple[int, bytes] | None = None
        if remote.mark is not None:
            self._connect_socket(stamp, remote.mark.nonce)

    def _connect_socket(self, stamp: int, nonce: int) -> None:
        """Connect to the reader, from a socket whose name tells it this channel's stamp."""
        sock = open_socket(stamp)
        try:
            sock.connect(wire.socket_name(nonce))
        except BaseException:
            sock.close()
            raise
        self.socket = ChannelSocket(sock, self._interface.driver, self._on_pong, self._on_socket_end)

    # These methods send frames.

    def am_send(self, am_id: int, header: bytes, payload: Payload, completion: Completion | None) -> Status:
        """Write a frame into the FIFO. One that fits in the slot is written here, like libucp's `am_short`."""
        if (length := len(header) + len(payload)) > MAX_INLINE or self._refusing:
            return self._send_in_buffers(am_id, header, payload, length)
        memory, claimed = self._memory, False
        while place := self._next_place or self._prepare_claim():
            self._next_place = None  # The operands serve for one swap, whether or not it succeeds.
            at, id_at, length_at, start, flags = place
            in_slot = self._stamp + header + payload
            stop = start + len(in_slot)
            try:
                for claimed in self._swaps:  # noqa: B007 (one step; see atomics.py)
                    break
                if not claimed:
                    continue
                memory[start:stop] = in_slot
                memory[id_at] = am_id
                self._halves[length_at] = length
                for _ in self._fences:
                    break
                memory[at] = flags
                claimed, self._sent = False, self._operands[1]
                if self._operands[0] >= ARMED:
                    self._interface.signal_remote(self.remote.signal_address)
            except BaseException:
                self._fill_claimed_slot(place, claimed)
                raise
            # The next claim is prepared while the reader is busy with this frame, which lowers the latency.
            self._next_place = self._prepare_claim()
            return OK
        return self._refuse()

    def _send_in_buffers(self, am_id: int, header: bytes, payload: Payload, length: int) -> Status:
        """Write a frame into the buffer that its slot names, like libucp's `am_bcopy`.

        A frame that is too long for one buffer claims a run of slots, whose buffers lie end to end. The loop goes round
        again whenever another writer has claimed the slot first.
        """
        claimed = False
        while not self._refusing:
            if (place := self._next_place or self._prepare_claim()) is None:
                return self._refuse()
            self._next_place = None
            at, id_at, length_at, start, flags = place
            if length <= self.remote.buffer_size:
                in_slot, flags, run = self._stamp, flags - INLINE, 1
            elif run := self._prepare_run(length):
                in_slot, flags = self._stamp + wire.LONG_LENGTH.pack(length), wire.LONG
            else:
                continue
            if (buffer := self._find_buffer(at, length)) is None:
                continue
            memory, (segment, offset) = self._memory, buffer
            stop, middle = start + len(in_slot), offset + len(header)
            try:
                for claimed in self._swaps:  # noqa: B007
                    break
                if not claimed:
                    continue
                # The fillers are published before the copy, so a writer killed during it stalls only one slot.
                if run > 1:
                    memory[at + SLOT_SIZE : at + run * SLOT_SIZE : SLOT_SIZE] = _FILLER * (run - 1)
                segment[offset:middle], segment[middle : offset + length] = header, payload
                memory[start:stop], memory[id_at], self._halves[length_at] = in_slot, am_id, length & 0xFFFF
                for _ in self._fences:
                    break
                memory[at], claimed, self._sent = flags, False, self._operands[1]
                if self._operands[0] >= ARMED:
                    self._interface.signal_remote(self.remote.signal_address)
            except BaseException:
                self._fill_claimed_slot(place, claimed)
                raise
            self._next_place = self._prepare_claim()
            return OK
        return NO_RESOURCE

    def _prepare_run(self, length: int) -> int:
        """Widen the swap to all the slots of a long frame, and give their number, or 0 if they are not to be had."""
        remote, index, run = self.remote, self._operands[0] & COUNT, -(-length // wire.BUFFER_SIZE)
        if length > remote.longest_frame:
            raise InvalidParam(f"a frame of {length} bytes is over the {remote.longest_frame} that {self.peer} takes")
        if index % remote.slots + run > remote.slots:
            self.am_send(wire.SKIP_ID, b"", b"", None)  # The run would wrap, so this moves on towards the next lap.
        elif index + run > self._tail() + remote.window:
            self._refuse(run)
        else:
            self._operands[1] = index + run
            return run
        return 0

    def _prepare_claim(self) -> _Place | None:
        """Set the swap to claim the slot at the head, and give that slot's place, or None if the FIFO is full."""
        self._operands[0] = index = self.remote.words[HEAD_WORD]
        if index >= self._limit:  # An ARMED head is over any limit, so the usual case takes one test.
            index &= COUNT
            if index >= self._limit:
                self._limit = self._tail() + self.remote.window
                if index >= self._limit:
                    return None
        self._operands[1] = index + 1
        return self._places[index & self._two_laps]

    def flush(self, completion: Completion) -> Status:
        """Complete once the reader's tail has passed this channel's last frame.

        libucp moves its tail only twice a lap. So a frame to libucp counts as flushed once it is in the FIFO, as it
        does between two libucp processes.
        """
        if self._refusing:
            return NO_RESOURCE
        next(self._full_fences)  # The puts before this flush become visible.
        if self.socket is None or (not self._flushes and self._confirms(self._sent)):
            return OK
        self._interface.wait_for(self)
        self._flushes.append((self._sent, completion))
        return INPROGRESS

    def close(self, farewell: tuple[int, bytes] | None = None) -> None:
        """Stop calling the owner, and send the farewell frame. The channel lives on until that has found room."""
        if self._owner is not None:
            self._owner, self._farewell = None, farewell
            self._flushes.clear()
            self._interface.wait_for(self)
            self._finish_close()

    def _tail(self) -> int:
        """Load the reader's tail, with a fence that keeps later writes to the freed slots behind the load."""
        tail = self.remote.words[TAIL_WORD]
        next(self._fences)
        return tail

    def _confirms(self, sent: int) -> bool:
        """Say whether the reader has handled this channel's frames up to `sent`.

        The tail alone does not prove it, since a reader that has dropped the channel moves its tail all the same.
        """
        if sent > self._confirmed:
            if self._tail() < sent or (self.socket is not None and self.socket.was_dropped()):
                return False
            self._confirmed = sent
        return True

    def _refuse(self, wanted: int = 1) -> Status:
        """Refuse sends until the FIFO has `wanted` free slots."""
        self._wanted = wanted
        self._interface.wait_for(self)
        self._refusing = True
        return NO_RESOURCE

    def _find_buffer(self, at: int, length: int) -> tuple[mmap.mmap, int] | None:
        """Give the segment and offset of the buffer that the slot at `at` names.

        Gives None if the buffer cannot be used. That fails the channel only if the slot is still unclaimed, since the
        reader may be changing the buffer of a slot that another writer has used meanwhile.
        """
        remote = self.remote
        segment_id, _, start = _unpack_buffer(remote.memory, at)
        try:
            segment = remote.segments.get(segment_id) or remote.attach_buffers(segment_id)
            if start + length <= len(segment):
                return segment, start
            error: UcpError = ProtocolError(f"the FIFO of {self.peer} is corrupt: a buffer is outside its segment")
        except Unreachable as reason:
            error = ConnectionReset(f"cannot write to {self.peer}: {reason}")
        if remote.words[HEAD_WORD] & COUNT == self._operands[0] & COUNT:
            self.fail_soon(error)
        return None

    def _fill_claimed_slot(self, place: _Place, claimed: bool) -> None:
        """Publish the slot that an exception has left claimed, so that the FIFO's other writers are not blocked.

        The slot gets an empty frame with id 0, which no protocol has: libucp warns and goes on, and pyucp drops this
        channel. The reader is woken in any case, since the swap may have taken its ARMED bit.
        """
        if claimed:
            memory, (at, _, _, start, flags) = self._memory, place
            run = self._operands[1] - (self._operands[0] & COUNT)
            memory[at + SLOT_SIZE : at + run * SLOT_SIZE : SLOT_SIZE] = _FILLER * (run - 1)
            memory[at + 1 : at + 4] = bytes(3)
            memory[start : at + INLINE_AT] = self._stamp
            next(self._fences)
            memory[at] = flags
        self._interface.signal_remote(self.remote.signal_address)

    # These methods access the peer's regions.

    def map(self, address: int, length: int, key: bytes) -> memoryview:
        if self.failing:
            raise Unreachable(f"{self.peer} has gone")
        return self.remote.regions.resolve(address, length, key)

    def unmap(self, key: bytes) -> None:
        with contextlib.suppress(AttributeError):  # `release` deletes the attribute, perhaps in another thread.
            self.remote.regions.forget(key)

    def put(self, payload: Payload, address: int, key: bytes, completion: Completion) -> Status:
        """Copy into the mapped region. The put is done on return, and needs no progress at the peer."""
        target = self.map(address, len(payload), key)
        next(self._full_fences)  # Each access follows the last, so a worker's fence has nothing to add.
        target[:] = payload
        return OK

    def get(self, view: memoryview, address: int, key: bytes, completion: Completion) -> Status:
        """Copy out of the mapped region. The get is done on return."""
        source = self.map(address, len(view), key)
        next(self._full_fences)
        view[:] = source
        return OK

    def atomic(self, operation: str, size: int, value: int, compare: int, address: int, key: bytes) -> int:
        return atomics.apply(self.map(address, size, key), operation, value, compare)

    # The interface calls these methods while the channel is in its waiting list.

    def is_due(self) -> bool:
        """Say whether `serve` has something to do: end a flush, report room, or leave the waiting list."""
        tail = self.remote.words[TAIL_WORD]
        if self._flushes and self._flushes[0][0] <= tail:
            return True
        if self._refusing:
            head = self.remote.words[HEAD_WORD] & COUNT
            return not self.failing and head + self._wanted <= tail + self.remote.window
        return not self._flushes

    def serve(self) -> None:
        """End the flushes that the reader has confirmed, and tell the owner if there is room again."""
        self.end_flushes()
        if self._owner is None:
            self._finish_close()
            return
        if self._refusing and self.is_due():
            self._refusing = False
            self._owner.on_room()
        if not (self._refusing or self._flushes):
            self._interface.stop_waiting_for(self)

    def end_flushes(self) -> None:
        while self._flushes and self._confirms(self._flushes[0][0]):
            self._flushes.popleft()[1]()

    def ask_to_be_woken(self) -> bool:
        """Ask the reader for a PONG when it has caught up. Gives False for libucp, which cannot be asked."""
        if self.socket is not None and not self._pinged:
            self.socket.send(wire.PING)
            self._pinged = True
        return self.socket is not None

    def _on_pong(self) -> None:
        self._pinged = False

    def _finish_close(self) -> None:
        """Release a channel that its owner has closed, unless its farewell frame must still wait for room."""
        self._refusing = False
        if self.failing or self._farewell is None or self.am_send(*self._farewell, b"", None) is OK:
            self.release()

    # These methods end the channel.

    def _on_socket_end(self) -> None:
        assert self.socket is not None
        self.fail_soon(self.socket.loss(self.peer))

    def fail_soon(self, error: UcpError) -> None:
        """Take no more frames, and tell the owner once what the peer sent before it went has been handled."""
        self.reply_writers.fifo.when_read(lambda: self.fail(error))
        self.failing = self._refusing = True

    def fail(self, error: UcpError) -> None:
        """Tell the owner at once that the channel is lost. Flushes that the reader did confirm still succeed."""
        self.end_flushes()
        owner = self._owner
        self.failing = True
        if owner is not None:
            owner.fail(error)
        self.release()

    def release(self) -> None:
        """Close the socket and drop every view of the peer's memory, which would otherwise outlive the peer."""
        self._owner = self._farewell = None
        self.failing = self._refusing = True
        self._flushes.clear()
        if self.socket is not None:
            self.socket.send(wire.GOODBYE if self._interface.closed else wire.FIN)
            self.socket.close()
        self._interface.forget(self)
        for holder in "_memory", "_halves", "_swaps", "remote":
            vars(self).pop(holder, None)
