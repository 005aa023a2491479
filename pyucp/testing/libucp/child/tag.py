"""These are the commands for tagged sends, receives and probes."""

from ctypes import byref

from . import abi
from .worker import Buffer, Call, Layout, Reply, Worker, command


@command
def tag_send(worker: Worker, call: Call, endpoint: int, layout: Layout, tag: int, sync: bool) -> None:
    buffer = Buffer(layout, call.payload)
    function = "ucp_tag_send_sync_nbx" if sync else "ucp_tag_send_nbx"
    arguments = worker.endpoints[endpoint], buffer.address, buffer.count, tag
    worker.submit(call.key, function, *arguments, keep=buffer, datatype=buffer.datatype)


@command
def tag_recv(worker: Worker, call: Call, layout: Layout, tag: int, mask: int) -> None:
    _receive(worker, call, "ucp_tag_recv_nbx", Buffer(layout), tag, mask)


@command
def tag_probe(worker: Worker, call: Call, tag: int, mask: int, remove: bool) -> Reply:
    """Probe, and keep the handle of a removed message under the command's key."""
    info = abi.TagInfo()
    message = worker.ucp.ucp_tag_probe_nb(worker.handle, tag, mask, remove, byref(info))
    if not message:
        return None
    if remove:
        worker.tag_messages[call.key] = message
    return {"sender_tag": info.sender_tag, "length": info.length}, b""


@command
def tag_message_recv(worker: Worker, call: Call, message: int, layout: Layout) -> None:
    _receive(worker, call, "ucp_tag_msg_recv_nbx", Buffer(layout), worker.tag_messages.take(message))


def _receive(worker: Worker, call: Call, function: str, buffer: Buffer, *wanted: int) -> None:
    """Post a receive whose event carries the data. `wanted` is a tag and a mask, or a removed message's handle."""
    arguments = worker.handle, buffer.address, buffer.count, *wanted
    worker.submit(
        call.key, function, *arguments, callback=worker.on_tag, outcome=buffer.received, datatype=buffer.datatype
    )
