"""Memory that a program has opened to its peers' puts, gets and atomics (`ucp_mem_h`).

A peer can reach such memory in three ways. Memory that pyucp allocates is shared if a transport can share it, and a
peer on the same machine then maps it. A device such as an RDMA card serves memory that is registered with it. In any
other case the peer sends frames, and a worker serves them from the context's table of regions (`memory/regions.py`).
The packed remote key has an entry for each memory domain that offers one of the first two ways.
"""

import contextlib
import functools
import mmap
import operator
import weakref
from collections.abc import Callable
from typing import Self

from pyucp.base.errors import InvalidParam, NoMemory, Unsupported
from pyucp.core.forks import ContextLock
from pyucp.core.worker_base import Devices
from pyucp.dt.buffers import Buffer, iterate
from pyucp.dt.memory_types import DeviceMemory, MemoryType, address_of
from pyucp.memory.regions import MappedRegion, RegionTable
from pyucp.memory.rkey import PackedKey, memory_domains
from pyucp.transports.base import Allocation, Device, MemoryAccess, Transport


class Memory:
    """A region that any peer which knows its `address` can reach, until it is unmapped. `Context.mem_map` makes one.

    The region is also unmapped once the program can no longer reach it: when this object, every view from it, and the
    buffer that was mapped, if any, have all been dropped.
    """

    def __init__(
        self,
        table: RegionTable,
        buffer_or_length: Buffer | int,
        access: str,
        locate: Callable[[memoryview], int] = address_of,
        devices: Devices = (),
        lock: ContextLock | None = None,
    ) -> None:
        """Map a buffer or allocate one, register it with the devices that take it, and add it to `table`.

        `locate` gives the address of a buffer. A simulation invents addresses, so that its runs repeat.
        """
        if access not in ("r", "w", "rw"):
            raise InvalidParam(f"access is 'r', 'w' or 'rw', not {access!r}")
        self._table = table
        self._lock = lock or ContextLock()
        self._view: memoryview | None = None
        # A reused region also serves an earlier `Memory` of the same buffer, which was dropped and never unmapped.
        self._reused = False
        domains = memory_domains(device for _, device in devices)
        keyed = [(transport, device) for transport, device in devices if _has_keys(device)]
        if not _is_length(buffer_or_length):
            given = _plain_view(buffer_or_length, access)
            if isinstance(given, memoryview):
                region = MappedRegion(locate(given), _view_of_new_array(given), access, borrowed=True)
                if (earlier := table.reuse(region)) is not None:
                    region, self._reused = earlier, True
            else:
                region = MappedRegion(given.address, given, access, borrowed=True)
        elif access == "rw" and (shared := _allocate_shared(buffer_or_length, keyed)):
            # A peer that maps shared memory can both read and write it, so any narrower access gets private memory.
            device, allocation = shared
            region = MappedRegion(allocation.region.address, allocation.view, access, shared=True)
            region.keys[domains[device]] = allocation.region.key
            region.withdrawals.append(allocation.region.deregister)
        else:
            view = _allocate(buffer_or_length)
            region = MappedRegion(locate(view), view, access)
        self._region, self._address, self._length = region, region.address, len(region.view)
        if self._reused:
            self._watch_for_drop()
            return
        try:
            for transport, device in keyed:
                if MemoryAccess.REGISTERS in device.memory and domains[device] not in region.keys:
                    self._register(transport, device, domains[device])
            self._watch_for_drop()
            table.add(region)
        except BaseException:
            table.remove(region)
            region.release()
            raise

    @property
    def address(self) -> int:
        """The address of the first byte in this process. A peer adds an offset to it to make a remote address."""
        return self._address

    @property
    def length(self) -> int:
        """The size of the region in bytes."""
        return self._length

    @property
    def view(self) -> memoryview:
        """A view of the region's bytes. The region is not unmapped as dropped while the program holds one."""
        view = self._view
        self._mapped()
        if view is None:
            raise Unsupported("the host has no view of a device's memory; use the buffer that was mapped")
        return view[:]

    def pack_rkey(self) -> bytes:
        """Give the bytes that a peer, pyucp or libucp, passes to `unpack_rkey`. The peer needs `address` too."""
        with self._lock.rlock:
            view = self._mapped().view
        memory_type = MemoryType.HOST if isinstance(view, memoryview) else view.memory_type
        return PackedKey(self._region.keys, memory_type, self._region.serial).pack()

    def unmap(self) -> None:
        """Close the region to peers. The views that the program holds stay valid."""
        with self._lock.rlock:
            if self._reused:
                self._view = None
            else:
                self._table.remove(self._region)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unmap()

    def __repr__(self) -> str:
        state = f"access={self._region.access!r}" if self._is_mapped() else "unmapped"
        return f"<Memory of {self._length} bytes at {self._address:#x}, {state}>"

    def _watch_for_drop(self) -> None:
        """Arrange for the table to hear when this object and all the views that it gave out have been dropped.

        A finalizer on this object would run while views were still in use. So the object and its views all hold one
        array, and the finalizer is on that.
        """
        region = self._region
        if isinstance(region.view, memoryview):
            self._view = _view_of_new_array(region.view)
            finalizer = weakref.finalize(self._view.obj, self._table.on_dropped, region)
            finalizer.atexit = False
            region.on_release = functools.partial(_forget_view, weakref.ref(self), finalizer.detach)

    def _register(self, transport: Transport, device: Device, domain: int) -> None:
        """Register the region with a device, and keep the entry that the device gives for the remote key.

        A registration always allows reads, so write-only memory is not registered. The workers serve that memory by
        frames, and also any that the device refuses.
        """
        region = self._region
        if "r" in region.access and len(region.view) and isinstance(region.view, memoryview):
            with contextlib.suppress(Unsupported, NoMemory):
                opened = transport.register(device, region.view, region.address, writable="w" in region.access)
                region.withdrawals.append(opened.deregister)
                region.keys[domain] = opened.key

    def _is_mapped(self) -> bool:
        return self._region.mapped and not (self._reused and self._view is None)

    def _mapped(self) -> MappedRegion:
        """Give the region, and raise if it has been unmapped."""
        if not self._is_mapped():
            raise InvalidParam("the memory has been unmapped")
        return self._region


