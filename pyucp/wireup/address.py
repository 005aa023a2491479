"""The worker address: all that a peer needs in order to reach a worker (`ucp/wireup/address.c`).

    address     header [uuid] [client id] [name] (device... | 0xff) [release, in version 1]
    device      md index, flags and length, [paths] [system device] device address, interface...
    interface   checksum, attributes, [resource index] flags and length, interface address, [channel...]
    channel     length, channel address, lane

The lists have no counts, and the last entry of each has a flag. An address in a wireup message has resource indexes,
and the address that a user holds does not. No flag says which it is, so the caller must. Numbers are little-endian.

"md" is UCX's memory domain: the part of a transport that registers memory and makes keys for it.
"""

import functools
import struct
from typing import NamedTuple

import attrs

from pyucp.base.errors import InvalidParam, ProtocolError
from pyucp.config.ucx_names import TRANSPORT_NAMES
from pyucp.wireup.attributes import LAYOUTS, Attributes

# These are the flags and masks of the header, of a device's two bytes, of an interface and of a channel, in that order.
_HAS_NAME, _HAS_UUID, _HAS_CLIENT_ID, _AM_LANE_ONLY = 0x1, 0x2, 0x4, 0x8
_NO_DEVICES = 0xFF
_LAST = 0x80
_NO_INTERFACES, _MD_INDEX, _OLD_MD_INDEX = 0x80, 0x7F, 0x1F
_HAS_PATHS, _HAS_SYSTEM_DEVICE, _DEVICE_LENGTH = 0x40, 0x20, 0x1F
_HAS_CHANNELS, _INTERFACE_LENGTH = 0x40, 0x3F
_LANE = 0x7F

_FIRST_STATED_RELEASE = 16  # Only four bits of a release are sent, and libucp began to send them in 1.16.
_LAST_RELEASE_WITH_MD_FLAGS = 18


@functools.cache
def transport_checksum(name: str) -> int:
    """Give the number that stands for a transport in an address, which is the CRC-16/X-25 of its name."""
    crc = 0xFFFF
    for byte in name.encode():
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x8408 if crc & 1 else 0)
    return crc ^ 0xFFFF


def transport_name(checksum: int) -> str:
    """Give the name of a peer's transport for use in a message, or its checksum in hex if UCX has no such name."""
    return next((name for name in TRANSPORT_NAMES if transport_checksum(name) == checksum), f"{checksum:#06x}")


class ChannelAddress(NamedTuple):
    """The sender's end of a lane that connects channel to channel, with an index that identifies the lane."""

    lane: int
    address: bytes


@attrs.frozen(kw_only=True)
class InterfaceEntry(Attributes):
    """One interface in an address: a transport on a device, with its attributes."""

    checksum: int
    address: bytes = b""
    resource_index: int = 0  # This is the sender's number for the interface. Only wireup messages have it.
    channels: tuple[ChannelAddress, ...] = ()


@attrs.frozen(kw_only=True)
class DeviceEntry:
    """One device in an address, with the interfaces that are open on it."""

    md_index: int = 0  # This is the sender's number for the device's memory domain.
    address: bytes = b""
    interfaces: tuple[InterfaceEntry, ...] = ()
    paths: int = 1  # The device has so many ways through the network.
    system_device: int | None = None  # This is the sender's number for the device in its machine's topology.
    md_flags: int = 0  # Version 1, up to libucp 1.18, has 0x20 for "registers" and 0x40 for "allocates".


@attrs.frozen(kw_only=True)
class WorkerAddress:
    """A worker address as a value, which `pack` and `parse` turn into bytes and back."""

    version: int = 1
    uuid: int | None = None  # The address in a connection manager's private data has none.
    devices: tuple[DeviceEntry, ...] = ()
    name: str | None = None
    client_id: int | None = None  # A client's user may send this number to the listener.
    release: int | None = None  # This is 22 for libucp 1.22. To state a release is to promise its formats.
    am_lane_only: bool = False  # A libucp client sets this to ask for a link with only an `am` lane.

    def pack(self, in_wireup: bool = False) -> bytes:
        """Give the address as bytes, or raise `InvalidParam` for what the format cannot hold."""
        if self.version not in LAYOUTS:
            raise InvalidParam(f"a worker address has version 1 or 2, not {self.version}")
        try:
            return _Writer(self, in_wireup).write()
        except (ValueError, OverflowError, struct.error) as error:
            raise InvalidParam(f"cannot pack a version {self.version} worker address: {error}") from None

    @classmethod
    def parse(cls, data: bytes | bytearray | memoryview, in_wireup: bool = False) -> "WorkerAddress":
        """Read an address, and raise `ProtocolError` unless `data` is exactly one usable address."""
        return _Reader(bytes(data), in_wireup).read()


