"""Memory that a user has opened to peers (`ucp_mem_h`)."""

import mmap
import operator
from collections.abc import Callable
from typing import Self

from pyucp.base.errors import InvalidParam, NoMemory
from pyucp.dt.buffers import Buffer, iterate
from pyucp.memory.regions import Region, RegionTable, address_of
from pyucp.memory.rkey import PackedKey


class Memory:
    """Made by `Context.mem_map`. Until it is unmapped, any peer that knows `address` can reach it."""

    def __init__(
        self,
        table: RegionTable,
        buffer_or_length: Buffer | int,
        access: str,
        locate: Callable[[memoryview], int] = address_of,
    ) -> None:
        if access not in ("r", "w", "rw"):
            raise InvalidParam(f"access is 'r', 'w' or 'rw', not {access!r}")
        view = _allocate(buffer_or_length) if _is_length(buffer_or_length) else _plain_view(buffer_or_length, access)
        self._table = table
        self._address, self._length = locate(view), len(view)
        self._region = Region(self._address, view, access)
        table.add(self._region)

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
        return self._mapped().view[:]

    def pack_rkey(self) -> bytes:
        """What a peer, pyucp or libucp, passes to `unpack_rkey`. Carry it there, with `address`, by any means."""
        self._mapped()
        return PackedKey().pack()

    def unmap(self) -> None:
        """Close it to peers. Views that the user holds stay valid."""
        self._table.remove(self._region)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.unmap()

    def __repr__(self) -> str:
        state = f"access={self._region.access!r}" if self._region.mapped else "unmapped"
        return f"<Memory of {self._length} bytes at {self._address:#x}, {state}>"

    def _mapped(self) -> Region:
        if not self._region.mapped:
            raise InvalidParam("the memory has been unmapped")
        return self._region


def _is_length(argument: object) -> bool:
    # A numpy integer is a buffer too, and an array with no dimensions is an index too.
    return hasattr(argument, "__index__") and not hasattr(argument, "__len__")


def _allocate(length: int) -> memoryview:
    length = operator.index(length)
    if length < 0:
        raise InvalidParam(f"cannot allocate {length} bytes")
    try:
        return memoryview(mmap.mmap(-1, length) if length else bytearray())
    except (OSError, OverflowError) as error:
        raise NoMemory(f"cannot allocate {length} bytes: {error}") from None


def _plain_view(buffer: Buffer, access: str) -> memoryview:
    view = iterate(buffer, False)
    if not isinstance(view, memoryview):
        raise InvalidParam("only one buffer that is contiguous in C order can be mapped; peers address it by byte")
    if view.readonly and "w" in access:
        raise InvalidParam(f"a read-only {type(buffer).__name__} can be mapped only with access='r'")
    return view
