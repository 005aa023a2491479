"""How well a pair would do each job: the time for a typical operation, by libucp's formulas (`wireup/select.c`)."""

from collections.abc import Callable, Iterable
from typing import Final

import attrs

from pyucp.transports.base import Device
from pyucp.wireup.pairs import Pair

_TOLERANCE: Final = 1e-6
_SMALL_ACCESS: Final = 4096
_BULK_ACCESS: Final = 256 * 1024
_REGISTRATION: Final = 50e-9


@attrs.frozen(eq=False)
class Scored:
    """A pair, with the figures that the cost profile gives our side of it."""

    pair: Pair
    local: Device

    @property
    def latency(self) -> float:
        return (self.local.latency + self.pair.entry.latency) / 2

    @property
    def bandwidth(self) -> float:
        return min(self.local.bandwidth, self.pair.entry.bandwidth)

    def amo_time(self) -> float:
        return self.latency + self.local.overhead

    def am_time(self) -> float:
        return self.amo_time() + self.pair.entry.overhead

    def rma_time(self) -> float:
        return self.amo_time() + _SMALL_ACCESS / self.bandwidth

    def rma_bw_time(self) -> float:
        return self.amo_time() + _BULK_ACCESS / self._bulk_bandwidth() + _REGISTRATION

    def am_bw_time(self) -> float:
        """For each byte of a full frame."""
        frame = min(self.local.max_bcopy, self.pair.entry.segment_size or self.local.max_bcopy)
        return 1 / self._bulk_bandwidth() + self.am_time() / frame

    def _bulk_bandwidth(self) -> float:
        # A little of the faster side counts too, which settles ties between pairs with the same bottleneck.
        return self.bandwidth + 1e-3 * (self.local.bandwidth + self.pair.entry.bandwidth)


Time = Callable[[Scored], float]


def is_faster(one: Scored, other: Scored, time: Time) -> bool:
    return time(other) - time(one) > _TOLERANCE * (time(one) + time(other))


def fastest(candidates: Iterable[Scored], time: Time) -> Scored | None:
    """The least time; then the higher bandwidth; then the higher priority; then the first."""
    best = None
    for each in candidates:
        tied = best is not None and not is_faster(best, each, time)
        if best is None or is_faster(each, best, time) or (tied and _tie_breakers(each) > _tie_breakers(best)):
            best = each
    return best


def _tie_breakers(scored: Scored) -> tuple[float, int]:
    return scored.bandwidth, scored.local.priority + scored.pair.entry.priority
