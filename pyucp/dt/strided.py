"""The datatype iterator for numpy arrays that are not contiguous in C order."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Strided:
    """An array of any layout, seen as its elements in C index order.

    The array is packed one fragment at a time, so a large one needs no second copy in memory. A fragment may start or
    end inside an element.
    """

    def __init__(self, array: NDArray[Any]) -> None:
        self._size = size = int(array.itemsize)
        # Elements are only copied, never interpreted, and numpy copies integers faster than opaque records.
        self._array: NDArray[Any] = array.view(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")

    def __len__(self) -> int:
        return self._array.nbytes

    def __getitem__(self, span: slice) -> memoryview:
        """Pack all the elements that `span` touches, and return the bytes of `span` from among them."""
        start, stop, _ = span.indices(len(self))
        first, last = start // self._size, -(-stop // self._size)
        packed = self._allocate(last - first)
        for block, flat in self._pair(packed, first):
            self._copy(flat, block)
        return packed.view(np.uint8).data[start - first * self._size : stop - first * self._size]

    def __setitem__(self, span: slice, payload: bytes | memoryview) -> None:
        start, stop, _ = span.indices(len(self))
        before, after = start % self._size, -stop % self._size
        # Only whole elements can be written, so a partial one at either end is filled out with its present bytes.
        if before or after:
            payload = b"".join((self[start - before : start], payload, self[stop : stop + after]))
        for block, flat in self._pair(np.frombuffer(payload, self._array.dtype), start // self._size):
            self._copy(block, flat)

    def arrays(self) -> list[NDArray[Any]]:
        """Return views of all the memory that this iterator reads and writes."""
        return [self._array]

    def _allocate(self, count: int) -> NDArray[Any]:
        return np.empty(count, self._array.dtype)

    def _copy(self, destination: NDArray[Any], source: NDArray[Any]) -> None:
        destination[...] = source

    def _pair(self, packed: NDArray[Any], first: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Yield each block of the array that `packed` stands for, with its part of `packed` in the same shape.

        `packed` is a flat array of the elements from index `first` on.
        """
        done = 0
        for block in _blocks(self._array, first, first + len(packed)):
            yield block, packed[done : done + block.size].reshape(block.shape)
            done += block.size


def _blocks(array: NDArray[Any], start: int, stop: int) -> Iterator[NDArray[Any]]:
    """Yield views that cover the elements `start:stop` in C order: the end of a row, whole rows, the start of a row.

    numpy copies each view in one call, so the Python work grows with the number of axes and not of elements.
    """
    if start >= stop:
        return
    if array.ndim == 1:
        yield array[start:stop]
        return
    row_size = array[0].size
    (first_row, into_first), (last_row, into_last) = divmod(start, row_size), divmod(stop, row_size)
    if first_row == last_row:
        yield from _blocks(array[first_row], into_first, into_last)
        return
    if into_first:
        yield from _blocks(array[first_row], into_first, row_size)
        first_row += 1
    yield array[first_row:last_row]
    if into_last:
        yield from _blocks(array[last_row], 0, into_last)
