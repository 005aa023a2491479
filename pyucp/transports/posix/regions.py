"""Provides memory that peers map, and then read, write and update with no message and no progress at its owner.

The key of a pyucp region ends in a nonce, which is also the last word of the segment until the region is
deregistered. So a pyucp peer that uses a key for too long gets an error. libucp knows nothing of this.
"""

import ctypes
import mmap
import os
from collections.abc import Callable
from typing import Final, NamedTuple

from pyucp.base.errors import InvalidParam, NoMemory, Unreachable
from pyucp.transports.base import Allocation, Region
from pyucp.transports.posix import wire
from pyucp.transports.posix.segments import Segment, attach

_NONCE_SIZE: Final = 8
_MOST_MAPPED: Final = 64  # At most this many regions of one peer stay mapped.


def allocate(length: int, in_pid_namespace: bool) -> Allocation:
    """Make a segment for a region of `length` bytes, and its key."""
    try:
        # The system counts a memory file only as it is touched, and then kills the process if memory runs out. A trial
        # mapping of private memory makes it refuse an impossible size here instead.
        mmap.mmap(-1, length + 1, access=mmap.ACCESS_COPY).close()
    except (OSError, OverflowError) as error:
        raise NoMemory(f"cannot allocate {length} bytes: {error}") from None
    nonce = os.urandom(_NONCE_SIZE)
    segment = Segment(length + _NONCE_SIZE, int.from_bytes(nonce), in_pid_namespace)
    memory, owner = memoryview(segment.memory), os.getpid()
    memory[length:] = nonce
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))

    def deregister() -> None:
        if os.getpid() == owner:  # A forked child shares the word, and must not withdraw its parent's region.
            memory[length:] = bytes(_NONCE_SIZE)
        segment.withdraw()

    return Allocation(memory[:length], Region(address, wire.KEY.pack(segment.id, address, length) + nonce, deregister))


class _Mapped(NamedTuple):
    """A peer's region that is mapped here. It is still registered while `trailer` equals `nonce`."""

    key: bytes
    address: int
    view: memoryview
    nonce: bytes
    trailer: memoryview  # This views the segment's last word. It and the nonce are empty for libucp.


class RemoteRegions:
    """Caches the mappings of one peer's regions. It calls `on_map` for each new one, which must plan a `sweep`."""

    def __init__(self, on_map: Callable[[], object] = lambda: None) -> None:
        self._on_map = on_map
        self._mapped: dict[bytes, _Mapped] = {}

    def resolve(self, address: int, length: int, key: bytes) -> memoryview:
        """Give a range of a peer's region as local memory, after checking it against the key."""
        region = self._mapped.get(key)
        # libucp may free a region and give the next one the same key, so each copy of its keys is mapped anew.
        if region is None or (region.key is not key and not region.nonce):
            region = self._map(key)
        if region.trailer != region.nonce:
            self.forget(key)
            raise Unreachable("the peer has unmapped the region of that remote key")
        start = address - region.address
        if start < 0 or start + length > len(region.view):
            raise InvalidParam(
                f"{length} bytes at {address:#x} are outside the remote key's region,"
                f" which is {len(region.view)} bytes at {region.address:#x}"
            )
        return region.view[start : start + length]

    def sweep(self) -> bool:
        """Unmap what may have been withdrawn, since a mapping keeps its memory alive. Says whether any region is left.

        libucp does not say when it frees a region, so each of its regions is unmapped, and mapped again if it is used.
        """
        mapped = list(self._mapped.items())  # The collector may call `forget` meanwhile.
        self._mapped = {key: each for key, each in mapped if each.nonce and each.trailer == each.nonce}
        return bool(self._mapped)

    def forget(self, key: bytes) -> None:
        """Drop a region from the cache. Its mapping and the peer's pages are freed with the last view of it."""
        self._mapped.pop(key, None)

    def _map(self, key: bytes) -> _Mapped:
        """Check a key, map the segment that it names, and add the region to the cache."""
        if len(key) < wire.KEY.size:
            raise InvalidParam(f"a posix key has at least {wire.KEY.size} bytes, and this has {len(key)}")
        segment_id, address, length = wire.KEY.unpack_from(key)
        rest = key[wire.KEY.size :]
        nonce = rest if segment_id & wire.IN_PROC and len(rest) == _NONCE_SIZE else b""
        try:
            memory = memoryview(attach(segment_id, rest.partition(b"\0")[0], int.from_bytes(nonce) if nonce else None))
        except Unreachable as error:
            raise Unreachable(f"the region of that remote key is unmapped or out of reach: {error}") from None
        if not nonce:
            length = min(length, len(memory))  # libucp's key states whole pages, and its file may be shorter.
        if length + len(nonce) > len(memory):
            raise InvalidParam(f"the remote key states {length} bytes, and its segment has {len(memory)}")
        # A mapping keeps its memory alive, so the withdrawn regions are dropped, and the oldest if there are too many.
        live = [region for region in list(self._mapped.values()) if region.trailer == region.nonce]
        live.append(_Mapped(key, address, memory[:length], nonce, memory[length : length + len(nonce)]))
        self._mapped = {region.key: region for region in live[-_MOST_MAPPED:]}
        self._on_map()
        return live[-1]
