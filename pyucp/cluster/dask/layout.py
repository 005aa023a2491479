"""The start of a message: its small frames, and the lengths of the large ones that follow by themselves.

count | length | length | ... | small frame | small frame | ... |
"""

import struct
from collections.abc import Sequence
from typing import Final

import pyucp

LARGE: Final = 32 * 1024

_WORD: Final = struct.Struct("<Q")


def pack(frames: Sequence[bytes | memoryview]) -> bytes:
    head = struct.pack(f"<{len(frames) + 1}Q", len(frames), *map(len, frames))
    return b"".join([head, *(frame for frame in frames if len(frame) < LARGE)])


def unpack(data: memoryview) -> list[bytearray | int]:
    """A copy of each small frame, and in the place of each large one its length."""
    count = int.from_bytes(data[: _WORD.size], "little")
    if (start := _WORD.size * (count + 1)) > len(data):
        raise pyucp.ProtocolError(f"the peer sent no message of Dask's: {len(data)} bytes cannot list {count} frames")
    lengths: tuple[int, ...] = struct.unpack_from(f"<{count}Q", data, _WORD.size)
    if start + sum(length for length in lengths if length < LARGE) != len(data):
        raise pyucp.ProtocolError("the peer sent no message of Dask's: its frames do not add up")
    return [bytearray(data[start : (start := start + length)]) if length < LARGE else length for length in lengths]
