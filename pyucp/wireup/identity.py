"""How a worker describes itself to its peers."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Final

import attrs

from pyucp.memory.rkey import memory_domains
from pyucp.proto.worker_state import WorkerState
from pyucp.transports.base import Capability, Device, DeviceKind, Interface, MemoryAccess
from pyucp.wireup.address import ChannelAddress, DeviceEntry, InterfaceEntry, WorkerAddress, transport_checksum

_MD_REGISTERS: Final = 0x20  # without it libucp up to 1.18 will not put or get


def default_name(uuid: int) -> str:
    """What both sides call a worker that nobody has named."""
    return f"worker-{uuid >> 32:08x}"


def peer_name(address: WorkerAddress) -> str:
    # A peer chose its name, so it is escaped before it can reach a terminal.
    return default_name(address.uuid or 0) if address.name is None else ascii(address.name)[1:-1]


def interface_entry(interface: Interface, resource_index: int, channel: ChannelAddress | None) -> InterfaceEntry:
    device = interface.device
    return InterfaceEntry(
        checksum=transport_checksum(device.transport),
        capabilities=device.capabilities & ~device.unstated,
        pyucp=True,
        overhead=device.overhead,
        bandwidth=device.bandwidth,
        latency=device.latency,
        priority=device.priority,
        segment_size=max(device.max_bcopy, device.max_zcopy) or None,
        address=interface.address,
        resource_index=resource_index,
        channels=() if channel is None else (channel,),
    )


class Identity:
    """libucp selects lanes from a wireup message as from the published address, and aborts if they differ.

    So both come from here. No release is stated: that would promise the newer formats of that release.
    """

    def __init__(self, engine: WorkerState, interfaces: Sequence[Interface]) -> None:
        self._engine = engine
        self.uuid = engine.uuid
        self.interfaces = interfaces

    def address(
        self, interfaces: Iterable[Interface], channels: Mapping[Interface, ChannelAddress] | None = None
    ) -> WorkerAddress:
        engine = self._engine
        return WorkerAddress(
            version=engine.settings.address_version,
            uuid=engine.uuid,
            name=engine.name if engine.settings.address_debug_info else None,
            devices=tuple(self._entry(interface, (channels or {}).get(interface)) for interface in interfaces),
        )

    def md_index(self, interface: Interface) -> int:
        """An interface that was opened for one socket address is in no list, and has no keys."""
        return memory_domains(each.device for each in self.interfaces).get(interface.device, 0)

    def _entry(self, interface: Interface, channel: ChannelAddress | None) -> DeviceEntry:
        entry = interface_entry(interface, self.interfaces.index(interface), channel)
        device, md_flags = interface.device, 0
        if _needs_auxiliary(device):
            md_flags = _MD_REGISTERS if MemoryAccess.REGISTERS in device.memory else 0
        elif device.kind is DeviceKind.NETWORK and any(_needs_auxiliary(each.device) for each in self.interfaces):
            # Before 1.16 libucp takes no other for an auxiliary lane.
            entry = attrs.evolve(entry, capabilities=entry.capabilities | Capability.CB_ASYNC)
        return DeviceEntry(
            md_index=self.md_index(interface), address=interface.device_address, interfaces=(entry,), md_flags=md_flags
        )


def _needs_auxiliary(device: Device) -> bool:
    return Capability.CONNECT_TO_IFACE not in device.capabilities
