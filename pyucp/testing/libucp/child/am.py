"""These are the commands for active messages.

Eager data goes to the parent at once. A rendezvous is kept until the parent fetches or declines it.
"""

import ctypes
from ctypes import byref
from typing import Any

from . import abi
from .worker import Buffer, Call, Layout, Worker, choose, command

HANDLE_WHOLE_MESSAGE = 1
SEND_REPLY = 1
SEND_PROTOCOLS = {None: 0, "eager": 2, "rndv": 4}
HAS_REPLY_EP, IS_RENDEZVOUS = 1, 1 << 17


@command
def am_handler(worker: Worker, call: Call, am_id: int) -> None:
    """Set a handler that reports each message with this id to the parent, as an event under the command's key."""

    def arrive(_: int, header: int, header_length: int, data: int, length: int, param: Any) -> int:
        attributes = param[0].recv_attr
        fields = {
            "header": ctypes.string_at(header, header_length).hex(),
            "length": length,
            "reply_ep": _key_of(worker, param[0].reply_ep) if attributes & HAS_REPLY_EP else None,
            "rendezvous": None,
        }
        if not attributes & IS_RENDEZVOUS:
            worker.emit(call.key, fields, ctypes.string_at(data, length))
            return abi.OK
        key = next(worker.own_keys)
        worker.am_messages[key] = data, length
        worker.emit(call.key, {**fields, "rendezvous": key})
        return abi.INPROGRESS

    worker.kept.append(callback := abi.AmCallback(arrive))
    params = abi.AmHandlerParam(id=am_id, flags=HANDLE_WHOLE_MESSAGE, cb=abi.function_pointer(callback))
    worker.check("ucp_worker_set_am_recv_handler", worker.handle, byref(params))


@command
def am_send(
    worker: Worker,
    call: Call,
    endpoint: int,
    layout: Layout,
    am_id: int,
    header: str,
    reply: bool,
    protocol: str | None,
) -> None:
    """Send an active message. Its header is kept until the send ends, since libucp does not copy it."""
    head, buffer = bytearray.fromhex(header), Buffer(layout, call.payload)
    flags = SEND_REPLY * reply | choose("protocol", protocol, SEND_PROTOCOLS)
    arguments = worker.endpoints[endpoint], am_id, abi.address_of(head), len(head), buffer.address, buffer.count
    worker.submit(call.key, "ucp_am_send_nbx", *arguments, keep=(head, buffer), datatype=buffer.datatype, flags=flags)


@command
def am_fetch(worker: Worker, call: Call, message: int, layout: Layout) -> None:
    """Receive the data of a rendezvous that the handler has kept."""
    buffer = Buffer(layout)
    descriptor, length = worker.am_messages.take(message)
    worker.submit(
        call.key,
        "ucp_am_recv_data_nbx",
        worker.handle,
        descriptor,
        buffer.address,
        buffer.count,
        callback=worker.on_length,
        outcome=lambda fields: buffer.received({"length": length, **fields}),
        datatype=buffer.datatype,
    )


@command
def am_decline(worker: Worker, _: Call, message: int) -> None:
    """Release a kept rendezvous without its data."""
    descriptor, _length = worker.am_messages.take(message)
    worker.ucp.ucp_am_data_release(worker.handle, descriptor)


def _key_of(worker: Worker, handle: int) -> int:
    """Give the key of a reply endpoint. One that libucp made by itself, when the sender wired up, gets a new key."""
    key: int | None = next((key for key, known in worker.endpoints.items() if known == handle), None)
    if key is None:
        key = next(worker.own_keys)
        worker.endpoints[key] = handle
    return key
