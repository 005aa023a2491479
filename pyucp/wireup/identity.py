"""How a worker describes itself to its peers: its name, and the address that lists its interfaces."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Final

import attrs

from pyucp.memory.rkey import memory_domains
from pyucp.proto.worker_state import WorkerState
from pyucp.transports.base import Capability, Device, DeviceKind, Interface, MemoryAccess
from pyucp.wireup.address import ChannelAddress, DeviceEntry, InterfaceEntry, WorkerAddress, transport_checksum

_MD_REGISTERS: Final = 0x20  # libucp up to 1.18 puts and gets only through a memory domain that has this flag.


def default_name(uuid: int) -> str:
    """Give the name of a worker that nobody has named. It comes from the uuid, so both sides arrive at the same one."""
    return f"worker-{uuid >> 32:08x}"


def peer_name(address: WorkerAddress) -> str:
    """Give a peer's name for use in messages. The peer chose it, so it is escaped before it can reach a terminal."""
    return default_name(address.uuid or 0) if address.name is None else ascii(address.name)[1:-1]


def interface_entry(interface: Interface, resource_index: int, channel: ChannelAddress | None) -> InterfaceEntry:
    """Describe one of our interfaces for an address, with the channel that the peer should pair with, if any."""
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
    """The one source of a worker's addresses, both the one that it publishes and those in its wireup messages.

    libucp selects lanes from a wireup message just as from the published address, and aborts if the results differ, so
    the two must describe each interface alike. They state no release, because that would promise the release's newer
    formats.
    """

    def __init__(self, engine: WorkerState, interfaces: Sequence[Interface]) -> None:
        self._engine = engine
        self.uuid = engine.uuid
        self.interfaces = interfaces

    def address(
        self, interfaces: Iterable[Interface], channels: Mapping[Interface, ChannelAddress] | None = None
    ) -> WorkerAddress:
        """Build an address that lists those of our interfaces, each with its entry in `channels` if it has one."""
        engine = self._engine
        return WorkerAddress(
            version=engine.settings.address_version,
            uuid=engine.uuid,
            name=engine.name if engine.settings.address_debug_info else None,
            devices=tuple(self._entry(interface, (channels or {}).get(interface)) for interface in interfaces),
        )

    def md_index(self, interface: Interface) -> int:
        """Give the index of the interface's memory domain, by which a remote key names it.

        An interface that was opened for a single socket address is not among the worker's, and has no keys. It is given
        0.
        """
        return memory_domains(each.device for each in self.interfaces).get(interface.device, 0)

    def _entry(self, interface: Interface, channel: ChannelAddress | None) -> DeviceEntry:
        """Describe an interface as a device of its own, with the flags that older releases of libucp need."""
        entry = interface_entry(interface, self.interfaces.index(interface), channel)
        device, md_flags = interface.device, 0
        if _needs_auxiliary(device):
            md_flags = _MD_REGISTERS if MemoryAccess.REGISTERS in device.memory else 0
        elif device.kind is DeviceKind.NETWORK and any(_needs_auxiliary(each.device) for each in self.interfaces):
            # libucp before 1.16 takes an interface for its auxiliary lane only if it states CB_ASYNC.
            entry = attrs.evolve(entry, capabilities=entry.capabilities | Capability.CB_ASYNC)
        return DeviceEntry(
            md_index=self.md_index(interface), address=interface.device_address, interfaces=(entry,), md_flags=md_flags
        )


def _needs_auxiliary(device: Device) -> bool:
    """Say whether the device connects channel to channel, so that its wireup needs another lane."""
    return Capability.CONNECT_TO_IFACE not in device.capabilities
