"""The private data that a client and its server swap through the connection manager (`wireup_cm.c`).

    version 1   u64 link id, u8 error mode, u8 2, u8 0, address
    version 2   u64 link id, u8 0x20 and error mode flags, address

The address is a short form of a worker address. It has no uuid, and one channel for each lane. It has no device address
either, because the receiver can tell that from the socket.
"""

import struct
from typing import Final, Self

import attrs

from pyucp.base.errors import ProtocolError
from pyucp.transports.cm import ADDRESS_SIZES
from pyucp.wireup.address import WorkerAddress, transport_checksum
from pyucp.wireup.wire import ErrorMode

RESOURCE_INDEX: Final = 0xC3
"""The resource index that pyucp writes, which is chosen so that every release of libucp can read the address.

From 1.14 on, libucp expects a resource index before an interface's flags. Older releases expect none, and a client
cannot know its server's release. An older one reads this value as the flags "last interface, with channels, and 3 bytes
of address". Those 3 bytes cover the real flags and tcp's port, so it arrives at the channel all the same.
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
    """What one side tells the other on the session: its id for the link, its error mode, and its end of the lane."""

    link_id: int
    error_mode: ErrorMode
    address: WorkerAddress
    version: int = 1  # Every libucp reads both versions. A server answers in its client's.
    indexed: bool = True  # The address has resource indexes, which also promises that wireup will follow.

    def pack(self) -> bytes:
        header = (self.version - 1) << _VERSION_SHIFT | _MODE_CODES[self.version][self.error_mode]
        return _START.pack(self.link_id, header) + _AFTER_START[self.version] + self.address.pack(self.indexed)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Read private data, or raise `ProtocolError`. No flag says if it has resource indexes, so both are tried."""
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
    """Read the address in one of its two layouts, and raise `ProtocolError` if that is not the one it has.

    An address that is read in the wrong layout may still end in the right place, so the sizes of its parts are checked
    too.
    """
    address = WorkerAddress.parse(packed, in_wireup=indexed)
    for entry in (entry for device in address.devices for entry in device.interfaces):
        for name, (interface_size, channel_size) in ADDRESS_SIZES.items():
            channels_fit = all(len(channel.address) == channel_size for channel in entry.channels)
            if entry.checksum == transport_checksum(name) and not (
                channels_fit and len(entry.address) == interface_size
            ):
                raise ProtocolError(f"the private data has a malformed {name} address")
    return address
