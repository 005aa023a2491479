"""Puts one direction of a TCP connection back in order. Each byte is passed on once, or reported as lost."""

import heapq
from typing import Final, Protocol

_HALF: Final = 1 << 31
_MASK: Final = (1 << 32) - 1
# A held segment is counted as this many bytes more than its data, so that empty ones count towards the limit.
_BOOKKEEPING: Final = 200


class Consumer(Protocol):
    """What a `Stream` passes its bytes to."""

    def feed(self, time: float, data: bytes) -> None:
        """Take the next bytes."""

    def lose(self, time: float, count: int) -> None:
        """Note that the next `count` bytes were sent, but are not in the capture."""

    def hang_up(self, time: float) -> None:
        """Note that the sender has closed its direction."""


class Stream:
    """Reassembles TCP segments, which may be repeated, overlapping or out of order."""

    def __init__(self, consumer: Consumer, first_sequence: int) -> None:
        self.first_sequence = first_sequence
        self.held_bytes = 0
        self._consumer = consumer
        self._position = 0  # This counts the bytes passed on or lost. Unlike a sequence number, it does not wrap.
        # This is a heap of the segments that wait behind a gap.
        self._held: list[tuple[int, bool, float, bytes, int]] = []
        self._ended = False

    def add(self, time: float, sequence: int, data: bytes, length: int, last: bool) -> None:
        """Take a segment. `length` is its size as sent, of which `data` was captured, and `last` is its FIN flag."""
        # Sequence numbers wrap at 32 bits, so the distance is taken as a signed 32-bit number.
        ahead = ((sequence - self.first_sequence - self._position + _HALF) & _MASK) - _HALF
        if ahead > 0:
            heapq.heappush(self._held, (self._position + ahead, last, time, data, length))
            self.held_bytes += len(data) + _BOOKKEEPING
            return
        self._deliver(time, -ahead, data, length, last)
        if self._held:
            self._release(time)

    def give_up_hole(self) -> None:
        """Stop waiting for the first bytes that are missing: report them as lost, and pass on what follows."""
        start, _, time, _, _ = self._held[0]
        if not self._ended:
            self._consumer.lose(time, start - self._position)
        self._position = start
        self._release(time)

    def _release(self, now: float) -> None:
        """Pass on the held segments that no longer have a gap before them."""
        while self._held and self._held[0][0] <= self._position:
            start, last, time, data, length = heapq.heappop(self._held)
            self.held_bytes -= len(data) + _BOOKKEEPING
            now = max(now, time)
            self._deliver(now, self._position - start, data, length, last)

    def _deliver(self, time: float, repeated: int, data: bytes, length: int, last: bool) -> None:
        """Pass on a segment, except for its first `repeated` bytes, which have been passed on already."""
        if self._ended:
            return
        if length > repeated:
            self._position += length - repeated
            if len(data) > repeated:
                self._consumer.feed(time, data[repeated:])
            if length > len(data):
                self._consumer.lose(time, length - max(repeated, len(data)))
        if last:
            self._ended = True
            self._consumer.hang_up(time)
