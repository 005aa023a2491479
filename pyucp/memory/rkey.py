"""The packed remote key (`ucp_rkey.c`): one key for each memory domain that can reach a region directly.

    u64 map of the owner's memory domains, u8 memory type, then for each set bit: u8 length, key

It holds no address, length or secret. With no such domain it is nine zero bytes, and the target does the work.
"""

import struct
from collections.abc import Iterable, Mapping
from typing import Final, Self

import attrs

from pyucp.base.errors import ProtocolError, Unsupported
from pyucp.dt.memory_types import MemoryType
from pyucp.transports.base import Device, Interface, MemoryAccess, Region

HOST_MEMORY: Final = MemoryType.HOST.value

_HEAD: Final = struct.Struct("<QB")


@attrs.frozen
class PackedKey:
    keys: Mapping[int, bytes] = attrs.field(factory=dict)  # by the owner's index for the memory domain
    memory_type: int = HOST_MEMORY

    def pack(self) -> bytes:
        domains, entries = 0, b""
        for index, key in sorted(self.keys.items()):
            domains |= 1 << index
            entries += bytes([len(key)]) + key
        return _HEAD.pack(domains, self.memory_type) + entries

    @classmethod
    def parse(cls, data: bytes | memoryview) -> Self:
        """What follows the keys, which says where device memory is, is passed over."""
        if len(data) < _HEAD.size:
            raise ProtocolError(f"a remote key has {len(data)} bytes, and the least is {_HEAD.size}")
        domains, memory_type = _HEAD.unpack_from(data)
        keys, offset = {}, _HEAD.size
        for index in range(domains.bit_length()):
            if domains >> index & 1:
                if offset >= len(data) or (end := offset + 1 + data[offset]) > len(data):
                    raise ProtocolError(f"a remote key of {len(data)} bytes is cut short in memory domain {index}")
                keys[index], offset = bytes(data[offset + 1 : end]), end
        return cls(keys, memory_type)


def memory_domains(devices: Iterable[Device]) -> dict[Device, int]:
    """The index by which a worker with these devices names each one's domain, in its address and in its keys.

    A device that has keys is a domain of its own. The others of a transport share one.
    """
    indexes: dict[object, int] = {}
    return {
        device: indexes.setdefault(
            device if MemoryAccess.NEEDS_KEY in device.memory else device.transport, len(indexes)
        )
        for device in devices
    }


class Registration:
    """One buffer, opened to peers on some interfaces. A peer is told one address, so all of them use that one.

    `address` is 0 until an interface has taken the buffer, unless the caller has chosen it.
    """

    def __init__(self, view: memoryview, *, writable: bool, address: int = 0) -> None:
        self.address = address
        self.keys: dict[int, bytes] = {}  # by memory domain
        self._view: memoryview | None = view
        self._writable = writable
        self._regions: list[Region] = []

    def add(self, interface: Interface, md_index: int) -> bool:
        """False if the interface will not have it."""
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
        """Let the same address and keys name another buffer of that length, if every interface can."""
        moves = [region.move_to for region in self._regions if region.move_to is not None]
        if len(moves) < len(self._regions):
            return False
        for move in moves:
            move(view)
        self._view = view
        return True

    def close(self) -> None:
        while self._regions:
            self._regions.pop().deregister()
        self._view = None
