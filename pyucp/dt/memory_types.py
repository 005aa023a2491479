"""Memory that the host cannot address, such as a GPU's (`ucs_memory_type_t`).

Device memory is a datatype iterator whose slices are copies to and from the host. So every protocol that packs its data
works with device memory unchanged, and a protocol that hands the user's buffer to a lane is not selected for it. Each
subclass of `DeviceMemory` is one memory type, and gets protocol tables of its own.
"""

import abc
import copy
import enum
from typing import ClassVar, Self

from pyucp.base.errors import UcpError
from pyucp.base.linear import Linear
from pyucp.dt.generic import PackFailed
from pyucp.dt.iterator import FallibleIterator


class MemoryType(enum.IntEnum):
    """The kinds of memory, numbered as libucp numbers them in a packed remote key."""

    HOST = 0
    CUDA = 1


class DeviceMemory(FallibleIterator, abc.ABC):
    """The datatype iterator over a contiguous range of a device's memory. A subclass supplies the two copies."""

    memory_type: ClassVar[MemoryType]
    # This is the time of one copy to or from the host, by size. Its fixed part is far larger than a memcpy's.
    copy_cost: ClassVar[Linear]

    def __init__(self, address: int, length: int, *, readonly: bool = False) -> None:
        self.address = address
        self.readonly = readonly
        self._length = length

    @abc.abstractmethod
    def copy_to_host(self, address: int, view: memoryview) -> None:
        """Fill `view`, which is not empty, from the device's `address`, and return once it is full.

        Raise `UcpError` if the device fails.
        """

    @abc.abstractmethod
    def copy_from_host(self, address: int, payload: bytes | memoryview) -> None:
        """Copy `payload` to the device's `address`, and return once all work on the device would see it."""

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> memoryview:
        start, stop, _ = span.indices(self._length)
        view = memoryview(bytearray(max(0, stop - start)))
        if view:
            try:
                self.copy_to_host(self.address + start, view)
            except UcpError as error:
                raise PackFailed(error) from None
        return view

    def __setitem__(self, span: slice, payload: bytes | memoryview) -> None:
        start, stop, _ = span.indices(self._length)
        if len(payload) != max(0, stop - start):
            raise ValueError(f"{len(payload)} bytes cannot replace bytes {start} to {stop} of a device's memory")
        if len(payload) and self._failure is None:
            try:
                self.copy_from_host(self.address + start, payload)
            except UcpError as error:
                # The rest of the message is discarded, so the sender is not affected. `finish` reports the error.
                self._failure = error

    def part(self, start: int, stop: int) -> Self:
        """Return an iterator over bytes `start` to `stop` of the same memory. No data is copied."""
        part = copy.copy(self)
        part.address, part._length = self.address + start, stop - start
        return part


def address_of(view: memoryview) -> int:
    """Return the address of a view's first byte.

    This uses numpy, unlike `transports/pointers.py`, because mapped memory must work in a Python that has no ctypes.
    """
    import numpy as np

    address: int = np.frombuffer(view, np.uint8).__array_interface__["data"][0]
    return address
