"""CUDA buffers. Most tests put host memory behind a stand-in for the driver; those that take `gpu` need a real one."""

import ctypes
import gc
import sys
import types
import weakref

import numpy as np
import pytest

import pyucp
from pyucp.dt import cuda
from pyucp.dt.buffers import iterate
from pyucp.dt.dlpack import extent_of
from tests.support import SIZES, TIMEOUT, connected, pattern


class StandInDriver:
    """Gives statuses as `cuda.bindings.driver` does, and copies only inside a context."""

    CUpointer_attribute = types.SimpleNamespace(CU_POINTER_ATTRIBUTE_CONTEXT=1, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL=9)

    def __init__(self):
        self.calls, self.stack, self.failing, self.context = [], [], None, 77
        self.functions = {
            "cuInit": lambda flags: None,
            "cuPointerGetAttribute": lambda attribute, address: self.context if attribute == 1 else 3,
            "cuDeviceGet": lambda ordinal: ordinal,
            "cuDevicePrimaryCtxRetain": lambda device: 1000 + device,
            "cuCtxGetDevice": lambda: self.stack[-1] - 1000 if self.stack else 0,
            "cuCtxPushCurrent": self.stack.append,
            "cuCtxPopCurrent": self.stack.pop,
            "cuStreamSynchronize": lambda stream: self.stack[-1],
            "cuMemcpyDtoHAsync": lambda *arguments: self.stack[-1] and ctypes.memmove(*arguments[:3]),
            "cuMemcpyHtoDAsync": lambda *arguments: self.stack[-1] and ctypes.memmove(*arguments[:3]),
        }

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append((name, *arguments))
            return (700, None) if name == self.failing else (0, self.functions[name](*arguments))

        return call


@pytest.fixture(autouse=True)
def fresh_driver():
    cuda._driver.cache_clear()
    yield
    cuda._driver.cache_clear()


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", stand_in := StandInDriver())
    yield stand_in
    assert not stand_in.stack


class WithInterface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = {**array.__array_interface__, **changes}


class WithDlpack:
    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack__(self, *, stream, **options):
        self.streams.append(stream)
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, 0


class WithOldDlpack(WithDlpack):
    def __dlpack__(self, stream):
        return self.array.__dlpack__()


KINDS = pytest.mark.parametrize("kind", [WithInterface, WithDlpack, WithOldDlpack])


@KINDS
@pytest.mark.parametrize("size", [0, *SIZES])
def test_a_message_goes_from_one_cuda_buffer_to_another(make_context, driver, kind, size):
    _, receiver, endpoint = connected(make_context)
    source = kind(np.frombuffer(bytearray(pattern(size)), np.uint16).reshape(2, -1))
    destination = kind(np.zeros(size + 8, np.uint8)[8:])
    pyucp.wait_all([endpoint.tag_send(source, 1), receiver.tag_recv(destination, 1)], TIMEOUT)
    assert destination.array.tobytes() == pattern(size)
    assert sum(call[3] for call in driver.calls if call[0] == "cuMemcpyHtoDAsync") == size


def test_the_producers_stream_is_waited_for_before_the_first_copy(driver):
    iterate(WithInterface(np.zeros(4), stream=0xBEEF), False)[:]
    order = [call[:2] for call in driver.calls if call[0] in ("cuStreamSynchronize", "cuMemcpyDtoHAsync")]
    assert [order[0], order[1][0]] == [("cuStreamSynchronize", 0xBEEF), "cuMemcpyDtoHAsync"]
    iterate(tensor := WithDlpack(np.zeros(4)), False)
    assert set(tensor.streams) == {1}


def test_a_copy_to_the_device_has_landed_when_it_returns(driver):
    iterate(WithInterface(np.zeros(4)), True)[:1] = b"x"
    assert [call[0] for call in driver.calls[-3:]] == ["cuMemcpyHtoDAsync", "cuStreamSynchronize", "cuCtxPopCurrent"]


def test_a_tensor_is_exported_with_its_own_device_current(driver):
    class OnAnotherDevice(WithDlpack):
        def __dlpack__(self, **options):
            if driver.cuCtxGetDevice() != (0, 1):
                raise BufferError("another device is current")
            return super().__dlpack__(**options)

        def __dlpack_device__(self):
            return 2, 1

    iterate(WithDlpack(np.zeros(4)), False)
    assert "cuDevicePrimaryCtxRetain" not in [call[0] for call in driver.calls]
    assert bytes(iterate(OnAnotherDevice(np.ones(4)), False)[:]) == np.ones(4).tobytes()


def test_memory_from_a_pool_is_copied_in_its_devices_primary_context(driver):
    driver.context = 0
    iterate(WithInterface(np.zeros(4)), False)[:]
    assert ("cuCtxPushCurrent", 1003) in driver.calls


@KINDS
def test_the_array_lives_as_long_as_its_iterator_and_no_longer(driver, kind):
    array = np.zeros(4)
    alive, memory = weakref.ref(array), iterate(kind(array), False)
    del array
    gc.collect()
    assert alive() is not None
    del memory
    assert alive() is None


def read_only():
    return np.frombuffer(bytes(8), np.uint8)


