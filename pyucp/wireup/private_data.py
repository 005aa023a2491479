"""What a client and its server first tell each other, through the connection manager (`wireup_cm.c`).

    version 1   u64 link id, u8 error mode, u8 2, u8 0, address
    version 2   u64 link id, u8 0x20 and error mode flags, address

The address is cut down: it has no uuid and no device address, and one channel for each lane.
"""

import struct
from typing import Final, Self

import attrs

from pyucp.base.errors import ProtocolError
from pyucp.transports.cm import ADDRESS_SIZES
from pyucp.wireup.address import WorkerAddress, transport_checksum
from pyucp.wireup.wire import ErrorMode

RESOURCE_INDEX: Final = 0xC3
"""libucp expects this byte in the address from 1.14 on, and not before, and nothing says which.

With this value both kinds read it. To the older it means "last interface, with channels, and 3 bytes of address",
which swallows the real flags and tcp's port, and arrives at the channel all the same.
"""

_START: Final = struct.Struct("<QB")
_VERSION_SHIFT: Final = 5
_AFTER_START: Final = {1: b"\2\0", 2: b""}
_MODE_CODES: Final = {
    1: {mode: int(mode) for mode in ErrorMode},
    2: {ErrorMode.NONE: 0, ErrorMode.PEER: 1, ErrorMode.FAILOVER: 3},
}


@attrs.frozen
class PrivateData:
    link_id: int
    error_mode: ErrorMode
    address: WorkerAddress
    version: int = 1  # every libucp reads both; a server answers in its client's
    indexed: bool = True  # the address has resource indexes, which also says that wireup will follow

    def pack(self) -> bytes:
        header = (self.version - 1) << _VERSION_SHIFT | _MODE_CODES[self.version][self.error_mode]
        return _START.pack(self.link_id, header) + _AFTER_START[self.version] + self.address.pack(self.indexed)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if len(data) < _START.size:
            raise ProtocolError(f"the private data has {len(data)} bytes; its header needs {_START.size}")
        link_id, header = _START.unpack_from(data)
        version, code = 1 + (header >> _VERSION_SHIFT), header % (1 << _VERSION_SHIFT)
        mode = next((mode for mode, its_code in _MODE_CODES.get(version, {}).items() if its_code == code), None)
        if mode is None or not link_id:
            raise ProtocolError(f"the private data has version {version}, error mode {code} and link id {link_id:#x}")
        packed = data[_START.size + len(_AFTER_START[version]) :]
        try:
            return cls(link_id, mode, _parse_address(packed, indexed=True), version, indexed=True)
        except ProtocolError:
            return cls(link_id, mode, _parse_address(packed, indexed=False), version, indexed=False)


def _parse_address(packed: bytes, indexed: bool) -> WorkerAddress:
    """Read the wrong way, an address may still end in the right place. Then its parts have the wrong sizes."""
    address = WorkerAddress.parse(packed, in_wireup=indexed)
    for entry in (entry for device in address.devices for entry in device.interfaces):
        for name, (interface_size, channel_size) in ADDRESS_SIZES.items():
            channels_fit = all(len(channel.address) == channel_size for channel in entry.channels)
            if entry.checksum == transport_checksum(name) and not (
                channels_fit and len(entry.address) == interface_size
            ):
                raise ProtocolError(f"the private data has a malformed {name} address")
    return address
