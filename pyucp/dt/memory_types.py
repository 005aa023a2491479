"""Memory that the host cannot address, such as a GPU's (`ucs_memory_type_t`).

It is a datatype iterator like any other, whose slices are copies. So every protocol that packs serves it as it is,
and those that hand a buffer to a lane pass it over. A subclass is one memory type, and has its own protocol tables.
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
    """The values are those of a packed key."""

    HOST = 0
    CUDA = 1


class DeviceMemory(FallibleIterator, abc.ABC):
    """A contiguous range of a device's memory."""

    memory_type: ClassVar[MemoryType]
    copy_cost: ClassVar[Linear]  # of one copy to or from the host: far dearer to start than a memcpy

    def __init__(self, address: int, length: int, *, readonly: bool = False) -> None:
        self.address = address
        self.readonly = readonly
        self._length = length

    @abc.abstractmethod
    def copy_to_host(self, address: int, view: memoryview) -> None:
        """Fill `view`, which is not empty, and return once it is full. Raises `UcpError` if the device fails."""

    @abc.abstractmethod
    def copy_from_host(self, address: int, payload: bytes | memoryview) -> None:
        """The other way. Once it returns, anything on the device sees the bytes."""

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
                self._failure = error  # the rest of the message is consumed unseen, so the sender is not affected

    def part(self, start: int, stop: int) -> Self:
        """Some of the same memory, with no copy."""
        part = copy.copy(self)
        part.address, part._length = self.address + start, stop - start
        return part
