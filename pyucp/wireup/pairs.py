"""The candidates for a lane: each of our interfaces, with each of the peer's on the same transport."""

from collections.abc import Sequence
from typing import Final

import attrs

from pyucp.transports.base import Capability, Interface
from pyucp.wireup.address import DeviceEntry, InterfaceEntry, WorkerAddress, transport_checksum

_SMALLEST_FRAME: Final = 64  # A smaller frame would leave too little room after the protocols' headers.
_CARRIES_FRAMES: Final = Capability.AM_BCOPY | Capability.CB_SYNC


@attrs.frozen(eq=False)
class Pair:
    """A possible lane: our `interface`, and the peer's interface that `device` and `entry` describe."""

    interface: Interface
    device: DeviceEntry
    entry: InterfaceEntry
    # These are the device and interface addresses of all the peer's interfaces on this transport, this one included.
    among: tuple[tuple[bytes, bytes], ...]

    @property
    def to_interface(self) -> bool:
        """Whether a channel connects with only the peer's interface address. If not, wireup must pair two channels."""
        return Capability.CONNECT_TO_IFACE in self.interface.device.capabilities

    @property
    def peer_capabilities(self) -> Capability:
        """What the peer's interface can do. A pyucp peer also has the capabilities that we leave out of addresses."""
        stated = self.entry.capabilities
        return stated | self.interface.device.unstated if self.entry.pyucp else stated

    def why_unreachable(self) -> str | None:
        """Say why the transport cannot or would rather not connect this pair, or give None if it would."""
        offered = self.device.address, self.entry.address
        return self.interface.why_unreachable(*offered) or self.interface.why_passed_over(offered, self.among)

    def why_no_frames(self) -> str | None:
        """Say why this pair cannot carry frames, as an `am` lane must, or give None if it can."""
        local = self.interface.device
        if _CARRIES_FRAMES not in local.capabilities & self.entry.capabilities:
            return "it does not carry active messages"
        if min(local.max_bcopy, self.entry.segment_size or local.max_bcopy) < _SMALLEST_FRAME:
            return f"its frames hold under {_SMALLEST_FRAME} bytes"
        return None

    def __str__(self) -> str:
        local = self.interface.device
        which = f" #{self.among.index((self.device.address, self.entry.address))}" if len(self.among) > 1 else ""
        return f"{local} to its {local.transport}{which}"


def pairs(interfaces: Sequence[Interface], peer: WorkerAddress) -> list[Pair]:
    """Pair each of `interfaces` with each interface of the peer's on the same transport, reachable or not."""
    found: list[Pair] = []
    for interface in interfaces:
        checksum = transport_checksum(interface.device.transport)
        theirs = [(each, entry) for each in peer.devices for entry in each.interfaces if entry.checksum == checksum]
        among = tuple((device.address, entry.address) for device, entry in theirs)
        found += (Pair(interface, device, entry, among) for device, entry in theirs)
    return found
