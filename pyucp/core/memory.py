"""Memory that a user has opened to peers (`ucp_mem_h`)."""

import contextlib
import functools
import mmap
import operator
import weakref
from collections.abc import Callable
from typing import Final, Self

from pyucp.base.errors import InvalidParam, NoMemory, Unsupported
from pyucp.core.forks import ContextLock
from pyucp.core.worker_base import Devices
from pyucp.dt.buffers import Buffer, iterate
from pyucp.dt.memory_types import DeviceMemory, MemoryType
from pyucp.memory.regions import MappedRegion, RegionTable, address_of
from pyucp.memory.rkey import PackedKey, memory_domains
from pyucp.transports.base import Allocation, Device, MemoryAccess, Transport

_NO_SYSTEM_DEVICE: Final = b"\xff"  # libucp ends a key that has entries with the device where the memory is


class Memory:
    """Made by `Context.mem_map`. Until it is unmapped, any peer that knows `address` can reach it.

    It is also unmapped once the program can no longer reach it: when this object, every view from it, and the buffer
    that was mapped, if any, have all been dropped.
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
        if access not in ("r", "w", "rw"):
            raise InvalidParam(f"access is 'r', 'w' or 'rw', not {access!r}")
        self._table = table
        self._lock = lock or ContextLock()
        self._view: memoryview | None = None
        self._keys: dict[int, bytes] = {}
        domains = memory_domains(device for _, device in devices)
        keyed = [(transport, device) for transport, device in devices if _has_keys(device)]
        if not _is_length(buffer_or_length):
            given = _plain_view(buffer_or_length, access)
            if isinstance(given, memoryview):
                region = MappedRegion(locate(given), _through_new_array(given), access, borrowed=True)
            else:
                region = MappedRegion(given.address, given, access, borrowed=True)
        elif access == "rw" and (shared := _allocate_shared(buffer_or_length, keyed)):  # whoever maps it can do all
            device, allocation = shared
            self._keys[domains[device]] = allocation.region.key
            region = MappedRegion(allocation.region.address, allocation.view, access, shared=True)
            region.withdrawals.append(allocation.region.deregister)
        else:
            view = _allocate(buffer_or_length)
            region = MappedRegion(locate(view), view, access)
        self._region, self._address, self._length = region, region.address, len(region.view)
        try:
            for transport, device in keyed:
                if MemoryAccess.REGISTERS in device.memory and domains[device] not in self._keys:
                    self._register(transport, device, domains[device])
            self._watch_for_drop()
            table.add(region)
        except BaseException:
            table.remove(region)
            region.release()
            raise

    @property
    def address(self) -> int:
        """Where it starts in this process. A peer's remote addresses count from here."""
        return self._address

    @property
    def length(self) -> int:
        return self._length

    @property
    def view(self) -> memoryview:
        """Its bytes."""
        view = self._view
        self._mapped()
        if view is None:
            raise Unsupported("the host has no view of a device's memory; use the buffer that was mapped")
        return view[:]

    def pack_rkey(self) -> bytes:
        """What a peer, pyucp or libucp, passes to `unpack_rkey`. Carry it there, with `address`, by any means."""
        with self._lock.rlock:
            view = self._mapped().view
        memory_type = MemoryType.HOST if isinstance(view, memoryview) else view.memory_type
        return PackedKey(self._keys, memory_type).pack() + (_NO_SYSTEM_DEVICE if self._keys else b"")

    def unmap(self) -> None:
        """Close it to peers. Views that the user holds stay valid."""
        with self._lock.rlock:
            self._table.remove(self._region)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unmap()

    def __repr__(self) -> str:
        state = f"access={self._region.access!r}" if self._region.mapped else "unmapped"
        return f"<Memory of {self._length} bytes at {self._address:#x}, {state}>"

    def _watch_for_drop(self) -> None:
        """This object and the views that it gives out hold one array, whose end tells the table that all are gone."""
        region = self._region
        if isinstance(region.view, memoryview):
            self._view = _through_new_array(region.view)
            finalizer = weakref.finalize(self._view.obj, self._table.on_dropped, region)
            finalizer.atexit = False
            region.withdrawals += functools.partial(_forget_view, weakref.ref(self)), finalizer.detach

    def _register(self, transport: Transport, device: Device, domain: int) -> None:
        """What a device will not take, or cannot hold to its rights, the workers serve."""
        region = self._region
        if "r" in region.access and len(region.view) and isinstance(region.view, memoryview):
            with contextlib.suppress(Unsupported, NoMemory):
                opened = transport.register(device, region.view, region.address, writable="w" in region.access)
                region.withdrawals.append(opened.deregister)
                self._keys[domain] = opened.key

    def _mapped(self) -> MappedRegion:
        if not self._region.mapped:
            raise InvalidParam("the memory has been unmapped")
        return self._region


def _through_new_array(view: memoryview) -> memoryview:
    """The same bytes, as a view whose `obj` is an array that only this view and those made from it hold."""
    import numpy as np

    return np.frombuffer(view, np.uint8).data


def _forget_view(reference: "weakref.ref[Memory]") -> None:
    """A `Memory` that is unmapped but kept must hold neither the buffer nor a mapping."""
    if (memory := reference()) is not None:
        memory._view = None


def _is_length(argument: object) -> bool:
    # A numpy integer is a buffer too, and an array with no dimensions is an index too.
    return hasattr(argument, "__index__") and not hasattr(argument, "__len__")


def _has_keys(device: Device) -> bool:
    return MemoryAccess.NEEDS_KEY in device.memory and MemoryAccess.UNCHECKED not in device.memory


def _allocate_shared(length: int, devices: Devices) -> tuple[Device, Allocation] | None:
    for transport, device in devices:
        if MemoryAccess.ALLOCATES in device.memory and length > 0:
            with contextlib.suppress(Unsupported, NoMemory):
                return device, transport.allocate(operator.index(length))
    return None


def _allocate(length: int) -> memoryview:
    length = operator.index(length)
    if length < 0:
        raise InvalidParam(f"cannot allocate {length} bytes")
    try:
        return memoryview(mmap.mmap(-1, length) if length else bytearray())
    except (OSError, OverflowError) as error:
        raise NoMemory(f"cannot allocate {length} bytes: {error}") from None


def _plain_view(buffer: Buffer, access: str) -> memoryview | DeviceMemory:
    view = iterate(buffer, False)
    if not isinstance(view, memoryview | DeviceMemory):
        raise InvalidParam(
            "only one buffer that is contiguous in C order can be mapped, and no view of some fields of its records;"
            " peers address it by byte"
        )
    if view.readonly and "w" in access:
        raise InvalidParam(f"a read-only {type(buffer).__name__} can be mapped only with access='r'")
    return view
