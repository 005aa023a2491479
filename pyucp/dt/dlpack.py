"""Finds the memory of a tensor that is exported by DLPack, by reading the C structures in its capsule.

`numpy.from_dlpack` cannot do this job. It refuses device memory and types such as bfloat16, and its result is read-only
in older releases of numpy and for every producer from before version 1 of DLPack.
"""

import ctypes
import math
import types
from collections.abc import Sequence
from typing import Any, Final

import attrs
import numpy as np
from numpy.typing import NDArray

from pyucp.base.errors import InvalidParam

# These are the flags of a versioned tensor. A copy counts as read-only, since a receive into it would be lost.
_READ_ONLY: Final = 1
_IS_COPIED: Final = 2


class _Tensor(ctypes.Structure):
    """DLPack's `DLTensor`, with its device and data type structures written out. Its strides count elements."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    """DLPack's `DLManagedTensorVersioned`, which a producer of version 1 exports."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# These prototypes are private copies, because those in `ctypes.pythonapi` are shared with every other library.
_name_of: Final = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in: Final = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@attrs.frozen
class Extent:
    """A contiguous range of memory, which stays valid while `owner` lives."""

    address: int
    length: int
    readonly: bool
    owner: object


@attrs.frozen
class _Export:
    """The layout of an exported tensor. The strides are in bytes, and None stands for C order."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    itemsize: int
    readonly: bool
    capsule: object


def contiguous_length(kind: str, shape: Sequence[int], strides: Sequence[int] | None, itemsize: int) -> int:
    """Return the size in bytes of a device array. Refuse it unless its `strides`, in bytes, are those of C order."""
    length, expected = math.prod(shape) * itemsize, itemsize
    if length and strides is not None:
        for count, stride in zip(reversed(shape), reversed(strides), strict=True):
            if count != 1 and stride != expected:
                raise InvalidParam(f"this {kind} is on a device and not contiguous in C order; make a contiguous copy")
            expected *= count
    return length


def extent_of(buffer: Any, stream: int | None) -> Extent:
    """Return the memory of a contiguous tensor. The producer makes `stream` wait for its own work on the tensor."""
    tensor = _export(buffer, stream)
    length = contiguous_length(type(buffer).__name__, tensor.shape, tensor.strides, tensor.itemsize)
    return Extent(tensor.address, length, tensor.readonly, tensor.capsule)


def host_array(buffer: Any) -> NDArray[Any]:
    """Return a numpy array of opaque elements over a tensor in host memory. The array keeps that memory alive."""
    tensor = _export(buffer, None)
    # An empty tensor may have no address.
    if not math.prod(tensor.shape) * tensor.itemsize:
        return np.empty(0, np.uint8)
    interface = {
        "version": 3,
        "data": (tensor.address, tensor.readonly),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tensor.shape,
        "strides": tensor.strides,
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, capsule=tensor.capsule))


def _export(buffer: Any, stream: int | None) -> _Export:
    """Ask `buffer` for its DLPack capsule, and read the tensor's layout from that."""
    kind = type(buffer).__name__
    options = {} if stream is None else {"stream": stream}
    try:
        try:
            capsule = buffer.__dlpack__(**options, max_version=(1, 0))
        # A producer from before version 1 does not take `max_version`.
        except TypeError:
            capsule = buffer.__dlpack__(**options)
        name = _name_of(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidParam(f"cannot use this {kind} through DLPack: {error}") from None
    # A consumer that takes over a tensor renames the capsule. pyucp keeps the capsule under its first name, so the
    # producer frees the tensor when the capsule is dropped.
    if name == b"dltensor":
        # This capsule has no flags. An array that can be indexed but not assigned to, as Arrow's, is immutable.
        immutable = hasattr(buffer, "__getitem__") and not hasattr(buffer, "__setitem__")
        tensor, flags = _Tensor.from_address(_pointer_in(capsule, name)), _READ_ONLY if immutable else 0
    elif name == b"dltensor_versioned" and (managed := _Versioned.from_address(_pointer_in(capsule, name))).major == 1:
        tensor, flags = managed.tensor, managed.flags
    else:
        raise InvalidParam(f"this {kind} gives a DLPack capsule of a kind or version that pyucp does not know")
    itemsize, odd_bits = divmod(tensor.bits * tensor.lanes, 8)
    if odd_bits:
        raise InvalidParam(f"the elements of this {kind} are not whole bytes; view it as uint8")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(stride * itemsize for stride in tensor.strides[: tensor.ndim]) if tensor.strides else None
    address, readonly = (tensor.data or 0) + tensor.byte_offset, bool(flags & (_READ_ONLY | _IS_COPIED))
    return _Export(address, shape, strides, itemsize, readonly, capsule)
