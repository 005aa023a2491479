"""What the tests of limits run in processes of their own."""

import contextlib
import logging
import resource
import socket

import psutil

import pyucp
from tests.support import TIMEOUT, hear, progress_until, say


def keep_warnings():
    warnings, handler = [], logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("pyucp").addHandler(handler)
    return warnings


def receive_late(room, total):
    """Under `ulimit -v`, with `room` bytes to spare: posts nothing until its sender is held back, then takes all."""
    warnings, worker = keep_warnings(), pyucp.Context().create_worker()
    limit = psutil.Process().memory_info().vms + room
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    say(worker.address.hex())
    progress_until(lambda: "holds back" in worker.explain(), worker)
    kept, buffer = len(worker.unexpected_messages()), bytearray(4096)
    for tag in range(total):
        assert worker.tag_recv(buffer, 0, 0).wait(TIMEOUT).sender_tag == tag
    say([kept, warnings])
    hear()


def serve_with_few_descriptors(descriptors):
    """Under `ulimit -n`: echoes one byte to each client, until one sends `q`."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    warnings, worker = keep_warnings(), pyucp.Context().create_worker()
    listener, byte = worker.listen(), bytearray(1)
    say([worker.address.hex(), listener.port])
    while byte != b"q":
        endpoint = listener.accept().wait(TIMEOUT)
        endpoint.stream_recv(byte).wait(TIMEOUT)
        pyucp.wait_all([endpoint.stream_send(byte), endpoint.close()], TIMEOUT)
    say(warnings)


def connect_with_no_descriptors(address, port):
    """Says how each way of connecting fails, and that all work once there are descriptors again."""
    warnings, context = keep_warnings(), pyucp.Context()
    worker, targets, hoard = context.create_worker(), [bytes.fromhex(address), ("127.0.0.1", port)], []

    def exhaust():
        with contextlib.suppress(OSError):
            while True:
                hoard.append(socket.socket())

    def attempts(timeout):
        yield lambda: context.create_worker().close()
        yield lambda: worker.listen().close()
        for target in targets:
            yield lambda target=target: worker.connect(target).tag_send(b"", 1, sync=True).wait(timeout)

    inward = worker.connect(worker.address)  # for messages enough to make it look up its limit
    inward.ready().wait(TIMEOUT)
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    outcomes = []
    for spare in range(3):
        for attempt in attempts(0.3):
            exhaust()
            for _ in range(spare):
                hoard.pop().close()
            try:
                attempt()
            except TimeoutError:  # it may wait for a descriptor with which to accept the peer's socket
                pass
            except (pyucp.UcpError, OSError) as error:
                outcomes.append(str(error))
    exhaust()
    pyucp.wait_all([*(inward.tag_send(bytes(4096), 2) for _ in range(300)), inward.flush()], TIMEOUT)
    for each in hoard:
        each.close()
    for attempt in attempts(TIMEOUT):
        attempt()
    say([outcomes, warnings])
    hear()
