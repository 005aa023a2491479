"""The mapped regions of a context, against which the addresses in a peer's puts, gets and atomics are checked.

libucp uses a peer's address as a pointer, unchecked. pyucp only looks the address up, so a faulty peer cannot use these
frames to reach memory that the user has not mapped.
"""

import contextlib
import operator
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Final

import attrs

from pyucp.base.errors import Unsupported
from pyucp.base.ranges import RangeIndex
from pyucp.dt.memory_types import DeviceMemory
from pyucp.memory.rkey import LAST_SERIAL
from pyucp.transports.base import Capability, Interface, MemoryAccess

if TYPE_CHECKING:
    from pyucp.memory.kept import KeptRegions

# Each new mapping, and each partial run of the garbage collector, rechecks this many buffers that the program held. The
# number is above one, so that unused regions are found faster than new ones are added.
_RECHECKS: Final = 4

# Each function gives the new value from the old value and the operand.
_ATOMIC_OPERATIONS: Final[dict[str, Callable[[int, int], int]]] = {
    "add": operator.add,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "swap": lambda _, value: value,
    "cswap": lambda _, value: value,
}


def _apply_plainly(cell: memoryview, operation: str, value: int, compare: int) -> int:
    """Apply an atomic operation by an ordinary read and write, and return the old value. The caller holds the lock."""
    old = int.from_bytes(cell, "little")
    if operation != "cswap" or old == compare:
        cell[:] = (_ATOMIC_OPERATIONS[operation](old, value) % (1 << 8 * len(cell))).to_bytes(len(cell), "little")
    return old


@attrs.define(eq=False)
class MappedRegion:
    """One range of memory that a user has mapped (`ucp_mem_h`).

    Each interface that opens the range to peers has a `transports.Region` of its own for it.
    """

    address: int
    view: memoryview | DeviceMemory
    access: str  # This is what peers may do: "r", "w" or "rw".
    mapped: bool = True
    # Other processes update a shared region directly, so the table's lock does not make an update atomic.
    shared: bool = False
    borrowed: bool = False  # A borrowed region is the program's own buffer, and was not allocated by `mem_map`.
    serial: int = 0  # The table gives this number, by which the region's remote key differs from an earlier region's.
    keys: dict[int, bytes] = attrs.field(factory=dict)  # These are the transports' keys, by memory domain.
    # This function makes the region's latest `Memory` let go of the buffer.
    on_release: Callable[[], object] | None = None
    # Each of these functions deregisters the region from one interface.
    withdrawals: list[Callable[[], object]] = attrs.field(factory=list)

    @property
    def end(self) -> int:
        return self.address + len(self.view)

    def part(self, address: int, length: int) -> memoryview | DeviceMemory:
        """Return `length` bytes of the region from `address` on, with no copy. The caller has checked the range."""
        start = address - self.address
        if isinstance(self.view, memoryview):
            return self.view[start : start + length]
        return self.view.part(start, start + length)

    def open_on(self, interface: Interface) -> None:
        """Register the region with an interface that takes puts without a key, if it is writable host memory."""
        if "w" in self.access and isinstance(self.view, memoryview):
            with contextlib.suppress(Unsupported):
                self.withdrawals.append(interface.register_at(self.view, self.address, writable=True).deregister)

    def release(self) -> None:
        """Deregister the region from every interface, and let go of its buffer."""
        self.mapped = False
        if self.on_release is not None:
            self.on_release()
        while self.withdrawals:
            self.withdrawals.pop()()
        self.view = memoryview(b"")  # A bytearray cannot be resized while a view of it lives.


class AccessRefused(Exception):
    """A peer's access is not allowed. The message says why, and reveals nothing of regions that it did not touch."""


