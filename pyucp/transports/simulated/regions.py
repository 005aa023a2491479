"""Keeps the memory that a simulated interface has opened to put and get."""

import itertools
from functools import partial
from typing import Final

from pyucp.base.errors import InvalidParam
from pyucp.base.status import Status
from pyucp.transports.base import Region

_PAGE: Final = 4096


class Regions:
    """A table of regions, by key. Addresses are made up, since real ones would differ from run to run."""

    def __init__(self, interface_number: int) -> None:
        self._keys = (f"{interface_number}.{serial}".encode() for serial in itertools.count())
        self._next_address = 1 << 32
        # Each has an address, memory, and whether it is writable.
        self._live: dict[bytes, tuple[int, memoryview, bool]] = {}

    def register(self, view: memoryview, writable: bool, address: int | None = None) -> Region:
        """Add a region. Unless `address` is given it gets a new one, with a gap after it that catches overruns."""
        if not view.c_contiguous:
            raise InvalidParam("a region must be contiguous")
        if writable and view.readonly:
            raise InvalidParam("a read-only buffer cannot be registered as writable")
        if address is None:
            address = self._next_address
            self._next_address += (view.nbytes // _PAGE + 2) * _PAGE
        key = next(self._keys)
        self._live[key] = address, view.cast("B"), writable
        return Region(address, key, partial(self._live.pop, key, None))

    def __contains__(self, key: bytes) -> bool:
        return key in self._live

    def find(self, key: bytes, address: int, length: int, *, write: bool) -> memoryview:
        """Give the bytes that a peer names, or raise `InvalidParam` if it has no right to them."""
        if key not in self._live:
            raise InvalidParam("its key names no live region", Status.INVALID_ADDR)
        start, view, writable = self._live[key]
        if not start <= address <= start + len(view) - length:
            raise InvalidParam(
                f"{length} bytes at {address:#x} are outside the region of {len(view)} bytes at {start:#x}",
                Status.INVALID_ADDR,
            )
        if write and not writable:
            raise InvalidParam("the region is not writable", Status.INVALID_ADDR)
        return view[address - start : address - start + length]

    def clear(self) -> None:
        self._live.clear()
