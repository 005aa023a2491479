"""Checks a user's buffer and gives its datatype iterator."""

from typing import Any, TypeAlias

from pyucp.base.errors import InvalidParam, Unsupported
from pyucp.dt.iterator import DataIterator

Buffer: TypeAlias = Any
"""Anything with the buffer protocol, which Python 3.11 has no type for."""


def source(buffer: Buffer) -> DataIterator:
    """The iterator over a buffer to send."""
    return _flat_view(buffer)


def destination(buffer: Buffer) -> DataIterator:
    """The iterator over a buffer to receive into."""
    view = _flat_view(buffer)
    if view.readonly:
        raise InvalidParam(
            f"cannot receive into a read-only {type(buffer).__name__}; use a bytearray or a writable array"
        )
    return view


def _flat_view(buffer: Buffer) -> memoryview:
    try:
        view = memoryview(buffer)
    except TypeError:
        hint = "; encode it first" if isinstance(buffer, str) else ""
        raise TypeError(
            f"a buffer must be bytes-like, such as a numpy array or a bytearray, not {type(buffer).__name__}{hint}"
        ) from None
    except ValueError as error:
        view = _view_of_opaque_array(buffer, error)
    if "O" in view.format and _holds_objects(view.format):
        raise InvalidParam("an array of Python objects holds pointers, which mean nothing to a peer; serialize it")
    try:
        return view.cast("B")
    except TypeError:
        if not view.nbytes:  # cast() refuses a shape with a zero in it
            return memoryview(b"" if view.readonly else bytearray())
        raise Unsupported("the buffer is not contiguous in C order; pass numpy.ascontiguousarray() of it") from None


def _view_of_opaque_array(buffer: Buffer, error: ValueError) -> memoryview:
    """numpy exports no buffer for dates and durations, though they are plain bytes."""
    dtype = getattr(buffer, "dtype", None)
    if dtype is None or dtype.hasobject:
        raise InvalidParam(f"cannot use this {type(buffer).__name__} as a buffer: {error}") from None
    return memoryview(buffer.view(f"V{dtype.itemsize}"))


def _holds_objects(struct_format: str) -> bool:
    # Field names stand between colons, and may have an O of their own.
    return any("O" in codes for codes in struct_format.split(":")[::2])
