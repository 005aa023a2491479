"""One direction of a TCP connection, put back in order: each byte is handed on once, or reported as lost."""

import heapq
from typing import Final, Protocol

_HALF: Final = 1 << 31
_MASK: Final = (1 << 32) - 1
_BOOKKEEPING: Final = 200  # bytes that it costs to hold a segment


class Consumer(Protocol):
    def feed(self, time: float, data: bytes) -> None: ...

    def lose(self, time: float, count: int) -> None:
        """So many bytes were sent next, and are not in the capture."""

    def hang_up(self, time: float) -> None: ...


class Stream:
    def __init__(self, consumer: Consumer, first_sequence: int) -> None:
        self.first_sequence = first_sequence
        self.held_bytes = 0
        self._consumer = consumer
        self._position = 0
        self._held: list[tuple[int, bool, float, bytes, int]] = []  # a heap of the segments beyond a hole
        self._ended = False

    def add(self, time: float, sequence: int, data: bytes, length: int, last: bool) -> None:
        ahead = ((sequence - self.first_sequence - self._position + _HALF) & _MASK) - _HALF
        if ahead > 0:
            heapq.heappush(self._held, (self._position + ahead, last, time, data, length))
            self.held_bytes += len(data) + _BOOKKEEPING
            return
        self._deliver(time, -ahead, data, length, last)
        if self._held:
            self._release(time)

    def give_up_hole(self) -> None:
        """Stop waiting for the first bytes that are missing."""
        start, _, time, _, _ = self._held[0]
        if not self._ended:
            self._consumer.lose(time, start - self._position)
        self._position = start
        self._release(time)

    def _release(self, now: float) -> None:
        while self._held and self._held[0][0] <= self._position:
            start, last, time, data, length = heapq.heappop(self._held)
            self.held_bytes -= len(data) + _BOOKKEEPING
            now = max(now, time)
            self._deliver(now, self._position - start, data, length, last)

    def _deliver(self, time: float, repeated: int, data: bytes, length: int, last: bool) -> None:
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
