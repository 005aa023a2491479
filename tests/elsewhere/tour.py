"""What must work on every system. Prints the transports that it used."""

import asyncio
import os
import threading
import warnings

import pyucp

warnings.simplefilter("error")
LIMIT = 60
SIZES = (0, 8, 100_000, 1 << 22)


def transfer(endpoint, receiver, size):
    message, buffer = os.urandom(size), bytearray(size)
    return [receiver.tag_recv(buffer, size), endpoint.tag_send(message, size)], lambda: buffer == message


def blocking(context):
    a, b = context.create_worker(), context.create_worker()
    listener = b.listen(on_request=lambda request: request.accept())
    routes = [(a.connect(a.address), a), (a.connect(b.address), b), (a.connect(("127.0.0.1", listener.port)), b)]
    for endpoint, receiver in routes:
        for size in SIZES:
            requests, arrived = transfer(endpoint, receiver, size)
            pyucp.wait_all(requests, LIMIT)
            assert arrived()
    print(*(endpoint.transports[0] for endpoint, _ in routes))


def woken(context):
    worker = context.create_worker()
    threading.Timer(0.01, worker.signal).start()
    assert worker.wait(LIMIT)


async def awaiting(context):
    a, b = context.create_worker(), context.create_worker()
    endpoint = a.connect(b.address)
    for size in SIZES:
        requests, arrived = transfer(endpoint, b, size)
        await asyncio.wait_for(asyncio.gather(*requests), LIMIT)
        assert arrived()


with pyucp.Context() as context:
    blocking(context)
    woken(context)
    asyncio.run(awaiting(context))