class RegionTable:
    """All the mapped regions of one context, indexed by address. Regions may overlap.

    The context's workers share the table and may run in different threads, so a lock guards it.
    """

    def __init__(self) -> None:
        self._regions: dict[int, MappedRegion] = {}  # The key is the serial.
        self._last_serial = 0
        self._by_address: RangeIndex[MappedRegion] = RangeIndex()
        self._shared: RangeIndex[MappedRegion] = RangeIndex()  # This indexes only the shared regions.
        # A region whose `Memory` has been dropped waits in `_dropped` to be checked. If the program still holds its
        # buffer, the region moves to `_kept` and is checked again later.
        self._dropped: deque[MappedRegion] = deque()
        self._kept: KeptRegions | None = None
        self._interfaces: list[Interface] = []
        self._lock = threading.Lock()

    def attach(self, interface: Interface) -> None:
        """Register every writable region, present and future, with an interface that takes puts without a key.

        tcp is such an interface when libucp puts to it: the put names only an address, which the interface must be able
        to check. Other interfaces are ignored.
        """
        device = interface.device
        keyless = not device.memory & (MemoryAccess.NEEDS_KEY | MemoryAccess.UNCHECKED)
        if keyless and Capability.PUT_ZCOPY in device.capabilities & ~device.unstated:
            with self._lock:
                self._interfaces.append(interface)
                for region in self._regions.values():
                    region.open_on(interface)

    def detach(self, interface: Interface) -> None:
        """Stop registering new regions with an interface."""
        with self._lock:
            if interface in self._interfaces:
                self._interfaces.remove(interface)

    def add(self, region: MappedRegion) -> None:
        """Open a region to peers, and take the chance to unmap regions that the program has stopped using."""
        with self._lock:
            while not region.serial or region.serial in self._regions:
                region.serial = self._last_serial = self._last_serial % LAST_SERIAL + 1
            self._regions[region.serial] = region
            self._by_address.add(region, region.address, len(region.view))
            if region.shared:
                self._shared.add(region, region.address, len(region.view))
            for interface in self._interfaces:
                region.open_on(interface)
            self._remove_unused(_RECHECKS)

    def reuse(self, new: MappedRegion) -> MappedRegion | None:
        """Return a region that maps the same buffer as `new`, in the same way, and whose `Memory` has gone.

        A program that maps one buffer again and again then does not pile up regions.
        """
        with self._lock:
            return None if self._kept is None else self._kept.reuse(new)

    def remove(self, region: MappedRegion) -> None:
        """Unmap a region. Nothing happens if it is unmapped already."""
        with self._lock:
            self._remove(region)

    def on_dropped(self, region: MappedRegion) -> None:
        """Unmap a region whose `Memory` and views the program has dropped, unless its buffer is still in use.

        The garbage collector calls this method, perhaps while the same thread holds the lock. So the method does not
        wait for the lock; if the lock is taken, the region is left for the next `add`.
        """
        self._dropped.append(region)
        if self._lock.acquire(blocking=False):
            try:
                self._remove_unused(0)
            finally:
                self._lock.release()

    def clear(self) -> None:
        with self._lock:
            for region in list(self._regions.values()):
                self._remove(region)
            self._kept = None

    def resolve(self, address: int, length: int, access: str, serial: int = 0) -> memoryview | DeviceMemory:
        """Return the memory at a range, if one region holds all of it and allows the access.

        Otherwise raise `AccessRefused`. `serial` is that of the peer's key, or 0 if the peer is libucp and sends none.
        """
        with self._lock:
            return self._resolve(address, length, access, serial)

    def update(
        self, address: int, size: int, access: str, operation: str, value: int, compare: int, serial: int = 0
    ) -> int:
        """Apply an atomic operation to the unsigned integer of `size` bytes at `address`, and return its old value."""
        with self._lock:
            cell = self._resolve(address, size, access, serial)
            if not isinstance(cell, memoryview):
                raise AccessRefused("lies in a device's memory, which the host cannot update atomically")
            # Shared memory needs the CPU's own atomics. Every region at this address is considered, because a user may
            # have mapped a part of a shared region again as a plain buffer.
            if self._is_shared(address):
                from pyucp.transports.posix.atomics import apply

                return apply(cell, operation, value, compare)
            return _apply_plainly(cell, operation, value, compare)

    def _resolve(self, address: int, length: int, access: str, serial: int) -> memoryview | DeviceMemory:
        reason = "lies in no mapped region"
        for region in self._by_address.near(address):
            if region.address <= address and address + length <= region.end:
                if serial and serial not in self._regions:
                    raise AccessRefused("has the key of an earlier region, which is no longer mapped")
                if access in region.access:
                    return region.part(address, length)
                reason = f"lies in a region that is mapped with access={region.access!r}"
        raise AccessRefused(reason)

    def _is_shared(self, address: int) -> bool:
        nearby = self._shared.near(address)  # There is usually none, and then no generator is made.
        return bool(nearby) and any(region.address <= address < region.end for region in nearby)

    def _remove(self, region: MappedRegion) -> None:
        if self._regions.get(region.serial) is region:
            self._by_address.discard(region, region.address, len(region.view))
            self._shared.discard(region, region.address, len(region.view))
            region.release()
            del self._regions[region.serial]

    def _on_collection(self, full: bool) -> None:
        """Recheck kept regions after a run of the garbage collector, unless that has interrupted the lock's holder."""
        if self._lock.acquire(blocking=False):
            try:
                self._remove_unused(len(self._regions) if full else _RECHECKS)
            finally:
                self._lock.release()

    def _remove_unused(self, rechecks: int) -> None:
        """Unmap the unused regions among those newly dropped, and over the `rechecks` buffers checked longest ago."""
        for region in self._kept.unused(rechecks) if self._kept is not None else ():
            self._remove(region)
        while self._dropped:
            dropped = self._dropped.popleft()
            for region in self._keep(dropped) if dropped.mapped and dropped.borrowed else [dropped]:
                self._remove(region)

    def _keep(self, region: MappedRegion) -> list[MappedRegion]:
        if self._kept is None:
            # The import is here because that module imports numpy.
            from pyucp.memory.kept import KeptRegions

            self._kept = KeptRegions(self._on_collection)
        return self._kept.keep(region)
