"""The packed remote key (`ucp_rkey.c`), and the registration of a buffer that yields its parts.

A packed key holds one transport key for each memory domain that can reach the region directly:

    u64 map of the owner's memory domains, u8 memory type, then for each set bit: u8 length, key

UCP adds no address, length or secret to those keys. If no domain can reach a region of host memory, the packed key is
nine zero bytes. Each put or get of the user's is then emulated with frames that the target's worker serves. A
rendezvous over tcp sends that key too, and still gets a real put, because tcp needs only an address.

Those frames name only an address, which a later region may have again. So pyucp ends the key of a mapped region with
the region's serial number. libucp does not read that far. A pyucp initiator repeats the serial in its frames, and the
target refuses them once that region is unmapped.
"""

import struct
from collections.abc import Iterable, Mapping
from typing import Final, Self

import attrs

from pyucp.base.errors import ProtocolError, Unsupported
from pyucp.dt.memory_types import MemoryType
from pyucp.transports.base import Device, Interface, MemoryAccess, Region

HOST_MEMORY: Final = MemoryType.HOST.value

SERIAL_SIZE: Final = 3
LAST_SERIAL: Final = 2 ** (8 * SERIAL_SIZE) - 1
# In a put or get frame the serial takes the upper three bytes of `memory_type`. In an atomic it follows the operands.
SERIAL_SHIFT: Final = 8

_HEAD: Final = struct.Struct("<QB")
# libucp follows a key's entries with the system device where the memory is, and 0xff stands for none.
_BEFORE_SERIAL: Final = b"\xffpyucp"


@attrs.frozen
class PackedKey:
    """The contents of a packed remote key: the transports' keys, and the type of the memory."""

    # The keys are indexed by the owner's number for each memory domain.
    keys: Mapping[int, bytes] = attrs.field(factory=dict)
    memory_type: int = HOST_MEMORY
    serial: int = 0  # A key of libucp's, or of a rendezvous, has none.

    def pack(self) -> bytes:
        domains, entries = 0, b""
        for index, key in sorted(self.keys.items()):
            domains |= 1 << index
            entries += bytes([len(key)]) + key
        if self.serial:
            entries += _BEFORE_SERIAL + self.serial.to_bytes(SERIAL_SIZE, "little")
        return _HEAD.pack(domains, self.memory_type) + entries

    @classmethod
    def parse(cls, data: bytes | memoryview) -> Self:
        """Read a peer's packed key. Any other bytes after the keys, which locate device memory, are ignored."""
        if len(data) < _HEAD.size:
            raise ProtocolError(f"a remote key has {len(data)} bytes, and the least is {_HEAD.size}")
        domains, memory_type = _HEAD.unpack_from(data)
        keys, offset = {}, _HEAD.size
        for index in range(domains.bit_length()):
            if domains >> index & 1:
                if offset >= len(data) or (end := offset + 1 + data[offset]) > len(data):
                    raise ProtocolError(f"a remote key of {len(data)} bytes is cut short in memory domain {index}")
                keys[index], offset = bytes(data[offset + 1 : end]), end
        start = offset + len(_BEFORE_SERIAL)
        serial = data[start : start + SERIAL_SIZE] if data[offset:start] == _BEFORE_SERIAL else b""
        return cls(keys, memory_type, int.from_bytes(serial, "little"))


def memory_domains(devices: Iterable[Device]) -> dict[Device, int]:
    """Number the memory domains (`uct_md_h`) of a worker's devices, and return the number for each device.

    The worker's address and its packed keys both use these numbers, by which a peer finds the key for a lane. A device
    that needs keys is a domain of its own. The other devices of one transport share a domain.
    """
    indexes: dict[object, int] = {}
    return {
        device: indexes.setdefault(
            device if MemoryAccess.NEEDS_KEY in device.memory else device.transport, len(indexes)
        )
        for device in devices
    }


class Registration:
    """One buffer, registered with some interfaces so that peers can access it.

    A peer is told a single address, so every interface must register the buffer at that address. Unless the caller has
    chosen it, `address` is 0 until the first interface has assigned one.
    """

    def __init__(self, view: memoryview, *, writable: bool, address: int = 0) -> None:
        self.address = address
        self.keys: dict[int, bytes] = {}  # The keys are indexed by memory domain.
        self._view: memoryview | None = view
        self._writable = writable
        self._regions: list[Region] = []

    def add(self, interface: Interface, md_index: int) -> bool:
        """Register the buffer with an interface, and record its key. Return False if the interface cannot do so."""
        assert self._view is not None
        try:
            if self.address:
                region = interface.register_at(self._view, self.address, writable=self._writable)
            else:
                region = interface.register(self._view, writable=self._writable)
        except Unsupported:
            return False
        self._regions.append(region)
        self.address, self.keys[md_index] = region.address, region.key
        return True

    def move_to(self, view: memoryview) -> bool:
        """Make the same address and keys refer to another buffer of the same length.

        Return False, and change nothing, unless every interface can do so.
        """
        moves = [region.move_to for region in self._regions if region.move_to is not None]
        if len(moves) < len(self._regions):
            return False
        for move in moves:
            move(view)
        self._view = view
        return True

    def close(self) -> None:
        """Deregister the buffer from every interface, and let go of it."""
        while self._regions:
            self._regions.pop().deregister()
        self._view = None
