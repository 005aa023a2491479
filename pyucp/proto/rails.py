"""Spreads one message over several lanes, which UCX then calls rails (`proto_multi.c`).

Each rail gets a share in proportion to its bandwidth, so that all finish together. One fragment on each rail makes a
*round*, and a long message takes as many rounds as it needs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Final, Self

import attrs

from pyucp.config.syntax import INF
from pyucp.proto.lane import LaneConfig
from pyucp.proto.protocol import Query, Unfit
from pyucp.transports.base import Device

_WHOLE: Final = 1 << 16  # The weights add up to this, but for rounding.
_SMALLEST_CHUNK: Final = 64


@attrs.frozen
class Rail:
    """One lane's part in carrying a message."""

    lane: int  # This is the lane's number on the link.
    config: LaneConfig
    weight: int  # This is the lane's share of the total bandwidth, out of `_WHOLE`.
    smallest: int  # No fragment is shorter than this, except the one that ends a message.
    largest: int  # No fragment is longer than this.


@attrs.frozen(slots=False)
class Rails:
    """The lanes that one protocol spreads its messages over."""

    rails: tuple[Rail, ...]

    @classmethod
    def choose(
        cls,
        query: Query,
        lanes: Sequence[int],
        count: int,
        *,
        limit: Callable[[LaneConfig], int] = lambda lane: lane.device.max_access,
        min_chunk: int = 0,
        keep_first: bool = False,
    ) -> Self:
        """Choose up to `count` of those lanes, the fastest first. `limit` gives a lane's largest fragment.

        A lane that is much slower than the fastest is left out. With `keep_first`, the first lane leads whatever its
        speed. This raises `Unfit` if there is no lane to choose.
        """
        if not lanes:
            raise Unfit("no lane can carry it")
        if not (count := max(count, keep_first)):
            raise Unfit("the settings allow it no rail")
        configs = query.lanes.lanes

        def bandwidth(lane: int) -> float:
            return configs[lane].device.bandwidth

        least = max(map(bandwidth, lanes)) / query.settings.multi_lane_max_ratio
        fast = sorted((lane for lane in lanes[keep_first:] if bandwidth(lane) >= least), key=bandwidth, reverse=True)
        chosen = [*lanes[:keep_first], *fast][:count]
        total, slowest = sum(map(bandwidth, chosen)), min(map(bandwidth, chosen))
        # The fragments of one round take equally long, so the lane that needs the most of them sets the pace.
        pace = max(chosen, key=lambda lane: bandwidth(lane) / limit(configs[lane]))
        rails = []
        for lane in chosen:
            most = limit(configs[lane])
            smallest = min(most, max(_SMALLEST_CHUNK, int(min_chunk * bandwidth(lane) / slowest)))
            largest = min(most, round(limit(configs[pace]) * (bandwidth(lane) / bandwidth(pace))))
            weight = math.ceil(_WHOLE * bandwidth(lane) / total)
            rails.append(Rail(lane, configs[lane], weight, smallest, max(largest, smallest)))
        return cls(tuple(rails))

    @functools.cached_property
    def lanes(self) -> tuple[int, ...]:
        return tuple(rail.lane for rail in self.rails)

    @property
    def fragment(self) -> int:
        """The number of bytes in one full round."""
        return min(INF, sum(rail.largest for rail in self.rails))

    @property
    def device(self) -> Device:
        """All the rails described as one device, for the cost model."""
        devices = [rail.config.device for rail in self.rails]
        return attrs.evolve(
            devices[0],
            max_access=self.fragment,
            overhead=sum(device.overhead for device in devices),
            zcopy_overhead=sum(device.zcopy_overhead for device in devices),
            latency=max(device.latency for device in devices),
            bandwidth=sum(device.bandwidth for device in devices),
        )

    def cut(self, offset: int, length: int, header: int = 0) -> tuple[Rail, int]:
        """Give the rail whose turn it is at `offset` of a message, and the offset at which that turn ends.

        `header` is the room that each fragment needs beside its data.
        """
        if len(self.rails) == 1 and length <= self.rails[0].largest - header:
            return self.rails[0], length
        shares = [
            max(1, min(max(-(-length * rail.weight // _WHOLE), rail.smallest), rail.largest - header))
            for rail in self.rails
        ]
        end = offset - offset % sum(shares)
        for rail, share in zip(self.rails, shares, strict=True):
            end += share
            if offset < end:
                return rail, min(end, length)
        raise AssertionError("one round covers every offset in it")

    def __str__(self) -> str:
        """Describe the rails as `ucx_info` does. Each share is rounded up, and the last rail takes what is left."""
        if len(self.rails) == 1:
            return str(self.rails[0].config.device)
        left, parts = 100, []
        for rail in self.rails:
            percent = min(left, math.ceil(100 * rail.weight / _WHOLE))
            left -= percent
            parts.append(f"{percent}% on {rail.config.device}")
        return f"{', '.join(parts[:-1])} and {parts[-1]}"