class _Writer:
    """Packs one address, with a method for each level of the layout. It raises `ValueError` for what does not fit."""

    def __init__(self, worker: WorkerAddress, in_wireup: bool) -> None:
        self.worker = worker
        self.in_wireup = in_wireup
        self.out = bytearray()

    def write(self) -> bytes:
        worker = self.worker
        self.header()
        if not worker.devices:
            return bytes([*self.out, _NO_DEVICES])
        # Version 1 had no room for a release, so it follows as an empty device, which old readers pass over.
        has_trailer = worker.version == 1 and worker.release is not None
        start = len(self.out)
        for number, device in enumerate(worker.devices, start=1):
            self.device(device, last=number == len(worker.devices) and not has_trailer)
        if self.out[start] == _NO_DEVICES:
            raise ValueError("its first device has no interfaces and the highest md index, which reads as no devices")
        if has_trailer:
            self.out.extend([_NO_INTERFACES | (worker.release or 0) % 16, _LAST])
        return bytes(self.out)

    def header(self) -> None:
        """Write all that precedes the devices. Version 1 has its flags where version 2 has the release."""
        worker = self.worker
        flags = (
            _HAS_NAME * (worker.name is not None)
            | _HAS_UUID * (worker.uuid is not None)
            | _HAS_CLIENT_ID * (worker.client_id is not None)
            | _AM_LANE_ONLY * worker.am_lane_only
        )
        self.out.extend([flags << 4] if worker.version == 1 else [(worker.release or 0) % 16 << 4 | 1, flags])
        for number in (worker.uuid, worker.client_id):
            if number is not None:
                self.out += number.to_bytes(8, "little")
        if worker.name is not None:
            name = worker.name.encode(errors="replace")[:0xFF]
            self.out.extend([len(name), *name])

    def device(self, device: DeviceEntry, last: bool) -> None:
        flags = 0 if device.interfaces else _NO_INTERFACES
        if _has_md_flags(self.worker.version, self.worker.release):
            self.flagged(flags | device.md_flags, device.md_index, _OLD_MD_INDEX, "the md index")
        else:
            self.flagged(flags, device.md_index, _MD_INDEX, "the md index")
        has_paths, has_system_device = device.paths != 1, device.system_device is not None
        flags = _LAST * last | _HAS_PATHS * has_paths | _HAS_SYSTEM_DEVICE * has_system_device
        self.flagged(flags, len(device.address), _DEVICE_LENGTH, "the length of a device address")
        if has_paths:
            self.out.append(device.paths)
        if device.system_device is not None:
            self.out.append(device.system_device)
        self.out += device.address
        for number, interface in enumerate(device.interfaces, start=1):
            self.interface(interface, last=number == len(device.interfaces))

    def interface(self, interface: InterfaceEntry, last: bool) -> None:
        if flaw := interface.flaw():
            raise ValueError(f"{transport_name(interface.checksum)} states {flaw}")
        self.out += interface.checksum.to_bytes(2, "little") + interface.pack_attributes(self.worker.version)
        if self.in_wireup:
            self.out.append(interface.resource_index)
        flags = _LAST * last | _HAS_CHANNELS * bool(interface.channels)
        self.flagged(flags, len(interface.address), _INTERFACE_LENGTH, "the length of an interface address")
        self.out += interface.address
        for number, channel in enumerate(interface.channels, start=1):
            _check_fit(channel.lane, _LANE, "a lane")
            _check_fit(len(channel.address), 0xFF, "the length of a channel address")
            lane = _LAST * (number == len(interface.channels)) | channel.lane
            self.out.extend([len(channel.address), *channel.address, lane])

    def flagged(self, flags: int, value: int, mask: int, what: str) -> None:
        """Write a number that shares its byte with flags. In version 2, all ones means that the next byte has it."""
        extends = self.worker.version == 2
        _check_fit(value, 0xFF if extends else mask, what)
        self.out.extend([flags | mask, value] if extends and value >= mask else [flags | value])


