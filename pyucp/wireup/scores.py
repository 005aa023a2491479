"""The scores by which lanes are chosen: the time for a typical operation, by libucp's formulas (`wireup/select.c`).

Each job of a lane has its own formula, in seconds, and the least time wins. The figures for the peer's side come from
its address. These times only rank pairs; protocol selection has its own estimates.
"""

from collections.abc import Callable, Iterable
from typing import Final

import attrs

from pyucp.transports.base import Device
from pyucp.wireup.pairs import Pair

_TOLERANCE: Final = 1e-6  # Two times that differ by less than this fraction count as equal.
_SMALL_ACCESS: Final = 4096  # A lane for put and get is scored on an access of so many bytes.
_BULK_ACCESS: Final = 256 * 1024  # A lane for rendezvous data is scored on a transfer of so many bytes.
_REGISTRATION: Final = 50e-9  # Registering the memory of such a transfer is taken to cost so many seconds.


@attrs.frozen(eq=False)
class Scored:
    """A pair that can be scored. `local` is our device, with the figures that the cost profile gives it."""

    pair: Pair
    local: Device

    @property
    def latency(self) -> float:
        return (self.local.latency + self.pair.entry.latency) / 2

    @property
    def bandwidth(self) -> float:
        return min(self.local.bandwidth, self.pair.entry.bandwidth)

    def amo_time(self) -> float:
        """Estimate an atomic operation, which costs the latency and our own overhead."""
        return self.latency + self.local.overhead

    def am_time(self) -> float:
        """Estimate a small frame, which also costs the overhead of the peer that handles it."""
        return self.amo_time() + self.pair.entry.overhead

    def rma_time(self) -> float:
        """Estimate a small put or get."""
        return self.amo_time() + _SMALL_ACCESS / self.bandwidth

    def rma_bw_time(self) -> float:
        """Estimate a bulk put or get, such as that of a rendezvous."""
        return self.amo_time() + _BULK_ACCESS / self._bulk_bandwidth() + _REGISTRATION

    def am_bw_time(self) -> float:
        """Estimate the time for each byte of a message that is sent as full frames."""
        frame = min(self.local.max_bcopy, self.pair.entry.segment_size or self.local.max_bcopy)
        return 1 / self._bulk_bandwidth() + self.am_time() / frame

    def _bulk_bandwidth(self) -> float:
        """Give the slower side's bandwidth, plus a little of both, to break ties between pairs with one bottleneck."""
        return self.bandwidth + 1e-3 * (self.local.bandwidth + self.pair.entry.bandwidth)


Time = Callable[[Scored], float]


def is_faster(one: Scored, other: Scored, time: Time) -> bool:
    """Say whether `one` beats `other` by more than the tolerance."""
    return time(other) - time(one) > _TOLERANCE * (time(one) + time(other))


def fastest(candidates: Iterable[Scored], time: Time) -> Scored | None:
    """Give the candidate with the least time. A tie goes to the higher bandwidth, then priority, then to the first."""
    best = None
    for each in candidates:
        tied = best is not None and not is_faster(best, each, time)
        if best is None or is_faster(each, best, time) or (tied and _tie_breakers(each) > _tie_breakers(best)):
            best = each
    return best


def _tie_breakers(scored: Scored) -> tuple[float, int]:
    return scored.bandwidth, scored.local.priority + scored.pair.entry.priority
