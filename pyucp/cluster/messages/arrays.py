"""This module puts a numpy array's dtype and shape on the wire.

They travel as a Python literal, as in a .npy file, so nothing from a peer is unpickled. The module imports numpy, so a
World imports it only when the program first passes an array.
"""

import ast
import contextlib
import functools
import math
import struct
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray

import pyucp
from pyucp.dt.records import has_gaps

Array: TypeAlias = NDArray[Any]

_LENGTH: Final = struct.Struct("<H")
_LONGEST_LAYOUT: Final = 60_000
_ALIGNMENT: Final = 64


class Layout(NamedTuple):
    """A layout is the dtype and shape of an array, without its data."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, data: bytes | bytearray | memoryview) -> Array:
        """Return a peer's bytes as an array of this layout, with no copy. Their length is checked first."""
        if len(data) != self.nbytes:
            raise pyucp.ProtocolError(f"an array of {self} came with {len(data)} bytes, not {self.nbytes}")
        try:
            return np.ndarray(self.shape, self.dtype, data)
        except ValueError as error:
            raise pyucp.ProtocolError(f"there can be no array of {self}: {error}") from None

    def __str__(self) -> str:
        return f"shape {self.shape} and dtype {self.dtype}"


def raw_bytes(array: Array) -> Array:
    """Return a flat view, as bytes, of all the memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8)


def is_dense(array: Array) -> bool:
    """Return whether the array's memory is its elements in C order, and nothing else."""
    return array.flags.c_contiguous and (array.dtype.names is None or not has_gaps(array.dtype))


def as_bytes(array: Array) -> Array:
    """Return the bytes to send, in C order: a view of a dense array, or else a copy with zeros between the fields."""
    if is_dense(array):
        return raw_bytes(array)
    copy = (np.zeros if has_gaps(array.dtype) else np.empty)(array.shape, array.dtype)
    assign(copy, array)
    return raw_bytes(copy)


def assign(target: Array, source: Array) -> None:
    """Copy the elements. Records go a field at a time, since the bytes between the fields may be other fields."""
    if target.dtype.names is None or not has_gaps(target.dtype):
        target[...] = source
    else:
        for name in target.dtype.names:
            assign(target[name], source[name])


def of_bytes(data: memoryview) -> Array:
    return np.ndarray(len(data), np.uint8, data)


@functools.lru_cache(maxsize=256)
def pack_layout(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """Encode a dtype and shape. A dtype that the receiver could not rebuild exactly is refused here."""
    # numpy raises ValueError for a dtype whose fields are out of order.
    with contextlib.suppress(ValueError, pyucp.ProtocolError):
        packed = repr((dtype_to_descr(dtype), shape)).encode()
        if len(packed) <= _LONGEST_LAYOUT and parse_layout(packed).dtype == dtype:
            return packed
    advice = "a view of its bytes" if dtype.names is None else "a copy made by numpy.lib.recfunctions.repack_fields"
    raise pyucp.InvalidParam(f"the dtype {dtype} cannot be described to another rank; send {advice}")


@functools.lru_cache(maxsize=256)
def parse_layout(packed: bytes) -> Layout:
    """Decode a peer's dtype and shape. A dtype that holds Python objects is refused, since its bytes are pointers."""
    try:
        description, shape = ast.literal_eval(packed.decode())
        dtype = descr_to_dtype(description)
    # Neither `literal_eval` nor `descr_to_dtype` documents all that it raises.
    except Exception as error:
        raise pyucp.ProtocolError(f"an array's dtype and shape cannot be read: {error!r}") from None
    sound = type(shape) is tuple and all(type(length) is int and length >= 0 for length in shape)
    if not sound or dtype.hasobject:
        raise pyucp.ProtocolError(f"an array cannot have the dtype and shape {packed[:100]!r}")
    return Layout(dtype, shape)


def pack(array: Array) -> list[Any]:
    """Return the buffers of one `send_array` message: the layout and then the data.

    The layout is padded to a multiple of 64 bytes, so that the receiver can use the data where it lands.
    """
    layout = pack_layout(array.dtype, array.shape)
    head = _LENGTH.pack(len(layout)) + layout
    head += bytes(-len(head) % _ALIGNMENT)
    return [head, as_bytes(array)] if array.nbytes else [head]


def unpack(message: memoryview) -> Array:
    """Return the array in a message that `pack` made. The array shares the message's memory."""
    end = _LENGTH.size + int.from_bytes(message[: _LENGTH.size], "little")
    return parse_layout(bytes(message[_LENGTH.size : end])).view(message[end + -end % _ALIGNMENT :])
