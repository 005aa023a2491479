"""A numpy array's dtype and shape on the wire. They travel as a Python literal, as in a .npy file; nothing is pickled.

This module imports numpy, so the others import it only when they meet an array.
"""

import ast
import functools
import math
import struct
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

import pyucp

Array: TypeAlias = NDArray[Any]

_LENGTH: Final = struct.Struct("<H")
_LONGEST_LAYOUT: Final = 60_000
_ALIGNMENT: Final = 64


class Layout(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, data: bytes | bytearray | memoryview) -> Array:
        if len(data) != self.nbytes:
            raise pyucp.ProtocolError(f"an array of {self} came with {len(data)} bytes, not {self.nbytes}")
        try:
            return np.ndarray(self.shape, self.dtype, data)
        except ValueError as error:
            raise pyucp.ProtocolError(f"there can be no array of {self}: {error}") from None

    def __str__(self) -> str:
        return f"shape {self.shape} and dtype {self.dtype}"


def checked(value: Any) -> Array:
    """`value` as an array that can be sent. It is copied only if it is no array."""
    if hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray):
        raise pyucp.InvalidParam("a masked array would lose its mask; send its data and its mask as two arrays")
    array = np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    if array.dtype.hasobject:
        what = f"an array of dtype {array.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise pyucp.InvalidParam(f"{what} is not plain data, and a World pickles nothing; give an array of numbers")
    return array


def as_bytes(array: Array) -> Array:
    """The bytes in C order: a view if the array is contiguous, or else a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def of_bytes(data: memoryview) -> Array:
    return np.ndarray(len(data), np.uint8, data)


@functools.lru_cache(maxsize=256)
def pack_layout(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    packed = repr((dtype_to_descr(dtype), shape)).encode()
    if len(packed) > _LONGEST_LAYOUT or parse_layout(packed).dtype != dtype:
        raise pyucp.InvalidParam(f"the dtype {dtype} cannot be described to another rank; send a view of its bytes")
    return packed


@functools.lru_cache(maxsize=256)
def parse_layout(packed: bytes) -> Layout:
    try:
        description, shape = ast.literal_eval(packed.decode())
        dtype = descr_to_dtype(description)
    except Exception as error:  # neither of the two says what it raises
        raise pyucp.ProtocolError(f"an array's dtype and shape cannot be read: {error!r}") from None
    sound = type(shape) is tuple and all(type(length) is int and length >= 0 for length in shape)
    if not sound or dtype.hasobject:
        raise pyucp.ProtocolError(f"an array cannot have the dtype and shape {packed[:100]!r}")
    return Layout(dtype, shape)


def pack(array: Array) -> list[Any]:
    """The buffers of one message: the layout, padded so that the receiver can use the data where it lands."""
    layout = pack_layout(array.dtype, array.shape)
    head = _LENGTH.pack(len(layout)) + layout
    head += bytes(-len(head) % _ALIGNMENT)
    return [head, as_bytes(array)] if array.nbytes else [head]


def unpack(message: memoryview) -> Array:
    end = _LENGTH.size + int.from_bytes(message[: _LENGTH.size], "little")
    return parse_layout(bytes(message[_LENGTH.size : end])).view(message[end + -end % _ALIGNMENT :])