def _view_of_new_array(view: memoryview) -> memoryview:
    """Give the same bytes as a view whose `obj` is a new array, held only by this view and those made from it."""
    import numpy as np

    return np.frombuffer(view, np.uint8).data


def _forget_view(reference: "weakref.ref[Memory]", stop_watching: Callable[[], object]) -> None:
    """Drop the view of a `Memory` that has been unmapped, so that to keep the object does not keep its buffer."""
    stop_watching()
    if (memory := reference()) is not None:
        memory._view = None


def _is_length(argument: object) -> bool:
    """Say whether the argument of `mem_map` is a length and not a buffer.

    Neither test is enough alone: a numpy integer is also a buffer, and a numpy array also has `__index__`.
    """
    return hasattr(argument, "__index__") and not hasattr(argument, "__len__")


def _has_keys(device: Device) -> bool:
    """Say whether a device reaches memory by an entry in the remote key, and only the memory that the entry names."""
    return MemoryAccess.NEEDS_KEY in device.memory and MemoryAccess.UNCHECKED not in device.memory


def _allocate_shared(length: int, devices: Devices) -> tuple[Device, Allocation] | None:
    """Allocate memory that peers can map, from the first transport that is able to. Give None if none is."""
    for transport, device in devices:
        if MemoryAccess.ALLOCATES in device.memory and length > 0:
            with contextlib.suppress(Unsupported, NoMemory):
                return device, transport.allocate(operator.index(length))
    return None


def _allocate(length: int) -> memoryview:
    """Allocate private memory that is filled with zeros. An anonymous mapping is aligned, as atomics need."""
    length = operator.index(length)
    if length < 0:
        raise InvalidParam(f"cannot allocate {length} bytes")
    try:
        return memoryview(mmap.mmap(-1, length) if length else bytearray())
    except (OSError, OverflowError) as error:
        raise NoMemory(f"cannot allocate {length} bytes: {error}") from None


def _plain_view(buffer: Buffer, access: str) -> memoryview | DeviceMemory:
    """Give a buffer as one run of bytes, and raise if it is not contiguous or cannot be written as `access` needs."""
    view = iterate(buffer, False)
    if not isinstance(view, memoryview | DeviceMemory):
        raise InvalidParam(
            "only one buffer that is contiguous in C order can be mapped, and no view of some fields of its records;"
            " peers address it by byte"
        )
    if view.readonly and "w" in access:
        raise InvalidParam(f"a read-only {type(buffer).__name__} can be mapped only with access='r'")
    return view
