"""CUDA memory, copied through NVIDIA's `cuda-bindings` in the way of libucp's `cuda_copy` transport.

Every copy runs on the legacy default stream, and has ended when its call returns. Work that the array's producer has
queued must come first. With DLPack the producer makes the legacy stream wait for that work. With
`__cuda_array_interface__`, pyucp synchronises with the stream that the interface names when the operation is posted.

The copies use the asynchronous calls with an explicit stream, because CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM moves
the calls that name no stream to the thread's own.
"""

import contextlib
import functools
import importlib
import operator
from collections.abc import Iterator
from typing import Any, Final

import numpy as np
from numpy.lib.format import descr_to_dtype

from pyucp.base.errors import InvalidParam, UcpError, Unsupported
from pyucp.base.linear import Linear
from pyucp.dt.dlpack import Extent, contiguous_length, extent_of
from pyucp.dt.memory_types import DeviceMemory, MemoryType
from pyucp.dt.records import gaps_look_like_padding

# The driver, DLPack and the array interface all give the legacy default stream this number.
_LEGACY_STREAM: Final = 1
# This is DLPack's type for a GPU's own memory. Managed memory has another type, and names no device.
_DLPACK_DEVICE: Final = 2


class _Driver:
    """A wrapper of the CUDA driver API that turns its statuses into exceptions."""

    def __init__(self, api: Any) -> None:
        self._api = api
        self._contexts: dict[int, Any] = {}
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: object) -> Any:
        """Call a driver function by name, and return its first result. Raise `UcpError` if it fails."""
        status, *results = getattr(self._api, function)(*arguments)
        if status:
            raise UcpError(f"cuda_copy: {function} failed with {getattr(status, 'name', status)}")
        return results[0] if results else None

    def context_of(self, address: int) -> Any:
        """Return a CUDA context in which the memory at `address` can be copied."""
        attribute = self._api.CUpointer_attribute
        context = self.call("cuPointerGetAttribute", attribute.CU_POINTER_ATTRIBUTE_CONTEXT, address)
        if int(context):
            return context
        # Memory from a pool belongs to no context.
        ordinal = int(self.call("cuPointerGetAttribute", attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address))
        return self._primary_context(ordinal)

    def on_device(self, ordinal: int) -> contextlib.AbstractContextManager[None]:
        """Make a device current for a `with` block. A context that the thread already has on that device is kept."""
        status, current = self._api.cuCtxGetDevice()
        if not status and int(current) == int(self.call("cuDeviceGet", ordinal)):
            return contextlib.nullcontext()
        return self.inside(self._primary_context(ordinal))

    def _primary_context(self, ordinal: int) -> Any:
        """Return the context that the CUDA runtime uses for a device. It is retained once, and never released."""
        if ordinal not in self._contexts:
            self._contexts[ordinal] = self.call("cuDevicePrimaryCtxRetain", self.call("cuDeviceGet", ordinal))
        return self._contexts[ordinal]

    @contextlib.contextmanager
    def inside(self, context: Any) -> Iterator[None]:
        """Make `context` current for a `with` block, since the thread that makes progress may have another, or none."""
        self.call("cuCtxPushCurrent", context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")


@functools.cache
def _driver() -> _Driver:
    return _Driver(importlib.import_module("cuda.bindings.driver"))


class CudaMemory(DeviceMemory):
    """The datatype iterator over a contiguous array in CUDA memory. It keeps the array's memory alive."""

    memory_type = MemoryType.CUDA
    # These figures are assumed, not measured: one launch, and a PCIe transfer from pageable memory.
    copy_cost = Linear(10e-6, 1 / 10e9)

    def __init__(self, driver: _Driver, extent: Extent, producer_stream: int | None) -> None:
        super().__init__(extent.address, extent.length, readonly=extent.readonly)
        self._driver = driver
        self._owner = extent.owner
        # An empty array may have no address, and is never copied.
        if extent.length:
            self._context = driver.context_of(extent.address)
            if producer_stream is not None:
                with driver.inside(self._context):
                    driver.call("cuStreamSynchronize", producer_stream)

    def copy_to_host(self, address: int, view: memoryview) -> None:
        with self._driver.inside(self._context):
            self._driver.call("cuMemcpyDtoHAsync", _pointer_to(view), address, len(view), _LEGACY_STREAM)
            self._driver.call("cuStreamSynchronize", _LEGACY_STREAM)

    def copy_from_host(self, address: int, payload: bytes | memoryview) -> None:
        with self._driver.inside(self._context):
            self._driver.call("cuMemcpyHtoDAsync", address, _pointer_to(payload), len(payload), _LEGACY_STREAM)
            self._driver.call("cuStreamSynchronize", _LEGACY_STREAM)


def cuda_memory(buffer: Any) -> CudaMemory:
    """Return the iterator over an object that exports CUDA memory by DLPack or by `__cuda_array_interface__`."""
    kind = type(buffer).__name__
    try:
        driver = _driver()
    except ImportError:
        raise Unsupported(
            f"this {kind} is in CUDA memory, which needs pyucp's cuda extra (the package cuda-bindings);"
            " install it, or copy the data to the host first"
        ) from None
    except (RuntimeError, OSError, UcpError) as error:
        raise Unsupported(f"this {kind} is in CUDA memory, but the CUDA driver cannot start: {error}") from None
    # DLPack is preferred, because PyTorch's array interface names no stream to wait for.
    if hasattr(buffer, "__dlpack__"):
        extent, stream = _read_dlpack(driver, buffer), None
    else:
        extent, stream = _read_array_interface(buffer)
    try:
        return CudaMemory(driver, extent, stream)
    except UcpError as error:
        raise InvalidParam(f"the CUDA driver cannot use this {kind}: {error}") from None


def _read_dlpack(driver: _Driver, buffer: Any) -> Extent:
    """Export a tensor by DLPack, with the tensor's own device made current.

    A stream's number refers to the current device, and PyTorch exports only tensors that are on that device.
    """
    device_type, ordinal = map(int, buffer.__dlpack_device__())
    with driver.on_device(ordinal) if device_type == _DLPACK_DEVICE else contextlib.nullcontext():
        return extent_of(buffer, _LEGACY_STREAM)


def _read_array_interface(buffer: Any) -> tuple[Extent, int | None]:
    """Check a `__cuda_array_interface__`. Return the memory that it describes, and the stream to wait for, if any."""
    kind, interface = type(buffer).__name__, buffer.__cuda_array_interface__
    try:
        (address, readonly), dtype = interface["data"], np.dtype(interface["typestr"])
        if dtype.kind == "V" and interface.get("descr"):
            dtype = descr_to_dtype(interface["descr"])
        shape, strides = [_natural(count) for count in interface["shape"]], interface.get("strides")
        if strides is not None and len(strides) != len(shape):
            raise ValueError("its strides and its shape differ in length")
        address = _natural(address) if all(shape) else 0
        stream = None if interface.get("stream") is None else _natural(interface["stream"])
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidParam(f"the __cuda_array_interface__ of this {kind} is malformed: {error!r}") from None
    if interface.get("mask") is not None:
        raise InvalidParam(f"this {kind} has a mask, which would not be sent; pass its data and its mask apart")
    if dtype.hasobject:
        raise InvalidParam(f"this {kind} holds pointers to Python objects, which mean nothing to a peer")
    if not gaps_look_like_padding(dtype):
        raise InvalidParam(f"the records of this {kind} are on a device and leave out some fields; pass whole records")
    if stream == 0:
        raise InvalidParam(f"this {kind} names stream 0, which could be either default stream; it must be 1 or 2")
    length = contiguous_length(kind, shape, strides, dtype.itemsize)
    return Extent(address, length, bool(readonly), buffer), stream


def _natural(value: Any) -> int:
    """Return `value` as an unsigned 64-bit integer, or raise.

    The bindings would refuse any other value only at the first copy, and with an exception that is not a `UcpError`.
    """
    if not 0 <= (number := operator.index(value)) < 2**64:
        raise ValueError(f"{number} is out of range")
    return number


def _pointer_to(host: bytes | memoryview) -> int:
    address: int = np.frombuffer(host, np.uint8).ctypes.data
    return address
