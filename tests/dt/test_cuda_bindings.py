"""pyucp's calls through NVIDIA's real bindings, which check and convert each argument, to a stand-in C driver."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pyucp
from tests.dt.test_cuda import WithDlpack, WithInterface
from tests.support import SIZES, TIMEOUT, Child, connected, pattern


def transfer_through_the_bindings():
    library = ctypes.CDLL("libcuda.so.1")
    owning, last_context, first_stream, last_stream = (
        ctypes.c_uint64.in_dll(library, name)
        for name in ("owning_context", "last_context", "first_stream", "last_stream")
    )
    _, receiver, endpoint = connected(lambda **config: pyucp.Context(config))
    for context, expected in (owning.value, owning.value), (0, 1003):  # the second as for memory from a pool
        owning.value = context
        for size in SIZES:
            source = WithInterface(np.frombuffer(pattern(size), np.uint8), stream=0x7F00_0000_BEEF)
            destination = WithDlpack(np.zeros(size, np.uint8))
            pyucp.wait_all([endpoint.tag_send(source, 1), receiver.tag_recv(destination, 1)], TIMEOUT)
            assert destination.array.tobytes() == pattern(size)
        assert (last_context.value, first_stream.value, last_stream.value) == (expected, 0x7F00_0000_BEEF, 1)
    with pytest.raises(pyucp.InvalidParam, match="cuPointerGetAttribute failed with CUDA_ERROR_INVALID_VALUE"):
        endpoint.tag_send(WithInterface(np.zeros(1), data=(8, False)), 1)
    assert ctypes.c_int.in_dll(library, "depth").value == 0


@pytest.mark.parametrize("per_thread_streams", ["0", "1"])
def test_the_real_bindings_take_every_call(tmp_path, per_thread_streams):
    has_bindings = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
    if not (sys.platform == "linux" and shutil.which("cc") and has_bindings):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Linux, a C compiler and the cuda extra")
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["cc", *options, Path(__file__).with_name("libcuda.c")], check=True)
    env = {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": per_thread_streams}
    with Child(transfer_through_the_bindings, env=env) as child:
        child.finish()
