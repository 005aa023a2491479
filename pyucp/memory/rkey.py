"""The packed remote key (`ucp_rkey.c`): one key for each memory domain that can reach a region directly.

    u64 map of the owner's memory domains, u8 memory type, then for each set bit: u8 length, key

It holds no address, length or secret. With no such domain it is nine zero bytes, and the target does the work.
"""

import struct
from collections.abc import Mapping
from typing import Final, Self

import attrs

from pyucp.base.errors import ProtocolError

HOST_MEMORY: Final = 0

_HEAD: Final = struct.Struct("<QB")


@attrs.frozen
class PackedKey:
    keys: Mapping[int, bytes] = attrs.field(factory=dict)  # by the owner's index for the memory domain
    memory_type: int = HOST_MEMORY

    def pack(self) -> bytes:
        head = _HEAD.pack(sum(1 << index for index in self.keys), self.memory_type)
        return head + b"".join(bytes([len(key)]) + key for _, key in sorted(self.keys.items()))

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
