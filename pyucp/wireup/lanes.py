"""Lane selection: which of our interfaces to pair with which of the peer's (`wireup/select.c`)."""

from collections.abc import Iterable, Sequence
from typing import Final

import attrs

from pyucp.base.errors import Unreachable
from pyucp.proto.lane import LaneConfig
from pyucp.transports.base import Capability, Interface
from pyucp.wireup.address import DeviceEntry, InterfaceEntry, WorkerAddress, transport_checksum, transport_name

_SMALLEST_FRAME: Final = 64
_CARRIES_FRAMES: Final = Capability.AM_BCOPY | Capability.CB_SYNC
_SCORE_TOLERANCE: Final = 1e-6


@attrs.frozen
class Pair:
    """One of our interfaces, and one of the peer's on the same transport."""

    interface: Interface
    device: DeviceEntry
    entry: InterfaceEntry

    @property
    def config(self) -> LaneConfig:
        return LaneConfig(self.interface.device, self.entry.segment_size)

    @property
    def to_interface(self) -> bool:
        """Whether a channel needs only the peer's address, and no word from the peer."""
        return Capability.CONNECT_TO_IFACE in self.interface.device.capabilities

    def why_unusable(self) -> str | None:
        return self.why_unfit() or self.interface.why_unreachable(self.device.address, self.entry.address)

    def why_unfit(self) -> str | None:
        if _CARRIES_FRAMES not in self.interface.device.capabilities & self.entry.capabilities:
            return "it does not carry active messages"
        if self.config.max_bcopy < _SMALLEST_FRAME:
            return f"its frames hold under {_SMALLEST_FRAME} bytes"
        return None

    def beats(self, other: "Pair") -> bool:
        """The least time for a small frame; then the higher bandwidth; then the higher priority."""
        ours, theirs = self._small_frame_time(), other._small_frame_time()
        if abs(ours - theirs) > _SCORE_TOLERANCE * (ours + theirs):
            return ours < theirs
        return self._tie_breakers() > other._tie_breakers()

    def _small_frame_time(self) -> float:
        local = self.interface.device
        return (local.latency + self.entry.latency) / 2 + local.overhead + self.entry.overhead

    def _tie_breakers(self) -> tuple[float, int]:
        local = self.interface.device
        return min(local.bandwidth, self.entry.bandwidth), local.priority + self.entry.priority


@attrs.frozen
class Route:
    """`auxiliary` carries the wireup messages for an `am` lane that connects channel to channel."""

    am: Pair
    auxiliary: Pair | None = None


def pairs(interfaces: Sequence[Interface], peer: WorkerAddress) -> list[Pair]:
    return [
        Pair(interface, device, entry)
        for interface in interfaces
        for device in peer.devices
        for entry in device.interfaces
        if entry.checksum == transport_checksum(interface.device.transport)
    ]


def choose_route(interfaces: Sequence[Interface], peer: WorkerAddress, name: str, *, direct: bool = False) -> Route:
    """With `direct`, only a lane that needs no wireup will do. Raises `Unreachable`, with each pair's reason."""
    all_pairs = pairs(interfaces, peer)
    usable = [pair for pair in all_pairs if pair.why_unusable() is None]
    best_direct = _best(pair for pair in usable if pair.to_interface)
    if best_direct is None:
        raise Unreachable(_why_no_route(interfaces, peer, name, all_pairs))
    # A peer that has made a channel for us has chosen already.
    best = best_direct if direct else _best(p for p in usable if p.entry.channels) or _best(usable) or best_direct
    return Route(best) if best.to_interface else Route(best, best_direct)


def _best(candidates: Iterable[Pair]) -> Pair | None:
    best = None
    for pair in candidates:
        if best is None or pair.beats(best):
            best = pair
    return best


def _why_no_route(interfaces: Sequence[Interface], peer: WorkerAddress, name: str, all_pairs: list[Pair]) -> str:
    theirs = [transport_name(entry.checksum) for device in peer.devices for entry in device.interfaces]
    lines = [
        f"no transport reaches {name}. This worker has {', '.join(str(interface.device) for interface in interfaces)};"
        f" that one has {', '.join(theirs) or 'none'}"
    ]
    for pair in all_pairs:
        reason = pair.why_unusable() or "it needs an auxiliary lane, such as tcp, to be wired up"
        lines.append(f"{pair.interface.device} to its {pair.interface.device.transport}: {reason}")
    if not all_pairs:
        lines.append("they have none in common; see UCX_TLS")
    return "\n  ".join(lines)
