"""Arrays of records that have gaps between their fields.

A gap is either padding or a field that the view leaves out: numpy makes `table[["x", "z"]]` by keeping the record's
size and offsets and forgetting the other fields. Padding travels with its record, so that the array needs no copy.
A field that was left out is not part of the buffer, so it is never read or written, and zeros travel in its place.
Either way a record takes `itemsize` bytes on the wire, and the receiver can view them with the same dtype.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyucp.dt.strided import Strided

Dtype: TypeAlias = np.dtype[Any]


class Fields(Strided):
    """The datatype iterator that moves the fields of each record, and leaves the gaps between them alone.

    It views the array through a dtype that has one opaque field for each run of adjacent fields.
    """

    def __init__(self, array: NDArray[Any]) -> None:
        super().__init__(array)
        runs = _runs(array.dtype)
        self._names = [f"run{number}" for number in range(len(runs))]
        formats, offsets = [f"V{len(run)}" for run in runs], [run.start for run in runs]
        layout = np.dtype({"names": self._names, "formats": formats, "offsets": offsets, "itemsize": array.itemsize})
        self._array = self._array.view(layout)

    def arrays(self) -> list[NDArray[Any]]:
        return [self._array[name] for name in self._names]

    def _allocate(self, count: int) -> NDArray[Any]:
        """Return zeroed records, so that no uninitialised memory is sent in the gaps."""
        return np.zeros(count, self._array.dtype)

    def _copy(self, destination: NDArray[Any], source: NDArray[Any]) -> None:
        for name in self._names:
            destination[name] = source[name]


@functools.lru_cache(maxsize=256)
def has_gaps(dtype: Dtype) -> bool:
    """Say whether an element of `dtype` has bytes that belong to no field."""
    return sum(map(len, _runs(dtype))) < dtype.itemsize


def must_skip_gaps(array: Any, writing: bool) -> bool:
    """Say whether the gaps in the records of `array` may hold data that is not the array's own.

    The gaps are padding only if the array from which it was taken has the same records. Otherwise they may be fields
    that the view leaves out. That holds for a view of plain bytes too, since numpy does not keep the views in between.
    """
    dtype = array.dtype
    if not has_gaps(dtype):
        return False
    original = _original(array)
    if not _contains(original.dtype, dtype):
        return True
    if original.flags.owndata:
        return False
    # The program laid these records over another object's memory, as `frombuffer` does. They count as whole records if
    # C would lay them out so. Even then the gaps are not written, since that memory is not the array's own.
    return writing or not gaps_look_like_padding(dtype)


@functools.lru_cache(maxsize=256)
def gaps_look_like_padding(dtype: Dtype) -> bool:
    """Say whether every gap is one that a C compiler would leave, to align the next field or the next record."""
    dtype = dtype.base
    if dtype.fields is None or not has_gaps(dtype):
        return True
    fields = sorted(((field[1], field[0]) for field in dtype.fields.values()), key=lambda field: field[0])
    end = 0
    for start, following in [*fields, (dtype.itemsize, dtype)]:
        alignment = max(member.alignment for member in _members(following))
        if start > end and start != end + -end % alignment:
            return False
        end = max(end, start + following.itemsize)
    return all(gaps_look_like_padding(field) for _, field in fields)


def _original(array: Any) -> Any:
    """Return the array from which `array` was taken, through any number of views."""
    original = array
    while array is not None:
        if isinstance(array, np.ndarray):
            original = array
        array = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return original


def _contains(outer: Dtype, inner: Dtype) -> bool:
    """Say whether `inner` is `outer`, or the dtype of one of its fields at any depth."""
    return outer is inner or any(member == inner for member in _members(outer))


def _members(dtype: Dtype) -> Iterator[Dtype]:
    """Yield the dtype itself, and those of its fields at any depth."""
    yield dtype.base
    for name in dtype.base.names or ():
        yield from _members(dtype.base[name])


@functools.lru_cache(maxsize=256)
def _runs(dtype: Dtype) -> tuple[range, ...]:
    """Return the ranges of bytes in one element that belong to fields, in order, with adjacent ranges joined."""
    if dtype.subdtype is not None and has_gaps(dtype.base):
        parts = [(dtype.base, index * dtype.base.itemsize) for index in range(math.prod(dtype.shape))]
    elif dtype.fields is not None and dtype.kind == "V":
        parts = [(field[0], field[1]) for field in dtype.fields.values()]
    else:
        return (range(dtype.itemsize),) if dtype.itemsize else ()
    runs: list[range] = []
    for start, stop in sorted((at + run.start, at + run.stop) for part, at in parts for run in _runs(part)):
        if runs and start <= runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(stop, runs[-1].stop))
        else:
            runs.append(range(start, stop))
    return tuple(runs)
