"""These are the commands that make, flush, describe and close endpoints."""

import ctypes
from ctypes import byref, c_size_t, c_void_p
from typing import Any

from . import abi
from .worker import Call, Reply, Worker, choose, command

CLOSE_FORCE = 1


def create_endpoint(worker: Worker, key: int, error_mode: str, **fields: Any) -> None:
    """Make an endpoint whose errors are reported as events under `key`. `fields` say where it leads."""
    params = abi.EpParams(
        err_mode=choose("error_mode", error_mode, abi.ERROR_MODES),
        err_handler=abi.Handler(abi.function_pointer(worker.on_error), key),
        **fields,
    )
    handle = c_void_p()
    worker.check("ucp_ep_create", worker.handle, byref(params), byref(handle))
    worker.endpoints[key] = handle.value


@command
def connect(worker: Worker, call: Call, error_mode: str) -> None:
    """Make an endpoint to the worker address that came with the command."""
    create_endpoint(worker, call.key, error_mode, address=abi.address_of(call.payload))


@command
def ep_flush(worker: Worker, call: Call, endpoint: int) -> None:
    worker.submit(call.key, "ucp_ep_flush_nbx", worker.endpoints[endpoint])


@command
def ep_close(worker: Worker, call: Call, endpoint: int, force: bool) -> None:
    worker.submit(call.key, "ucp_ep_close_nbx", worker.endpoints.take(endpoint), flags=CLOSE_FORCE * force)


@command
def ep_info(worker: Worker, _: Call, endpoint: int) -> Reply:
    """Reply with the text of `ucp_ep_print_info`, which can only write to a C stream."""
    handle, text, length = worker.endpoints[endpoint], c_void_p(), c_size_t()
    stream = worker.ucp.open_memstream(byref(text), byref(length))
    worker.ucp.ucp_ep_print_info(handle, stream)
    worker.ucp.fclose(stream)
    info = ctypes.string_at(text, length.value)
    worker.ucp.free(text)
    return {}, info
