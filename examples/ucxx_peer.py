"""The peer of an unmodified ucxx program, here `ucxx_program.py`, in either role.

    python examples/ucxx_peer.py               # the server, for one client on this machine
    python examples/ucxx_peer.py 127.0.0.1     # the client

Tags belong to a worker, not to an endpoint. So each side of a ucxx endpoint picks a random tag to receive on, and
tells the other over the stream. `UcxxEndpoint` does the same, and can be copied into any program.
"""

import asyncio
import contextlib
import hashlib
import secrets
import struct
import sys

import numpy as np

import pyucp

PORT, LENGTH, ANSWER = 13337, 1 << 18, 1
GREETING = struct.Struct("QQ")  # a tag, and its hash
SIZE = struct.Struct("Q")


def ucxx_hash(*values):
    return int.from_bytes(hashlib.sha1(repr(values).encode()).digest()[:8])


class UcxxEndpoint:
    """`send`, `recv`, `send_obj` and `recv_obj` as ucxx has them. A tag, if one is given, must be an integer."""

    def __init__(self, worker, endpoint):
        self.worker, self.endpoint = worker, endpoint
        self.our_tag = secrets.randbits(64)

    async def greet(self):
        theirs = bytearray(GREETING.size)
        await self.endpoint.stream_send(GREETING.pack(self.our_tag, ucxx_hash(self.our_tag)))
        await self.endpoint.stream_recv(theirs, waitall=True)
        self.their_tag, checksum = GREETING.unpack(theirs)
        if checksum != ucxx_hash(self.their_tag):
            raise pyucp.ProtocolError("the peer's first bytes are not the greeting of a ucxx endpoint")
        return self

    def send(self, buffer, tag=None):
        return self.endpoint.tag_send(buffer, self.wire_tag(self.their_tag, tag))

    def recv(self, buffer, tag=None):
        return self.worker.tag_recv(buffer, self.wire_tag(self.our_tag, tag))

    async def send_obj(self, data, tag=None):
        await self.send(SIZE.pack(memoryview(data).nbytes), tag)
        await self.send(data, tag)

    async def recv_obj(self, tag=None, max_length=1 << 30):
        await self.recv(bytearray(SIZE.size), tag)  # the length, which the next message carries anyway
        return (await self.worker.tag_recv_alloc(self.wire_tag(self.our_tag, tag), max_length=max_length)).data

    async def close(self):
        with contextlib.suppress(pyucp.ConnectionReset):  # ucxx may hang up first
            await self.endpoint.close()

    @staticmethod
    def wire_tag(receivers_tag, tag):
        return receivers_tag if tag is None else ucxx_hash(receivers_tag, hash(tag))


async def server(worker):
    with worker.listen("127.0.0.1", PORT) as listener:
        accepted = await listener.accept()
    async with asyncio.timeout(30):
        endpoint = await UcxxEndpoint(worker, accepted).greet()
        name, numbers = await endpoint.recv_obj(), np.empty(LENGTH, np.int64)
        await endpoint.recv(numbers)
        await endpoint.send(numbers.cumsum(), tag=ANSWER)
        print(f"pyucp served {bytes(name).decode(errors='replace')}")
        await endpoint.close()


async def client(worker, host):
    async with asyncio.timeout(30):
        endpoint, sums = await UcxxEndpoint(worker, worker.connect((host, PORT))).greet(), np.empty(LENGTH, np.int64)
        await endpoint.send_obj(b"pyucp")
        await endpoint.send(np.arange(LENGTH, dtype=np.int64))
        await endpoint.recv(sums, tag=ANSWER)
        print(f"pyucp got sums up to {sums[-1]}")
        await endpoint.close()


async def main():
    with pyucp.Context() as context:
        worker = context.create_worker()
        await (client(worker, sys.argv[1]) if sys.argv[1:] else server(worker))


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except (pyucp.UcpError, TimeoutError) as error:
        sys.exit(f"error: {str(error) or 'the peer did not answer in time'}")
