"""The reading end of a FIFO, which has many writers and one reader.

A worker has two FIFOs, one for pyucp peers and one for libucp peers, so that neither kind can hold up the other. This
class reads the first as it stands, and `libucp_inbox.py` adds what the second needs.

The reader does not go by the OWNER bit, whose meaning depends on the slot count that the writer assumes. It marks each
slot EMPTY as it reads it.
"""

import os
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final, Protocol

from pyucp.base.errors import ProtocolError
from pyucp.drivers.driver import Driver
from pyucp.transports.base import AM_ID_COUNT, Handler, Origin
from pyucp.transports.posix import wire
from pyucp.transports.posix.atomics import HeadSwap, fences
from pyucp.transports.posix.segments import Segment
from pyucp.transports.posix.wire import (
    ARMED,
    BUFFER_SIZE,
    COUNT,
    EMPTY,
    HEAD_WORD,
    INLINE,
    INLINE_AT,
    MAX_INLINE,
    OWNER,
    SLOT_SIZE,
    SLOTS_AT,
    STAMPED,
    TAIL_WORD,
)

_KNOWN_FLAGS: Final = OWNER | INLINE | STAMPED
_MOST_INLINE: Final = [MAX_INLINE if flags & INLINE and flags <= _KNOWN_FLAGS else -1 for flags in range(256)]
_PATIENCE: Final = range(160)  # looks at a claimed slot: a few microseconds, which is what a pyucp writer needs
_FIRST_NAP: Final = 1e-3  # seconds
_LONGEST_NAP: Final = 0.02

_unpack_slot: Final = wire.SLOT.unpack_from


def nap_after(waited: float) -> float:
    """How long to sleep, where nothing will end the sleep, having waited so long already."""
    return min(max(waited / 4, _FIRST_NAP), _LONGEST_NAP)


def stir() -> None:
    """A callback for the driver where all that is wanted is a round."""


class Source(Origin, Protocol):
    """A writer, or all those that cannot be told apart."""

    handlers: Sequence[Handler]


class Writers(Protocol):
    """Knows who writes to a FIFO, and decides what their faults cost."""

    def __getitem__(self, stamp: int, /) -> Source:
        """Zero stands for the frames that have no stamp."""

    def on_exception(self, source: Source, exception: BaseException, /) -> None:
        """A handler has raised it, so the frame is lost."""

    def on_corrupt(self, source: Source, flaw: str, /) -> None: ...

    def on_stall(self, index: int, /) -> None:
        """That frame has been claimed and unwritten for too long. Told again while this lasts."""

    def on_ruin(self, flaw: str, /) -> None:
        """The FIFO cannot be read any further."""