class _Reader:
    """Parses one address from untrusted bytes. Each read names its field, so that an error can say what is wrong."""

    def __init__(self, data: bytes, in_wireup: bool) -> None:
        self.data = data
        self.in_wireup = in_wireup
        self.offset = 0
        self.version = 1

    def read(self) -> WorkerAddress:
        """Read the whole address. In version 1 an empty last device is no device, but states the sender's release."""
        worker = self.header()
        devices, release = self.devices(), worker.release
        if self.offset < len(self.data):
            raise self.error(f"it ends at byte {self.offset}, and {len(self.data) - self.offset} more follow")
        if self.version == 1 and len(devices) > 1 and devices[-1] == DeviceEntry(md_index=devices[-1].md_index % 16):
            release = _FIRST_STATED_RELEASE + devices.pop().md_index
        if _has_md_flags(self.version, release):
            devices = [_split_md_flags(device) for device in devices]
        return attrs.evolve(worker, devices=tuple(devices), release=release)

    def header(self) -> WorkerAddress:
        high, low = divmod(self.number("the header"), 16)
        self.version = low + 1
        if self.version not in LAYOUTS:
            raise self.error(f"byte 0 says version {self.version}, and only 1 and 2 exist")
        flags = high if self.version == 1 else self.number("the header")
        uuid = self.number("the uuid", 8) if flags & _HAS_UUID else None
        client_id = self.number("the client id", 8) if flags & _HAS_CLIENT_ID else None
        name = self.take("the name", self.number("the name")).decode(errors="replace") if flags & _HAS_NAME else None
        return WorkerAddress(
            version=self.version,
            uuid=uuid,
            client_id=client_id,
            name=name,
            # Releases before 1.16 send 0 here, as 1.16 does.
            release=_FIRST_STATED_RELEASE + high if self.version == 2 and high else None,
            am_lane_only=bool(flags & _AM_LANE_ONLY),
        )

    def devices(self) -> list[DeviceEntry]:
        if self.data.startswith(bytes([_NO_DEVICES]), self.offset):
            self.offset += 1
            return []
        devices: list[DeviceEntry] = []
        flags = 0
        while not flags & _LAST:
            where = f"device {len(devices)}"
            md_flags, md_index = self.flagged(f"the md index of {where}", _MD_INDEX)
            flags, length = self.flagged(f"the address length of {where}", _DEVICE_LENGTH)
            paths = self.number(f"the path count of {where}") if flags & _HAS_PATHS else 1
            if paths == 0:
                raise self.error(f"{where} states 0 paths, at byte {self.offset - 1}")
            device = DeviceEntry(
                md_index=md_index,
                paths=paths,
                system_device=self.number(f"the system device of {where}") if flags & _HAS_SYSTEM_DEVICE else None,
                address=self.take(f"the address of {where}", length),
                interfaces=() if md_flags & _NO_INTERFACES else self.interfaces(where),
            )
            devices.append(device)
        return devices

    def interfaces(self, device: str) -> tuple[InterfaceEntry, ...]:
        interfaces: list[InterfaceEntry] = []
        flags = 0
        while not flags & _LAST:
            where = f"interface {len(interfaces)} of {device}"
            checksum = self.number(f"the transport of {where}", 2)
            block = self.take(f"the attributes of {where}", LAYOUTS[self.version].size)
            attributes = Attributes.parse_attributes(block, self.version)
            if flaw := attributes.flaw():
                start = self.offset - len(block)
                raise self.error(f"{where} ({transport_name(checksum)}) states {flaw}, in the block at byte {start}")
            resource_index = self.number(f"the resource index of {where}") if self.in_wireup else 0
            flags, length = self.flagged(f"the address length of {where}", _INTERFACE_LENGTH)
            interface = InterfaceEntry(
                checksum=checksum,
                resource_index=resource_index,
                address=self.take(f"the address of {where}", length),
                channels=self.channels(where) if flags & _HAS_CHANNELS else (),
                **attrs.asdict(attributes),
            )
            interfaces.append(interface)
        return tuple(interfaces)

    def channels(self, interface: str) -> tuple[ChannelAddress, ...]:
        channels: list[ChannelAddress] = []
        lane = 0
        while not lane & _LAST:
            where = f"channel {len(channels)} of {interface}"
            address = self.take(f"the address of {where}", self.number(f"the address length of {where}"))
            lane = self.number(f"the lane of {where}")
            channels.append(ChannelAddress(lane & _LANE, address))
        return tuple(channels)

    def flagged(self, what: str, mask: int) -> tuple[int, int]:
        """Read the flags and the number that `_Writer.flagged` wrote."""
        byte = self.number(what)
        return byte & ~mask, self.number(what) if self.version == 2 and byte & mask == mask else byte & mask

    def number(self, what: str, size: int = 1) -> int:
        return int.from_bytes(self.take(what, size), "little")

    def take(self, what: str, size: int) -> bytes:
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self.data):
            raise self.error(f"it is cut short in {what}, which starts at byte {start} and needs {size}")
        return self.data[start : self.offset]

    def error(self, problem: str) -> ProtocolError:
        return ProtocolError(f"a worker address of {len(self.data)} bytes is malformed: {problem}")


def _has_md_flags(version: int, release: int | None) -> bool:
    """Say whether an address of this version and release keeps two flags in the byte of each md index."""
    return version == 1 and (release or 0) <= _LAST_RELEASE_WITH_MD_FLAGS


def _split_md_flags(device: DeviceEntry) -> DeviceEntry:
    """Part the flags from the md index. That must wait until the release, which comes last, has been read."""
    return attrs.evolve(device, md_index=device.md_index & _OLD_MD_INDEX, md_flags=device.md_index & ~_OLD_MD_INDEX)


def _check_fit(value: int, limit: int, what: str) -> None:
    if not 0 <= value <= limit:
        raise ValueError(f"{what} is {value}, and the format holds 0 to {limit}")
