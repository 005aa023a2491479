"""Detects receive buffers that cover some memory twice, where one part of a message would overwrite another."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from pyucp.base.errors import InvalidParam
from pyucp.dt.iov import Iov
from pyucp.dt.iterator import DataIterator
from pyucp.dt.memory_types import address_of
from pyucp.dt.strided import Strided

# numpy may try this many candidates in its search for a shared byte. Ordinary slices need only a few.
_MOST_CANDIDATES: Final = 1_000_000
# Up to this many interleaved arrays are compared pair by pair. For more, such as all the columns of a matrix, that
# would take quadratic time.
_MOST_PAIRED: Final = 8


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
    spans = sorted((address_of(part), len(part)) for part in parts if isinstance(part, memoryview))
    overlap = any(start + length > following for (start, length), (following, _) in itertools.pairwise(spans))
    if not overlap and len(spans) < len(parts):
        overlap = any(map(_any_share_memory, _interleaved([np.asarray(part) for part in parts])))
    if overlap:
        raise InvalidParam("cannot receive into a list whose entries overlap in memory; give each its own buffer")


def _interleaved(arrays: list[NDArray[Any]]) -> Iterator[list[NDArray[Any]]]:
    """Split arrays into groups, such that arrays of different groups lie in different ranges of addresses."""
    group: list[NDArray[Any]] = []
    end = 0
    for (low, high), array in sorted(((_bounds(each), each) for each in arrays if each.size), key=lambda pair: pair[0]):
        if group and low >= end:
            yield group
            group = []
        group.append(array)
        end = max(end, high)
    yield group


def _any_share_memory(arrays: list[NDArray[Any]]) -> bool:
    """Say whether any two of some interleaved arrays share a byte.

    Many arrays are each marked in a map of their address range, which takes time in proportion to their size. The map
    has one flag for each `unit` bytes, the largest size that divides every element, stride and offset.
    """
    if len(arrays) <= _MOST_PAIRED:
        return any(itertools.starmap(_share_memory, itertools.combinations(arrays, 2)))
    lows, highs = zip(*map(_bounds, arrays), strict=True)
    start = min(lows)
    offsets = [array.ctypes.data - start for array in arrays]
    unit = math.gcd(*offsets, *(size for array in arrays for size in (array.itemsize, *array.strides)))
    taken = np.zeros((max(highs) - start) // unit, bool)
    for array, offset in zip(arrays, offsets, strict=True):
        shape, strides = (*array.shape, array.itemsize // unit), (*(stride // unit for stride in array.strides), 1)
        flags = np.ndarray(shape, bool, taken, offset // unit, strides)
        if flags.any():
            return True
        flags[...] = True
    return False


def _bounds(array: NDArray[Any]) -> tuple[int, int]:
    """Return the address of an array's lowest byte, and the address after its highest."""
    reaches = [(count - 1) * stride for count, stride in zip(array.shape, array.strides, strict=True)]
    low = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + array.itemsize


def _host_memory(data: DataIterator) -> Iterator[memoryview | NDArray[Any]]:
    """Yield the views and arrays in host memory to which `data` writes."""
    if isinstance(data, memoryview):
        yield data
    elif isinstance(data, Strided):
        yield from data.arrays()
    elif isinstance(data, Iov):
        for part in data.parts:
            yield from _host_memory(part)


def _share_memory(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Say whether two arrays share a byte. If numpy cannot decide within its limit, assume that they do."""
    try:
        return bool(np.shares_memory(first, second, _MOST_CANDIDATES))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
