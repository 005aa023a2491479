"""The mapped regions of a context. A peer's address is honoured only inside one of them.

libucp uses such an address as a pointer, unchecked. Here it is only ever looked up.
"""

import contextlib
import operator
import threading
from collections import deque
from collections.abc import Callable
from typing import Final

import attrs

from pyucp.base.errors import Unsupported
from pyucp.base.ranges import RangeIndex
from pyucp.dt.memory_types import DeviceMemory
from pyucp.transports.base import Capability, Interface, MemoryAccess

_RECHECKS_PER_MAPPING: Final = 4  # more than one, so that unused regions are found faster than new ones come

_ATOMIC_OPERATIONS: Final[dict[str, Callable[[int, int], int]]] = {
    "add": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "swap": lambda _, value: value,
    "cswap": lambda _, value: value,
}


def _apply_plainly(cell: memoryview, operation: str, value: int, compare: int) -> int:
    old = int.from_bytes(cell, "little")
    if operation != "cswap" or old == compare:
        cell[:] = (_ATOMIC_OPERATIONS[operation](old, value) % (1 << 8 * len(cell))).to_bytes(len(cell), "little")
    return old


@attrs.define(eq=False)
class MappedRegion:
    """What a user has mapped. Each device that opens it to peers has a `transports.Region` for it."""

    address: int
    view: memoryview | DeviceMemory
    access: str  # "r", "w" or "rw": what peers may do
    mapped: bool = True
    shared: bool = False  # other processes update it themselves, so the table's lock is not enough
    borrowed: bool = False  # it is a buffer of the program's, not memory that was allocated for it
    withdrawals: list[Callable[[], object]] = attrs.field(factory=list)  # each closes it on some device

    @property
    def end(self) -> int:
        return self.address + len(self.view)

    def part(self, address: int, length: int) -> memoryview | DeviceMemory:
        start = address - self.address
        if isinstance(self.view, memoryview):
            return self.view[start : start + length]
        return self.view.part(start, start + length)

    def open_on(self, interface: Interface) -> None:
        if "w" in self.access and isinstance(self.view, memoryview):
            with contextlib.suppress(Unsupported):
                self.withdrawals.append(interface.register_at(self.view, self.address, writable=True).deregister)

    def is_in_use(self) -> bool:
        """Whether the program can still reach the bytes, given that its `Memory` and the views from that are gone."""
        if not self.borrowed or not isinstance(view := self.view, memoryview):
            return self.borrowed
        from pyucp.memory.holders import held_by_program  # only here, since it imports numpy

        return held_by_program(view.obj)

    def release(self) -> None:
        self.mapped = False
        while self.withdrawals:
            self.withdrawals.pop()()
        self.view = memoryview(b"")  # a bytearray cannot be resized while a view of it lives


class AccessRefused(Exception):
    """Says why, in words that tell nothing of any region that the access did not touch."""


def address_of(view: memoryview) -> int:
    """Not that of `transports/pointers.py`: mapped memory must work in a Python that has no ctypes."""
    import numpy as np

    address: int = np.frombuffer(view, np.uint8).__array_interface__["data"][0]
    return address


class RegionTable:
    """Shared by workers that may run in different threads. Regions may overlap."""

    def __init__(self) -> None:
        self._regions: dict[MappedRegion, None] = {}
        self._by_address: RangeIndex[MappedRegion] = RangeIndex()
        self._shared: RangeIndex[MappedRegion] = RangeIndex()  # those of them that are shared
        self._dropped: deque[MappedRegion] = deque()  # their `Memory` has gone, and they have yet to be looked at
        self._kept: deque[MappedRegion] = deque()  # likewise, but the program still held the buffer at the last look
        self._interfaces: list[Interface] = []
        self._lock = threading.Lock()

    def attach(self, interface: Interface) -> None:
        """An interface that takes puts with no key, as tcp can for libucp, must know every writable region."""
        device = interface.device
        keyless = not device.memory & (MemoryAccess.NEEDS_KEY | MemoryAccess.UNCHECKED)
        if keyless and Capability.PUT_ZCOPY in device.capabilities & ~device.unstated:
            with self._lock:
                self._interfaces.append(interface)
                for region in self._regions:
                    region.open_on(interface)

    def detach(self, interface: Interface) -> None:
        with self._lock:
            if interface in self._interfaces:
                self._interfaces.remove(interface)

    def add(self, region: MappedRegion) -> None:
        with self._lock:
            self._regions[region] = None
            self._by_address.add(region, region.address, len(region.view))
            if region.shared:
                self._shared.add(region, region.address, len(region.view))
            for interface in self._interfaces:
                region.open_on(interface)
            self._remove_unused(_RECHECKS_PER_MAPPING)

    def remove(self, region: MappedRegion) -> None:
        with self._lock:
            self._remove(region)

    def on_dropped(self, region: MappedRegion) -> None:
        """The program has dropped the region's `Memory` and its views. Unmap it unless it is still in use.

        The garbage collector calls this, perhaps while this very thread holds the lock. So it does not wait for the
        lock, and leaves the region to the next `add` if it cannot have it.
        """
        self._dropped.append(region)
        if self._lock.acquire(blocking=False):
            try:
                self._remove_unused(0)
            finally:
                self._lock.release()

    def clear(self) -> None:
        with self._lock:
            for region in list(self._regions):
                self._remove(region)

    def resolve(self, address: int, length: int, access: str) -> memoryview | DeviceMemory:
        """The memory at that range, if one region holds all of it and allows the access."""
        with self._lock:
            return self._resolve(address, length, access)

    def update(self, address: int, size: int, access: str, operation: str, value: int, compare: int) -> int:
        """Apply an atomic operation to an unsigned integer. Gives the old value."""
        with self._lock:
            cell = self._resolve(address, size, access)
            if not isinstance(cell, memoryview):
                raise AccessRefused("lies in a device's memory, which the host cannot update atomically")
            # Not only the region that allowed it: a user may map a part of shared memory again.
            if self._is_shared(address):
                from pyucp.transports.posix.atomics import apply

                return apply(cell, operation, value, compare)
            return _apply_plainly(cell, operation, value, compare)

    def _resolve(self, address: int, length: int, access: str) -> memoryview | DeviceMemory:
        reason = "lies in no mapped region"
        for region in self._by_address.near(address):
            if region.address <= address and address + length <= region.end:
                if access in region.access:
                    return region.part(address, length)
                reason = f"lies in a region that is mapped with access={region.access!r}"
        raise AccessRefused(reason)

    def _is_shared(self, address: int) -> bool:
        nearby = self._shared.near(address)  # mostly none, and then no generator need be made
        return bool(nearby) and any(region.address <= address < region.end for region in nearby)

    def _remove(self, region: MappedRegion) -> None:
        if region in self._regions:
            self._by_address.discard(region, region.address, len(region.view))
            self._shared.discard(region, region.address, len(region.view))
            region.release()
            del self._regions[region]

    def _remove_unused(self, rechecks: int) -> None:
        """Look at each region that was newly dropped, and again at a few that were kept for their buffers."""
        for _ in range(min(rechecks, len(self._kept))):
            self._dropped.append(self._kept.popleft())
        while self._dropped:
            region = self._dropped.popleft()
            if region.mapped and region.is_in_use():
                self._kept.append(region)
            else:
                self._remove(region)
