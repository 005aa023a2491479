"""Checks a user's buffer and gives its datatype iterator. numpy is imported only for what needs it."""

import sys
from typing import Any, Final, TypeAlias

from pyucp.base.errors import InvalidParam, Unsupported
from pyucp.dt.generic import Generic
from pyucp.dt.iov import Iov
from pyucp.dt.iterator import DataIterator
from pyucp.dt.memory_types import DeviceMemory

Buffer: TypeAlias = Any
"""Anything with the buffer protocol, DLPack or the CUDA array interface; a list of those; or a `GenericBuffer`."""

_DLPACK_HOST: Final = (1, 3)  # the second is pinned by CUDA
_DLPACK_CUDA: Final = (2, 13)  # the second is managed memory
_DLPACK_DEVICES: Final = {4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 14: "oneAPI"}
_MOST_COPIED: Final = 2048  # up to here, a copy of an array costs less than a view of it

_ndarray: Any = None  # once the program has imported numpy


def outgoing(buffer: Buffer) -> bytes | DataIterator:
    """What a send may put in a frame at once: `bytes`, or else the buffer's iterator."""
    global _ndarray
    if type(buffer) is _ndarray:
        if buffer.nbytes <= _MOST_COPIED and not buffer.dtype.hasobject:
            return buffer.tobytes()  # type: ignore[no-any-return]
    elif type(buffer) is bytes:
        return buffer
    elif _ndarray is None:
        _ndarray = getattr(sys.modules.get("numpy"), "ndarray", None)
    return iterate(buffer, False)


def iterator_of(data: bytes | DataIterator) -> DataIterator:
    """For what `outgoing` gave, if it could not be sent at once."""
    return memoryview(data) if isinstance(data, bytes) else data


def iterate(buffer: Buffer, writing: bool) -> DataIterator:
    """The iterator over a buffer to send, or with `writing` to receive into."""
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError, BufferError):
        return _iterate_other(buffer, writing)
    if writing and view.readonly:
        raise InvalidParam(
            f"cannot receive into a read-only {type(buffer).__name__}; use a bytearray or a writable array"
        )
    if "O" in view.format and _holds_objects(view.format):
        raise _objects_refused()
    try:
        return view.cast("B")
    except TypeError:
        if not view.nbytes:  # cast() refuses a shape with a zero in it
            return memoryview(bytearray())
        from pyucp.dt.strided import Strided

        return Strided(buffer if hasattr(buffer, "__array_interface__") else view)


def element_size(buffer: Buffer) -> int:
    """The bytes in one element of an array; 1 for anything else."""
    return 1 if type(buffer) is bytearray else getattr(buffer, "itemsize", 1) or 1


def _iterate_other(buffer: Buffer, writing: bool) -> DataIterator:
    kind = type(buffer).__name__
    if isinstance(buffer, list | tuple):
        return Iov([_iterate_entry(entry, writing) for entry in buffer])
    if hasattr(buffer, "packed_size"):
        if not callable(getattr(buffer, method := "unpack" if writing else "pack", None)):
            raise TypeError(f"{kind} has packed_size(), but no {method}() method")
        return Generic(buffer)
    if hasattr(buffer, "__array_interface__") and hasattr(buffer, "dtype") and hasattr(buffer, "view"):
        if buffer.dtype.hasobject:
            raise _objects_refused()
        return iterate(buffer.view(f"V{buffer.dtype.itemsize}"), writing)  # numpy exports no buffer for dates
    if (memory := _on_device(buffer)) is not None:
        if writing and memory.readonly:
            raise InvalidParam(f"cannot receive into a read-only {kind}")
        return memory
    if hasattr(buffer, "__dlpack__"):
        return iterate(_from_dlpack(buffer), writing)
    if isinstance(buffer, memoryview):
        raise InvalidParam("this memoryview has been released")
    hint = "; encode it first" if isinstance(buffer, str) else ""
    raise TypeError(f"a buffer must be bytes-like, such as a numpy array or a bytearray, not {kind}{hint}")


def _iterate_entry(entry: Buffer, writing: bool) -> DataIterator:
    if hasattr(entry, "packed_size"):
        raise TypeError("a GenericBuffer cannot be an entry of a list of buffers")
    if isinstance(entry, int | float | complex) and not hasattr(entry, "dtype"):
        raise TypeError("a list is taken as a list of buffers, not of numbers; make a numpy array of it")
    return iterate(entry, writing)


def _on_device(buffer: Buffer) -> DeviceMemory | None:
    if isinstance(buffer, DeviceMemory):
        return buffer
    if hasattr(buffer, "__dlpack__"):
        if int(buffer.__dlpack_device__()[0]) not in _DLPACK_CUDA:
            return None
    elif not hasattr(buffer, "__cuda_array_interface__"):
        return None
    from pyucp.dt.cuda import cuda_memory

    return cuda_memory(buffer)


def _from_dlpack(buffer: Buffer) -> Buffer:
    import numpy as np

    kind, device = type(buffer).__name__, int(buffer.__dlpack_device__()[0])
    if device not in _DLPACK_HOST:
        memory = _DLPACK_DEVICES.get(device, f"DLPack device type {device}")
        raise Unsupported(f"this {kind} is in {memory} memory; copy it to the host first")
    try:
        return np.from_dlpack(buffer)
    except (BufferError, RuntimeError) as error:
        raise InvalidParam(f"cannot use this {kind} through DLPack: {error}") from None


def _holds_objects(struct_format: str) -> bool:
    # Field names stand between colons, and may have an O of their own.
    return any("O" in codes for codes in struct_format.split(":")[::2])


def _objects_refused() -> InvalidParam:
    return InvalidParam("an array of Python objects holds pointers, which mean nothing to a peer; serialize it")
