"""Measures the figures of a run, defined as `ucx_perftest` defines them."""

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Final

import attrs
import numpy as np

# The percentile is taken over this many of the latest iterations.
RECENT: Final = 2048
# The listener is called at most once in this many seconds.
UPDATE_INTERVAL: Final = 0.1
MIB: Final = 1 << 20


@attrs.frozen
class Figures:
    """One row of the table. An "average" covers the time since the row before, and an "overall" the whole run."""

    iterations: int
    percentile_us: float
    average_us: float
    overall_us: float
    average_mib_per_s: float
    overall_mib_per_s: float
    average_msg_per_s: float
    overall_msg_per_s: float


class Meter:
    """Times the iterations of one run."""

    def __init__(
        self, size: int, legs: int, percentile: float, listener: Callable[["Meter"], None] | None = None
    ) -> None:
        self.size = size
        self.legs = legs  # An iteration has this many messages: two for a round trip, and otherwise one.
        self.percentile = percentile
        self.listener = listener
        self.iterations = 0
        self.started = self.now = self.row_time = perf_counter()
        self._row_iterations = 0
        self._next_update = self.started + UPDATE_INTERVAL
        self._recent: deque[float] = deque(maxlen=RECENT)

    def tick(self, iterations: int = 1, /) -> None:
        """Record that this many iterations have just ended."""
        now = perf_counter()
        self._recent.append((now - self.now) / iterations)
        self.now = now
        self.iterations += iterations
        if now >= self._next_update and self.listener is not None:
            self._next_update = now + UPDATE_INTERVAL
            self.listener(self)

    def stop(self) -> None:
        """End the run, so that the time which the last messages took to complete is counted."""
        self.now = perf_counter()

    def take_row(self) -> Figures:
        """Return the figures so far, with times for each message, and start the interval of the next row."""
        average = (self.now - self.row_time) / (self.iterations - self._row_iterations) / self.legs
        overall = (self.now - self.started) / self.iterations / self.legs
        self.row_time, self._row_iterations = self.now, self.iterations
        return Figures(
            iterations=self.iterations,
            percentile_us=float(np.percentile(self._recent, self.percentile)) / self.legs * 1e6,
            average_us=average * 1e6,
            overall_us=overall * 1e6,
            average_mib_per_s=self.size / average / MIB,
            overall_mib_per_s=self.size / overall / MIB,
            average_msg_per_s=1 / average,
            overall_msg_per_s=1 / overall,
        )
