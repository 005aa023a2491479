"""These are the commands that send and receive on streams."""

from ctypes import byref, c_size_t

from .worker import Buffer, Call, Layout, Worker, command

WAITALL = 1


@command
def stream_send(worker: Worker, call: Call, endpoint: int, layout: Layout) -> None:
    buffer = Buffer(layout, call.payload)
    arguments = worker.endpoints[endpoint], buffer.address, buffer.count
    worker.submit(call.key, "ucp_stream_send_nbx", *arguments, keep=buffer, datatype=buffer.datatype)


@command
def stream_recv(worker: Worker, call: Call, endpoint: int, layout: Layout, waitall: bool) -> None:
    """Post a stream receive. Its length comes in an argument if it ends at once, and otherwise to the callback."""
    buffer, length_if_done_at_once = Buffer(layout), c_size_t()
    worker.submit(
        call.key,
        "ucp_stream_recv_nbx",
        worker.endpoints[endpoint],
        buffer.address,
        buffer.count,
        byref(length_if_done_at_once),
        callback=worker.on_length,
        outcome=lambda fields: buffer.received({"length": length_if_done_at_once.value, **fields}),
        datatype=buffer.datatype,
        flags=WAITALL * waitall,
    )
