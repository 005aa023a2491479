"""Describes a worker address or a packed remote key, as plain data and as lines of text."""

from collections.abc import Iterator
from typing import Any, Final

from pyucp.base.errors import ProtocolError
from pyucp.memory.rkey import PackedKey
from pyucp.transports.tcp import wire as tcp
from pyucp.wireup.address import DeviceEntry, InterfaceEntry, WorkerAddress, transport_name

Facts = dict[str, Any]

# These are libucp's names for the values of `ucs_memory_type_t`.
_MEMORY_TYPES: Final = ("host", "cuda", "cuda-managed", "rocm", "rocm-managed")


def parse_address(packed: bytes, in_wireup: bool) -> WorkerAddress:
    """Parse a worker address, first in the form that `in_wireup` names and then in the other.

    An address in a wireup message is laid out differently from a user's, and nothing in it says which it is.
    """
    try:
        return WorkerAddress.parse(packed, in_wireup)
    except ProtocolError as first:
        try:
            return WorkerAddress.parse(packed, not in_wireup)
        except ProtocolError:
            raise first from None


def address_facts(address: WorkerAddress) -> Facts:
    """Return what a worker address says, with an entry for each interface."""
    return _stated(
        version=address.version,
        uuid=address.uuid,
        name=address.name,
        client_id=address.client_id,
        release=None if address.release is None else f"1.{address.release}",
        am_lane_only=address.am_lane_only or None,
        interfaces=[_interface_facts(device, entry) for device in address.devices for entry in device.interfaces],
    )


def _interface_facts(device: DeviceEntry, entry: InterfaceEntry) -> Facts:
    transport = transport_name(entry.checksum)
    return _stated(
        transport=transport,
        **(_tcp_facts(device, entry) if transport == "tcp" else {}),
        pyucp=entry.pyucp or None,
        md_index=device.md_index,
        device_address=device.address.hex(),
        interface_address=entry.address.hex(),
        paths=device.paths,
        system_device=device.system_device,
        latency=entry.latency,
        overhead=entry.overhead,
        bandwidth=entry.bandwidth,
        priority=entry.priority,
        segment_size=entry.segment_size,
        capabilities=[str(each.name).lower() for each in entry.capabilities],
        channels=[{"lane": each.lane, "address": each.address.hex()} for each in entry.channels] or None,
    )


def _tcp_facts(device: DeviceEntry, entry: InterfaceEntry) -> Facts:
    """Return the IP address and port of a tcp interface, and its host's identity if the address has that."""
    port = int.from_bytes(entry.address, "big") if len(entry.address) == 2 else None
    try:
        ip, host = tcp.DeviceAddress.parse(device.address)
    # An address that the connection manager carries has no device address.
    except ProtocolError:
        return {"port": port}
    where = {"ip": tcp.SocketAddress(ip, 0).host, "port": port}
    return where | ({} if host is None else {"host_id": host.id, "network_namespace": host.namespace})


def key_facts(packed: bytes) -> Facts:
    """Return what a packed remote key says, with the bytes after its keys that `PackedKey` ignores."""
    key = PackedKey.parse(packed)
    rest = packed[len(key.pack()) :]
    return _stated(
        memory_type=_MEMORY_TYPES[key.memory_type] if key.memory_type < len(_MEMORY_TYPES) else key.memory_type,
        domains=[{"md_index": index, "key": each.hex()} for index, each in key.keys.items()],
        system_device=rest[0] if rest else None,
        distances=rest[1:].hex() or None,
    )


def _stated(**facts: object) -> Facts:
    """Return the facts that are not None."""
    return {name: value for name, value in facts.items() if value is not None}


def fact_lines(facts: Facts, indent: str = "") -> Iterator[str]:
    """Yield a line for each fact, and an indented block for each entry of a list of facts."""
    for name, value in facts.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            for number, part in enumerate(value):
                yield f"{indent}{name.removesuffix('s')} {number}:"
                yield from fact_lines(part, f"{indent}  ")
        else:
            yield f"{indent}{name.replace('_', ' ')}: {_in_words(name, value)}"


def _in_words(name: str, value: Any) -> str:
    if name in ("uuid", "client_id", "host_id"):
        return hex(value)
    if name in ("latency", "overhead"):
        return f"{value * 1e9:.0f} nsec"
    if name == "bandwidth":
        return f"{value / 2**20:.2f} MB/sec"
    if name == "name":
        return ascii(value)
    return (", ".join(value) if isinstance(value, list) else str(value)) or "none"
