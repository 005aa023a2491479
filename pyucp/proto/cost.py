"""The cost model: the time that a protocol takes, as a piecewise linear function of message size.

Time is split by the resource that spends it, because a message of many fragments is a pipeline: it runs at
the pace of its slowest stage, and the others hide behind that one. The rules are libucp's (`proto_perf.c`).
"""

import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import attrs

from pyucp.base.linear import Linear, lower_envelope
from pyucp.config.syntax import INF
from pyucp.transports.base import Device

_ZERO = Linear()


class PerfType(enum.StrEnum):
    """What is to be least. pyucp sends for latency; libucp's other two are here so that their tables can be studied."""

    LATENCY = "latency"  # until the peer has the message
    FAST_COMPLETION = "fast-completion"  # until the sender has its buffer back
    THROUGHPUT = "multi"  # between one message and the next


class Factors(NamedTuple):
    cpu: Linear = _ZERO
    remote_cpu: Linear = _ZERO
    transport: Linear = _ZERO
    remote_transport: Linear = _ZERO
    latency: Linear = _ZERO

    def total(self) -> Linear:
        return sum(self, _ZERO)

    def plus(self, other: "Factors") -> "Factors":
        return Factors(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    def pipelined(self, fragment: int) -> "Factors":
        """The cost of many fragments, given that of one."""
        slowest = max(range(len(self) - 1), key=lambda index: self[index](fragment))  # latency is no stage
        return Factors(
            *(
                Linear(line.constant, line.slope + line.constant / fragment)
                if index == slowest
                else Linear(line(fragment))
                for index, line in enumerate(self)
            )
        )


class Segment(NamedTuple):
    first: int
    last: int
    factors: Factors


@attrs.frozen
class Cost:
    """Segments in order of size. A size that none covers is one that the protocol cannot send."""

    segments: tuple[Segment, ...]

    def __iter__(self) -> Iterator[Segment]:
        return iter(self.segments)

    def __add__(self, other: "Cost") -> "Cost":
        """One step after another, over the sizes that both cover."""
        return Cost(
            tuple(
                Segment(first, last, ours.factors.plus(theirs.factors))
                for ours in self
                for theirs in other
                if (first := max(ours.first, theirs.first)) <= (last := min(ours.last, theirs.last))
            )
        )

    def __mul__(self, scale: float) -> Self:
        return self._map(lambda factors: Factors(*(line * scale for line in factors)))

    def lines(self, perf_type: PerfType = PerfType.LATENCY) -> Iterator[tuple[int, int, Linear]]:
        """One line for each run of sizes: the sum of the factors, or for throughput the slowest stage."""
        for first, last, factors in self:
            if perf_type is not PerfType.THROUGHPUT:
                yield first, last, factors.total()
                continue
            start, stages = first, factors[:-1]
            for end, index in lower_envelope([stage * -1 for stage in stages], first, last):
                yield start, end, stages[index]
                start = end + 1

    def mirrored(self) -> Self:
        """The peer's cost, seen from here."""
        return self._map(lambda f: Factors(f.remote_cpu, f.cpu, f.remote_transport, f.transport, f.latency))

    def within(self, first: int, last: int = INF) -> "Cost":
        return self + Cost((Segment(first, last, Factors()),))

    def _map(self, change: Callable[[Factors], Factors]) -> Self:
        return type(self)(tuple(Segment(first, last, change(factors)) for first, last, factors in self))


def control_cost(device: Device, send_overhead: float = 0.0, receive_overhead: float = 0.0) -> Cost:
    """One small frame, whatever the size of the message that it is about."""
    factors = Factors(
        cpu=Linear(device.overhead + send_overhead),
        remote_cpu=Linear(device.overhead + receive_overhead),
        latency=Linear(device.latency),
    )
    return Cost((Segment(0, INF, factors),))


def data_cost(
    device: Device,
    *,
    fragment: int,
    multi: bool,
    overhead: float,
    send: Linear,
    receive: Linear | None,
    trips: int = 1,
    on_wire: bool = True,
) -> Cost:
    """Data in frames of up to `fragment` bytes: one frame, or with `multi` as many as it takes.

    `send` and `receive` are what each side's CPU spends on a payload, such as copying it. With no `receive` the
    peer's CPU does not count at all, as in a one-sided access; without `on_wire` the device's time does not.
    """
    if fragment < (1 if multi else 0):
        return Cost(())
    empty = Factors(
        cpu=Linear(device.overhead + overhead),
        remote_cpu=_ZERO if receive is None else Linear(device.overhead + overhead),
        transport=Linear(0.0, 1 / device.bandwidth) if on_wire else _ZERO,
        latency=Linear(device.latency * trips),
    )
    one = empty.plus(Factors(cpu=send, remote_cpu=receive or _ZERO))
    segments = [Segment(0, 0, empty)]
    if fragment:
        segments.append(Segment(1, fragment, one))
    if multi and fragment < INF:
        segments.append(Segment(fragment + 1, INF, one.pipelined(fragment)))
    return Cost(tuple(segments))


def access_cost(device: Device, overhead: float = 0.0, trips: int = 1) -> Cost:
    """A put, a get or a copy through a mapping, of any size, with no work for the peer."""
    return data_cost(
        device, fragment=device.max_access, multi=True, overhead=overhead, send=_ZERO, receive=None, trips=trips
    )
