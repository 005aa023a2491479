"""Reads a FIFO, which has many writers and one reader (`mm_iface.c`).

A worker has two FIFOs. `ReceiveFifo` reads the one for pyucp peers, and `libucp_fifo.py` adds what the other needs.

libucp's reader tells a new frame from an old one by the OWNER bit, whose meaning depends on the slot count that the
writer assumes. This reader marks each slot EMPTY as it reads it, and so can serve writers that assume different counts.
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
from pyucp.transports.posix.atomics import HeadSwap, fifo_fences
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
# For each value of the flags, this gives the longest valid inline frame, or -1. So one look-up checks flags and length.
_MOST_INLINE: Final = [MAX_INLINE if flags & INLINE and flags <= _KNOWN_FLAGS else -1 for flags in range(256)]
_SPINS: Final = range(160)  # So many looks at a claimed slot take a few microseconds, which a pyucp writer needs.
_FIRST_BACKOFF: Final = 1e-3  # Both limits are in seconds.
_LONGEST_BACKOFF: Final = 0.02

_unpack_slot: Final = wire.SLOT.unpack_from


def backoff_after(waited: float) -> float:
    """Give the time to sleep when no peer will end the sleep. It grows with the time already `waited`."""
    return min(max(waited / 4, _FIRST_BACKOFF), _LONGEST_BACKOFF)


def start_round() -> None:
    """Do nothing. Scheduling this callback makes a sleeping driver run a round, and arm its pollers again."""


class Source(Origin, Protocol):
    """The origin of a frame: one writer, or all the writers that cannot be told apart."""

    handlers: Sequence[Handler]


class Writers(Protocol):
    """The table that knows who writes to a FIFO, and decides what their faults cost. `writers.py` implements it."""

    def __getitem__(self, stamp: int, /) -> Source:
        """Give the writer that has this stamp. Zero stands for the frames that have none."""

    def on_exception(self, source: Source, exception: BaseException, /) -> None:
        """Deal with an exception from the handler of a frame, which is therefore lost."""

    def on_corrupt(self, source: Source, flaw: str, /) -> None:
        """Deal with a slot whose flags, id or length are impossible."""

    def on_stall(self, index: int, /) -> None:
        """Deal with a frame that has been claimed and unwritten for too long. This is repeated while that lasts."""

    def on_fatal(self, flaw: str, /) -> None:
        """Deal with a FIFO that cannot be read any further."""


class ReceiveFifo:
    """The reading end of a FIFO, which the driver polls in every round.

    Frames are numbered from 0 for ever. The head counts those that writers have claimed, `_read` those that have been
    handled, and the tail those whose slots writers may use again.
    """

    def __init__(
        self,
        segment: Segment,
        slots: int,
        signal_socket: socket.socket,
        driver: Driver,
        writers: Writers,
        stall_timeout: float,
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
        self._fences = fifo_fences()
        self._slots = slots  # This is the slot count that the last writer assumed.
        self._tail_mask = -1  # This mask rounds the tail down to what writers may be shown.
        self._read = 0
        self._idle_head = 0  # A poll has nothing to do while the head has this value. -1 forces a full poll.
        self._missed = -1  # This is the last frame that was found claimed and not yet written.
        self._waiting_since = 0.0  # The wait for the missed frame began at this time.
        self._backoff_ends = 0.0
        # Each waits for `_read` to reach its number.
        self._callbacks: deque[tuple[int, Callable[[], object]]] = deque()
        self._paused = False
        self._paused_at = 0  # The tail stays here during a pause.
        self._due = 0  # Earlier frames are read even during a pause, since the end of a writer waits for them.
        self._after_pause: list[Callable[[], object]] = []
        self._reading = True
        self._lay_out(signal_socket)
        self._remove_poller = driver.add_poller(self.poll, self.arm)

    def _lay_out(self, signal_socket: socket.socket) -> None:
        """Write what a writer needs into a new FIFO: where to signal the reader, and where each slot's buffer is."""
        view, name, start = self._view, signal_socket.getsockname(), wire.buffers_at(self.capacity)
        wire.CONTROL.pack_into(view, 0, 2 + len(name), signal_socket.family, name, os.getpid())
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
        """Hand up the frames that have been written, move the tail past them, and say how much was done.

        A frame is lent to its handler where it lies in shared memory, so the tail moves only afterwards.
        """
        stop = self._words[HEAD_WORD]
        if stop == self._idle_head:
            return 0
        if stop >= ARMED:
            stop -= ARMED
        view, words = self._view, self._words
        read = first = self._read
        while read < stop and not (self._paused and read >= self._due):
            slots = self._slots
            slot = read % slots
            at = SLOTS_AT + slot * SLOT_SIZE
            inline_at = at + INLINE_AT
            written = view[at] != EMPTY or self._spin_on(at)
            for _ in self._fences:
                break
            # A head that is over a lap ahead means that some writer assumes more slots than `_slots`.
            if not written or words[HEAD_WORD] > read + slots:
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
                self._read = read = read + 1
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
            return read - first + self._finish_poll(max(read, min(stop, self._due)))
        words[TAIL_WORD] = read & self._tail_mask
        if read != stop or self._callbacks:
            return read - first + self._finish_poll(stop)
        self._idle_head = read
        return read - first

    def arm(self) -> bool:
        """Ask the next writer for a signal, by setting ARMED in the head. Gives False if a poll has work to do."""
        head, read = self._words[HEAD_WORD], self._read
        if self._paused:  # No writer need signal, since `resume` starts a round.
            if self._words[TAIL_WORD] != self._paused_at & self._tail_mask:
                return False
            if self._callbacks and self._callbacks[0][0] <= read:
                return False
            return read >= self._due or self._back_off()
        if head & COUNT != read:
            return self._back_off()
        if self._callbacks or self._words[TAIL_WORD] != read & self._tail_mask:
            return False
        operands = self._swap.operands
        operands[0], operands[1] = head, head | ARMED
        if head & ARMED or next(self._swap.attempts):
            self._idle_head = head | ARMED
            return True
        return False

    def when_read(self, callback: Callable[[], object]) -> None:
        """Call back from a poll, once every frame that has been claimed so far is handled.

        Those frames are read even during a pause, so that a pause does not hide the end of a peer. A callback that
        raises is called again by the next poll.
        """
        self._due = self.claimed
        self._queue_callback(callback)

    def when_freed(self, callback: Callable[[], object]) -> None:
        """Call back once the tail has passed all that has been claimed so far, which a pause puts off."""
        if self._paused:
            self._after_pause.append(callback)
        else:
            self._queue_callback(callback)

    def pause(self) -> None:
        """Stop reading, and keep the tail where it is. Every writer then waits once the FIFO is full."""
        if not self._paused:
            self._paused_at, self._paused = self._read, True

    def resume(self) -> None:
        """End a pause. The frames that wait are read in the next round."""
        if self._paused and self._reading:
            self._driver.call_soon(start_round)
            self._idle_head = self._missed = -1
            for callback in self._after_pause:
                self._queue_callback(callback)
            self._paused, self._after_pause = False, []

    def _queue_callback(self, callback: Callable[[], object]) -> None:
        """Have a poll call back once `_read` has reached the present head, even if no new frame comes."""
        if self._reading:
            self._idle_head = -1
            self._callbacks.append((self.claimed, callback))
            self._driver.call_soon(start_round)

    def skip(self) -> None:
        """Pass over the next frame, whose writer will never finish it."""
        self._read += 1

    def show_proof(self, proof: bytes) -> None:
        self._view[wire.PROOF] = proof

    def close(self) -> None:
        """Stop polling, and withdraw the segment so that no new peer can map it."""
        if not self._reading:
            return
        self._remove_poller()
        self._callbacks.clear()
        self._after_pause.clear()
        self._segment.withdraw()
        # The views are replaced so that a closed worker which is still referred to holds no memory and no descriptor.
        self._view = self._buffers = memoryview(bytearray(SLOTS_AT))
        self._words = self._view.cast("Q")
        self._reading = False
        del self._segment, self._swap

    def _spin_on(self, at: int) -> bool:
        """Wait a few microseconds for a claimed slot to be published, and say whether it was."""
        view = self._view
        for _ in _SPINS:  # noqa: SIM110 (a generator would notice the frame later)
            if view[at] != EMPTY:
                return True
        return False

    def _long_frame(self, slot: int, inline_at: int) -> memoryview:
        """View a frame that spans the buffers of several slots, after checking the length that it states."""
        start, (length,) = slot * BUFFER_SIZE, wire.LONG_LENGTH.unpack_from(self._view, inline_at)
        if length > min(wire.LONG_FRAME, len(self._buffers) - start):
            raise ProtocolError(f"a long frame in slot {slot} of the FIFO has {length} bytes")
        return self._buffers[start : start + length]

    def _search(self, index: int) -> bool:
        """Say whether frame `index` has been written by now."""
        if self._view[SLOTS_AT + index % self._slots * SLOT_SIZE] == EMPTY:
            return False
        return self._words[HEAD_WORD] <= index + self._slots

    def _finish_poll(self, stop: int) -> int:
        """Do the rare work of a poll: run the callbacks that are due, and time a frame that holds up the reader.

        `stop` is how far the poll meant to read. The result counts what was done.
        """
        count, callbacks = 0, self._callbacks
        while callbacks and callbacks[0][0] <= self._read:
            callbacks[0][1]()
            callbacks.popleft()
            count += 1
        read = self._read
        if read == stop:
            return count
        if not read < stop <= read + self.capacity:
            self._writers.on_fatal(f"its head is at {stop} with {read} frames read")
        elif self._missed != read:
            self._missed, self._waiting_since = read, self._driver.now()
        elif self._driver.now() - self._waiting_since >= self._stall_timeout:
            self._waiting_since = self._driver.now()
            self._writers.on_stall(read)
        else:
            return count
        return count + 1

    def _back_off(self) -> bool:
        """Set a timer to look at a claimed slot again, since its writer will not signal. Says whether to sleep."""
        if self._missed != self._read or self._search(self._read):
            return False
        now = self._driver.now()
        if now >= self._backoff_ends:
            self._backoff_ends = now + backoff_after(now - self._waiting_since)
            self._driver.call_at(self._backoff_ends, start_round)
        return True
