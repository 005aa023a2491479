"""Detects receive buffers that cover some memory twice, where one part of a message would overwrite another."""

import itertools
from collections.abc import Iterator
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from pyucp.base.errors import InvalidParam
from pyucp.dt.iov import Iov
from pyucp.dt.iterator import DataIterator
from pyucp.dt.strided import Strided

# numpy may try this many candidates in its search for a shared byte. Ordinary slices need only a few.
_MOST_CANDIDATES: Final = 1_000_000
# In a list with strided entries, each entry is compared with this many that follow it in memory. Comparing every pair
# would take quadratic time for a list of all the columns of a matrix.
_NEIGHBOURS: Final = 8


def overlaps_itself(array: NDArray[Any]) -> bool:
    """Say whether two elements of an array share a byte, as those of a broadcast array do.

    Strides are constant, so a pair that overlaps can be shifted until one of them has index 0 on the first axis where
    they differ. It is therefore enough to compare the first slice with the rest, axis by axis.
    """
    while array.ndim and array.size:
        if _share_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def check_entries_apart(iov: Iov) -> None:
    """Refuse a list to receive into if its entries overlap, as those of `[bytearray(8)] * 3` do."""
    parts = list(_host_memory(iov))
    spans = sorted((_address(part), len(part)) for part in parts if isinstance(part, memoryview))
    overlap = any(start + length > following for (start, length), (following, _) in itertools.pairwise(spans))
    if not overlap and len(spans) < len(parts):
        arrays = sorted(map(np.asarray, parts), key=lambda array: array.ctypes.data)
        nearby = (pair for step in range(1, _NEIGHBOURS + 1) for pair in zip(arrays, arrays[step:], strict=False))
        overlap = any(itertools.starmap(_share_memory, nearby))
    if overlap:
        raise InvalidParam("cannot receive into a list whose entries overlap in memory; give each its own buffer")


def _host_memory(data: DataIterator) -> Iterator[memoryview | NDArray[Any]]:
    """Yield the views and arrays in host memory to which `data` writes."""
    if isinstance(data, memoryview):
        yield data
    elif isinstance(data, Strided):
        yield from data.arrays()
    elif isinstance(data, Iov):
        for part in data.parts:
            yield from _host_memory(part)


def _address(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).__array_interface__["data"][0])


def _share_memory(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Say whether two arrays share a byte. If numpy cannot decide within its limit, assume that they do."""
    try:
        return bool(np.shares_memory(first, second, _MOST_CANDIDATES))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
