"""Writes frames into a peer's FIFO, and reaches the regions that the peer has allocated.

A writer claims a slot by moving the head, fills it, and publishes it by storing its flags. The reader stops at a
slot that is claimed and not published. So all that can fail is done before the claim, and from there to the flags
there is no call and no loop, which are where Python raises KeyboardInterrupt and switches threads.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
from collections import deque
from typing import TYPE_CHECKING, Final

from pyucp.base.errors import ConnectionReset, InvalidParam, ProtocolError, UcpError, Unreachable, interruption
from pyucp.base.status import INPROGRESS, NO_RESOURCE, OK, Status
from pyucp.transports.base import Channel, ChannelOwner, Completion, Payload
from pyucp.transports.posix import atomics, wire
from pyucp.transports.posix.line import Line, open_socket
from pyucp.transports.posix.outbox import Outbox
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

# Where a frame's flags, id, length (counted in u16s) and stamp go; and its flags, if it is inline.
_Place = tuple[int, int, int, int, int]


@functools.cache
def _places(slots: int, *, stamped: bool) -> list[_Place]:
    """For each frame of two laps."""
    stamp_at, flags = (INLINE_AT - 8, STAMPED) if stamped else (INLINE_AT, 0)
    offsets = wire.slot_offsets(slots)
    return [(at, at + 1, at // 2 + 1, at + stamp_at, flags | lap | INLINE) for lap in (0, OWNER) for at in offsets]


class PosixChannel(Channel):
    connected = True

    def __init__(self, interface: PosixInterface, outbox: Outbox, owner: ChannelOwner, stamp: int) -> None:
        self.name = wire.channel_name(stamp)
        self.peer = f"the worker in process {outbox.pid}"
        self.outbox = outbox
        self.line: Line | None = None
        self.answers = interface.writers_like(outbox.mark)  # of the FIFO into which the peer writes
        self._interface = interface
        self._owner: ChannelOwner | None = owner
        self._fences = atomics.fences()
        self._memory, self._halves = outbox.memory, outbox.halves
        swap = atomics.HeadSwap(outbox.words)
        self._operands, self._swaps = swap.operands, swap.attempts
        self._places = _places(outbox.slots, stamped=outbox.mark is not None)
        self._two_laps = len(self._places) - 1
        self._aimed_at: _Place | None = None  # if another writer takes that slot first, the swap fails
        self._stamp = b"" if outbox.mark is None else stamp.to_bytes(8, "little")
        self._limit = 0  # frames below this are known to have a free slot
        self._sent = 0  # the reader has handled all of ours once its tail is here
        self._confirmed = 0
        self._refusing = False
        self._wanted = 1  # free slots, for which it is refusing
        self.doomed = False  # and so refusing for good
        self._pinged = False
        self._flushes: deque[tuple[int, Completion]] = deque()
        self._farewell: tuple[int, bytes] | None = None
        if outbox.mark is not None:
            self._dial(stamp, outbox.mark.nonce)

    def _dial(self, stamp: int, nonce: int) -> None:
        sock = open_socket(stamp)
        try:
            sock.connect(wire.socket_name(nonce))
        except BaseException:
            sock.close()
            raise
        self.line = Line(sock, self._interface.driver, self._on_pong, self._on_line_end)

    # Frames.

    def am_send(self, am_id: int, header: bytes, payload: Payload, completion: Completion | None) -> Status:
        if (length := len(header) + len(payload)) > MAX_INLINE or self._refusing:
            return self._send_in_buffers(am_id, header, payload, length)
        memory, claimed = self._memory, False
        while place := self._aimed_at or self._aim():
            self._aimed_at = None  # a swap spends its operands, whether or not it succeeds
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
                    self._interface.ring(self.outbox.bell)
            except BaseException:
                self._recover(place, claimed)
                raise
            self._aimed_at = self._aim()  # now, while the reader works, and not when it waits for the next frame
            return OK
        return self._refuse()

    def _send_in_buffers(self, am_id: int, header: bytes, payload: Payload, length: int) -> Status:
        """A frame that is too long for one buffer claims a run of slots, whose buffers lie end to end."""
        claimed = False
        while not self._refusing:
            if (place := self._aimed_at or self._aim()) is None:
                return self._refuse()
            self._aimed_at = None
            at, id_at, length_at, start, flags = place
            if length <= self.outbox.buffer_size:
                in_slot, flags, run = self._stamp, flags - INLINE, 1
            elif run := self._aim_at_run(length):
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
                if run > 1:  # first, so that a writer who is killed while it copies stalls only one slot
                    memory[at + SLOT_SIZE : at + run * SLOT_SIZE : SLOT_SIZE] = _FILLER * (run - 1)
                segment[offset:middle], segment[middle : offset + length] = header, payload
                memory[start:stop], memory[id_at], self._halves[length_at] = in_slot, am_id, length & 0xFFFF
                for _ in self._fences:
                    break
                memory[at], claimed, self._sent = flags, False, self._operands[1]
                if self._operands[0] >= ARMED:
                    self._interface.ring(self.outbox.bell)
            except BaseException:
                self._recover(place, claimed)
                raise
            self._aimed_at = self._aim()
            return OK
        return NO_RESOURCE

    def _aim_at_run(self, length: int) -> int:
        """Widen the swap to all the slots of a long frame, and say how many. 0 if it cannot have them from here."""
        outbox, index, run = self.outbox, self._operands[0] & COUNT, -(-length // wire.BUFFER_SIZE)
        if length > outbox.longest_frame:
            raise InvalidParam(f"a frame of {length} bytes is over the {outbox.longest_frame} that {self.peer} takes")
        if index % outbox.slots + run > outbox.slots:
            self.am_send(wire.SKIP_ID, b"", b"", None)  # on towards the next lap
        elif index + run > self._tail() + outbox.window:
            self._refuse(run)
        else:
            self._operands[1] = index + run
            return run
        return 0

    def _aim(self) -> _Place | None:
        """Set the swap to claim the slot at the head, and say where that is. None if it is not free."""
        self._operands[0] = index = self.outbox.words[HEAD_WORD]
        if index >= self._limit:  # as it is when ARMED
            index &= COUNT
            if index >= self._limit:
                self._limit = self._tail() + self.outbox.window
                if index >= self._limit:
                    return None
        self._operands[1] = index + 1
        return self._places[index & self._two_laps]

    def flush(self, completion: Completion) -> Status:
        """libucp moves its tail only twice a lap. So to libucp, as from it, a frame in the FIFO counts as flushed."""
        if self._refusing:
            return NO_RESOURCE
        next(self._fences)  # for the puts
        if self.line is None or (not self._flushes and self._confirms(self._sent)):
            return OK
        self._interface.wait_for(self)
        self._flushes.append((self._sent, completion))
        return INPROGRESS

    def close(self, farewell: tuple[int, bytes] | None = None) -> None:
        if self._owner is not None:
            self._owner, self._farewell = None, farewell
            self._flushes.clear()
            self._interface.wait_for(self)
            self._leave()

    def _tail(self) -> int:
        tail = self.outbox.words[TAIL_WORD]
        next(self._fences)
        return tail

    def _confirms(self, sent: int) -> bool:
        """Whether the reader has handled our frames that far. One that has dropped us moves its tail all the same."""
        if sent > self._confirmed:
            if self._tail() < sent or (self.line is not None and self.line.was_dropped()):
                return False
            self._confirmed = sent
        return True

    def _refuse(self, wanted: int = 1) -> Status:
        self._wanted = wanted
        self._interface.wait_for(self)
        self._refusing = True
        return NO_RESOURCE

    def _find_buffer(self, at: int, length: int) -> tuple[mmap.mmap, int] | None:
        """A free slot keeps its buffer until it is claimed. None if it has been by now, or the channel is lost."""
        outbox = self.outbox
        segment_id, _, start = _unpack_buffer(outbox.memory, at)
        try:
            segment = outbox.segments.get(segment_id) or outbox.attach_buffers(segment_id)
            if start + length <= len(segment):
                return segment, start
            error: UcpError = ProtocolError(f"the FIFO of {self.peer} is corrupt: a buffer is outside its segment")
        except Unreachable as reason:
            error = ConnectionReset(f"cannot write to {self.peer}: {reason}")
        if outbox.words[HEAD_WORD] & COUNT == self._operands[0] & COUNT:
            self.fail_soon(error)
        return None

    def _recover(self, place: _Place, claimed: bool) -> None:
        """An exception has cut a send short. Only a debugger, say, can raise one between the claim and the flags.

        The claim then gets an empty frame with id 0, which no protocol has: libucp warns and goes on, and pyucp
        drops this channel.
        """
        if claimed:
            memory, (at, _, _, start, flags) = self._memory, place
            run = self._operands[1] - (self._operands[0] & COUNT)
            memory[at + SLOT_SIZE : at + run * SLOT_SIZE : SLOT_SIZE] = _FILLER * (run - 1)
            memory[at + 1 : at + 4] = bytes(3)
            memory[start : at + INLINE_AT] = self._stamp
            next(self._fences)
            memory[at] = flags
        self._interface.ring(self.outbox.bell)

    # The peer's regions.

    def map(self, address: int, length: int, key: bytes) -> memoryview:
        if self.doomed:
            raise Unreachable(f"{self.peer} has gone")
        return self.outbox.regions.resolve(address, length, key)

    def unmap(self, key: bytes) -> None:
        with contextlib.suppress(AttributeError):  # a closed channel has let go of its outbox
            self.outbox.regions.forget(key)

    def put(self, payload: Payload, address: int, key: bytes, completion: Completion) -> Status:
        target = self.map(address, len(payload), key)
        next(self._fences)  # each operation follows the last, so a worker's fence has nothing to add
        target[:] = payload
        return OK

    def get(self, view: memoryview, address: int, key: bytes, completion: Completion) -> Status:
        source = self.map(address, len(view), key)
        next(self._fences)
        view[:] = source
        return OK

    def atomic(self, operation: str, size: int, value: int, compare: int, address: int, key: bytes) -> int:
        return atomics.apply(self.map(address, size, key), operation, value, compare)

    # Waiting for the reader. The interface calls these while the channel is in its list.

    def is_due(self) -> bool:
        """Whether `serve` has something to do."""
        tail = self.outbox.words[TAIL_WORD]
        if self._flushes and self._flushes[0][0] <= tail:
            return True
        if self._refusing:
            head = self.outbox.words[HEAD_WORD] & COUNT
            return not self.doomed and head + self._wanted <= tail + self.outbox.window
        return not self._flushes

    def serve(self) -> None:
        self.end_flushes()
        if self._owner is None:
            self._leave()
            return
        if self._refusing and self.is_due():
            try:
                self._refusing = False
                self._owner.on_room()
            except BaseException as exception:
                self.fail_soon(interruption(exception))  # or what is queued above would never hear of room
                raise
        if not (self._refusing or self._flushes):
            self._interface.stop_waiting_for(self)

    def end_flushes(self) -> None:
        while self._flushes and self._confirms(self._flushes[0][0]):
            try:
                self._flushes.popleft()[1]()
            except BaseException as exception:
                self.fail_soon(interruption(exception))
                raise

    def ask_to_be_woken(self) -> bool:
        """False if the reader cannot be asked, as libucp cannot."""
        if self.line is not None and not self._pinged:
            self.line.say(wire.PING)
            self._pinged = True
        return self.line is not None

    def _on_pong(self) -> None:
        self._pinged = False

    def _leave(self) -> None:
        """The owner has closed the channel. It lasts until its farewell has found room."""
        self._refusing = False
        if self.doomed or self._farewell is None or self.am_send(*self._farewell, b"", None) is OK:
            self.release()

    # The end.

    def _on_line_end(self) -> None:
        assert self.line is not None
        self.fail_soon(self.line.loss(self.peer))

    def fail_soon(self, error: UcpError) -> None:
        """Take no more frames, and tell the owner once what the peer sent before it went has been handled."""
        self.answers.inbox.when_read(lambda: self.fail(error))
        self.doomed = self._refusing = True

    def fail(self, error: UcpError) -> None:
        self.end_flushes()
        owner = self._owner
        self.doomed = True
        if owner is not None:
            owner.fail(error)
        self.release()

    def release(self) -> None:
        """Let go of the peer's memory, which would otherwise outlive it."""
        self._owner = self._farewell = None
        self.doomed = self._refusing = True
        self._flushes.clear()
        if self.line is not None:
            self.line.say(wire.GOODBYE if self._interface.closed else wire.FIN)
            self.line.close()
        self._interface.forget(self)
        for holder in "_memory", "_halves", "_swaps", "outbox":
            vars(self).pop(holder, None)
