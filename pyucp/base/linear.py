"""Straight lines, in which every cost is stated: seconds as a function of message size."""

import math
from collections.abc import Iterator, Sequence

import attrs


@attrs.frozen
class Linear:
    """The line `constant + slope * size` (`ucs_linear_func_t`)."""

    constant: float = 0.0
    slope: float = 0.0

    def __call__(self, size: float) -> float:
        return self.constant + self.slope * size

    def __add__(self, other: "Linear") -> "Linear":
        return Linear(self.constant + other.constant, self.slope + other.slope)

    def __mul__(self, factor: float) -> "Linear":
        return Linear(self.constant * factor, self.slope * factor)

    def crossing(self, other: "Linear") -> float:
        """The size at which the two are equal; infinite for parallel lines."""
        if self.slope == other.slope:
            return math.inf
        return (other.constant - self.constant) / (self.slope - other.slope)


def lower_envelope(lines: Sequence[Linear], first: int, last: int) -> Iterator[tuple[int, int]]:
    """Cut the sizes `first..last` into runs, as (last size of the run, index of its cheapest line).

    Ties, sampling and rounding are libucp's (`proto_init.c`), so that its tables come out to the byte.
    """
    pool = list(range(len(lines)))
    while first <= last:
        # The sample is half a byte on, so that lines which cross exactly at `first` are told apart by what follows.
        sample = first + 0.5 if first < last else first
        best = min(pool, key=lambda index: lines[index](sample))
        pool.remove(best)
        crossings = (lines[best].crossing(lines[index]) for index in pool)
        nearest = min((size for size in crossings if sample < size < last), default=None)
        end = last if nearest is None else min(last, math.floor(nearest + 0.5))
        yield end, best
        first = end + 1