@pytest.mark.parametrize(
    ("buffer", "complaint"),
    [
        (WithInterface(np.zeros((4, 4)).T), "not contiguous"),
        (WithDlpack(np.zeros(8)[::2]), "not contiguous"),
        (WithInterface(read_only()), "read-only WithInterface"),
        (WithDlpack(read_only()), "read-only WithDlpack|export readonly"),
        (WithInterface(np.zeros(1), mask=object()), "has a mask"),
        (WithInterface(np.zeros(1, "f8,f8,f8")[["f0", "f2"]]), "leave out some fields"),
        (WithInterface(np.zeros(1, "f8,O")), "Python objects"),
        (WithInterface(np.zeros(1), stream=0), "stream 0"),
        (WithInterface(np.zeros(1), typestr="nonsense"), "malformed"),
        (WithInterface(np.zeros(1), typestr="|O"), "Python objects"),
        (WithInterface(np.zeros(1), shape=None), "malformed"),
        (WithInterface(np.zeros(1), shape=(-1,)), "malformed"),
        (WithInterface(np.zeros(1), strides=(8, 8)), "malformed"),
        (WithInterface(np.zeros(1), data=(None, False)), "malformed"),
        (WithInterface(np.zeros(1), stream="default"), "malformed"),
    ],
)
def test_an_unfit_cuda_buffer_is_refused(driver, buffer, complaint):
    with pytest.raises(pyucp.InvalidParam, match=complaint):
        iterate(buffer, True)


def test_a_pointer_that_the_driver_does_not_know_is_refused(driver):
    driver.failing = "cuPointerGetAttribute"
    with pytest.raises(pyucp.InvalidParam, match=r"cannot use this WithInterface.*cuPointerGetAttribute failed"):
        iterate(WithInterface(np.zeros(1)), False)


@pytest.mark.parametrize("size", SIZES)
def test_a_copy_that_fails_ends_the_send(make_context, driver, size):
    _, receiver, endpoint = connected(make_context)
    driver.failing = "cuMemcpyDtoHAsync"
    receiver.tag_recv(bytearray(size), 1)
    with pytest.raises(pyucp.UcpError, match="cuMemcpyDtoHAsync failed with 700"):
        endpoint.tag_send(WithInterface(np.zeros(size, np.uint8)), 1).wait(TIMEOUT)


@pytest.mark.parametrize("size", SIZES)
def test_a_copy_that_fails_ends_the_receive(make_context, driver, size):
    _, receiver, endpoint = connected(make_context)
    driver.failing = "cuMemcpyHtoDAsync"
    received = receiver.tag_recv(WithInterface(np.zeros(size, np.uint8)), 1)
    endpoint.tag_send(bytes(size), 1)
    with pytest.raises(pyucp.UcpError, match="cuMemcpyHtoDAsync failed with 700"):
        received.wait(TIMEOUT)
    assert received.done


@KINDS
def test_without_the_extra_cuda_memory_is_refused_by_name(monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(pyucp.Unsupported, match=f"this {kind.__name__} is in CUDA memory, .* cuda extra"):
        iterate(kind(np.zeros(1)), False)


@pytest.mark.parametrize("array", [np.zeros((2, 1, 3), np.complex64), np.zeros(()), np.zeros((0, 3)), np.zeros(9)[4:]])
def test_dlpack_gives_numpys_own_address_and_length(array):
    extent = extent_of(array, None)
    assert (extent.address, extent.length, extent.readonly) == (array.ctypes.data, array.nbytes, False)


def test_the_bindings_have_all_that_the_stand_in_has():
    api = pytest.importorskip("cuda.bindings.driver")
    assert all(callable(getattr(api, name)) for name in StandInDriver().functions)
    for name, value in vars(StandInDriver.CUpointer_attribute).items():
        assert getattr(api.CUpointer_attribute, name) == value


@pytest.fixture
def gpu():
    """The real driver, inside the first device's primary context."""
    pytest.importorskip("cuda.bindings.driver")
    try:
        real = cuda._driver()
    except (RuntimeError, pyucp.UcpError) as error:
        pytest.skip(f"no GPU: {error}")
    with real.inside(real.call("cuDevicePrimaryCtxRetain", real.call("cuDeviceGet", 0))):
        yield real


@pytest.mark.parametrize("size", [*SIZES, 1 << 26])
def test_on_a_gpu_a_send_waits_for_the_stream_that_fills_its_buffer(make_context, gpu, size):
    def on_gpu(pointer, stream=None):
        interface = {"data": (int(pointer), False), "shape": (size,), "typestr": "|u1", "version": 3, "stream": stream}
        return types.SimpleNamespace(__cuda_array_interface__=interface)

    _, receiver, endpoint = connected(make_context)
    source, destination = gpu.call("cuMemAlloc", size), gpu.call("cuMemAlloc", size)
    stream = gpu.call("cuStreamCreate", 1)  # one that the default stream does not wait for
    try:
        for value in range(200):
            gpu.call("cuMemsetD8Async", source, value, size, stream)
        sent = endpoint.tag_send(on_gpu(source, int(stream)), 1)
        pyucp.wait_all([sent, receiver.tag_recv(on_gpu(destination), 1)], TIMEOUT)
        gpu.call("cuMemcpyDtoHAsync", (host := np.zeros(size, np.uint8)).ctypes.data, destination, size)
        assert (host == 199).all()
    finally:
        gpu.call("cuStreamDestroy", stream)
        gpu.call("cuMemFree", source)
        gpu.call("cuMemFree", destination)