class Inbox:
    def __init__(
        self, segment: Segment, slots: int, bell: socket.socket, driver: Driver, writers: Writers, stall_timeout: float
    ) -> None:
        self.capacity = slots
        self.segment_id = segment.id
        self._driver = driver
        self._writers = writers
        self._stall_timeout = stall_timeout
        self._segment = segment
        self._view = memoryview(segment.memory)
        self._buffers = self._view[wire.buffers_at(slots) :]
        self._words = self._view[:SLOTS_AT].cast("Q")
        self._swap = HeadSwap(self._words)
        self._fences = fences()
        self._slots = slots  # as the last writer assumed
        self._tail_mask = -1  # rounds the tail down to what writers may be shown
        self._read = 0
        self._idle_head = 0  # the head at which there is nothing to do
        self._missed = -1  # the last frame that was claimed and not yet written when it was looked for
        self._waiting_since = 0.0  # for that frame
        self._nap_ends = 0.0
        self._afterwards: deque[tuple[int, Callable[[], object]]] = deque()
        self._paused = False
        self._paused_at = 0  # where the tail stays during a pause
        self._due = 0  # frames below this are read even during a pause, since a writer's end waits for them
        self._after_pause: list[Callable[[], object]] = []
        self._reading = True
        self._lay_out(bell)
        self._remove_poller = driver.add_poller(self.poll, self.arm)

    def _lay_out(self, bell: socket.socket) -> None:
        view, name, start = self._view, bell.getsockname(), wire.buffers_at(self.capacity)
        wire.CONTROL.pack_into(view, 0, 2 + len(name), bell.family, name, os.getpid())
        for slot, at in enumerate(wire.slot_offsets(self.capacity)):
            wire.BUFFER.pack_into(view, at, wire.alias(self.segment_id), len(view), start + slot * BUFFER_SIZE)
            view[at] = EMPTY

    @property
    def claimed(self) -> int:
        return self._words[HEAD_WORD] & COUNT

    @property
    def handled(self) -> int:
        return self._read

    def poll(self) -> int:
        """Handle the frames at hand. Ctrl-C outside a handler loses nothing: the next call goes on from there."""
        stop = self._words[HEAD_WORD]
        if stop == self._idle_head:
            return 0
        if stop >= ARMED:
            stop -= ARMED
        view, words = self._view, self._words
        read = first = self._read
        while read < stop:
            if self._paused and read >= self._due:
                break
            slots = self._slots
            slot = read % slots
            at = SLOTS_AT + slot * SLOT_SIZE
            inline_at, furthest, following = at + INLINE_AT, read + slots, read + 1
            for _ in _PATIENCE:
                if view[at] != EMPTY:
                    break
            else:
                furthest = -1
            for _ in self._fences:
                break
            if words[HEAD_WORD] > furthest:
                if self._search(read):
                    continue
                break
            flags, am_id, length, stamp = _unpack_slot(view, at)
            source = self._writers[stamp if flags & STAMPED else 0]
            if length <= _MOST_INLINE[flags]:
                frame = view[inline_at : inline_at + length]
            elif flags & INLINE or flags > _KNOWN_FLAGS:
                frame = None
            else:
                frame = self._buffers[slot * BUFFER_SIZE : slot * BUFFER_SIZE + length]
            try:
                view[at] = EMPTY
                self._read = read = following
                if frame is not None and am_id < AM_ID_COUNT:
                    source.handlers[am_id](frame, source)
                elif flags == wire.LONG and am_id < AM_ID_COUNT:
                    source.handlers[am_id](self._long_frame(slot, inline_at), source)
                elif flags != wire.FILLER and am_id != wire.SKIP_ID:
                    self._writers.on_corrupt(source, f"a slot has flags {flags:#x}, id {am_id} and length {length}")
            except BaseException as exception:
                self._writers.on_exception(source, exception)
                if not isinstance(exception, ProtocolError):
                    raise
        for _ in self._fences:
            break
        if self._paused:
            words[TAIL_WORD] = self._paused_at & self._tail_mask
            return read - first + self._tidy_up(max(read, min(stop, self._due)))
        words[TAIL_WORD] = read & self._tail_mask
        if read != stop or self._afterwards:
            return read - first + self._tidy_up(stop)
        self._idle_head = read
        return read - first

    def arm(self) -> bool:
        head, read = self._words[HEAD_WORD], self._read
        if self._paused:  # no writer need ring, since `resume` starts a round
            if self._words[TAIL_WORD] != self._paused_at & self._tail_mask:
                return False
            if self._afterwards and self._afterwards[0][0] <= read:
                return False
            return read >= self._due or self._nap()
        if head & COUNT != read:
            return self._nap()
        if self._afterwards or self._words[TAIL_WORD] != read & self._tail_mask:
            return False
        operands = self._swap.operands
        operands[0], operands[1] = head, head | ARMED
        if head & ARMED or next(self._swap.attempts):
            self._idle_head = head | ARMED
            return True
        return False

    def when_read(self, callback: Callable[[], object]) -> None:
        """Call back, from a poll, once all that has been claimed so far is handled. Again, if that is interrupted.

        Those frames are read even during a pause, so that a pause does not hide the end of a peer.
        """
        self._due = self.claimed
        self._plan(callback)

    def when_freed(self, callback: Callable[[], object]) -> None:
        """Call back once the tail has passed all that has been claimed so far, which a pause puts off."""
        if self._paused:
            self._after_pause.append(callback)
        else:
            self._plan(callback)

    def pause(self) -> None:
        """Stop reading, and keep the tail where it is. Every writer then waits once the FIFO is full."""
        if not self._paused:
            self._paused_at, self._paused = self._read, True

    def resume(self) -> None:
        if self._paused and self._reading:
            self._driver.call_soon(stir)
            self._idle_head = self._missed = -1
            for callback in self._after_pause:
                self._plan(callback)
            self._paused, self._after_pause = False, []

    def _plan(self, callback: Callable[[], object]) -> None:
        if self._reading:
            self._idle_head = -1
            self._afterwards.append((self.claimed, callback))
            self._driver.call_soon(stir)

    def skip(self) -> None:
        """Give up on the frame that is waited for."""
        self._read += 1

    def show_proof(self, proof: bytes) -> None:
        self._view[wire.PROOF] = proof

    def close(self) -> None:
        if not self._reading:
            return
        self._remove_poller()
        self._afterwards.clear()
        self._after_pause.clear()
        self._segment.withdraw()
        # A closed worker that is still referred to then holds no memory and no descriptor.
        self._view = self._buffers = memoryview(bytearray(SLOTS_AT))
        self._words = self._view.cast("Q")
        self._reading = False  # last, so that a second call finishes one that Ctrl-C has cut short
        del self._segment, self._swap

    def _long_frame(self, slot: int, inline_at: int) -> memoryview:
        start, (length,) = slot * BUFFER_SIZE, wire.LONG_LENGTH.unpack_from(self._view, inline_at)
        if length > min(wire.LONG_FRAME, len(self._buffers) - start):
            raise ProtocolError(f"a long frame in slot {slot} of the FIFO has {length} bytes")
        return self._buffers[start : start + length]

    def _search(self, index: int) -> bool:
        """Whether the frame has been written by now."""
        if self._view[SLOTS_AT + index % self._slots * SLOT_SIZE] == EMPTY:
            return False
        return self._words[HEAD_WORD] <= index + self._slots

    def _tidy_up(self, stop: int) -> int:
        """What a poll seldom has to do. Says how much that was."""
        count, afterwards = 0, self._afterwards
        while afterwards and afterwards[0][0] <= self._read:
            afterwards[0][1]()
            afterwards.popleft()
            count += 1
        read = self._read
        if read == stop:
            return count
        if not read < stop <= read + self.capacity:
            self._writers.on_ruin(f"its head is at {stop} with {read} frames read")
        elif self._missed != read:
            self._missed, self._waiting_since = read, self._driver.now()
        elif self._driver.now() - self._waiting_since >= self._stall_timeout:
            self._waiting_since = self._driver.now()
            self._writers.on_stall(read)
        else:
            return count
        return count + 1

    def _nap(self) -> bool:
        """A writer that has claimed its slot will not ring, so look again after a while, and then less often."""
        if self._missed != self._read or self._search(self._read):
            return False
        now = self._driver.now()
        if now >= self._nap_ends:
            self._nap_ends = now + nap_after(now - self._waiting_since)
            self._driver.call_at(self._nap_ends, stir)
        return True
