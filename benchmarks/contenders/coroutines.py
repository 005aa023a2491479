"""The loops of every contender under asyncio, and the standard library's own."""

import abc
import asyncio
from time import perf_counter_ns as now

import numpy as np

from benchmarks.contenders.bare_socket import EAGER, HEADER, TAG, connect_ranks, peer_closed
from benchmarks.contenders.base import PythonContender


class AsyncContender(PythonContender):
    """Each operation is awaited before the next starts, as most asyncio programs have it."""

    def __init__(self, rank, swap):
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        self.run, self.ack = loop.run_until_complete, np.zeros(8, np.uint8)
        self.run(self.open(rank, swap))

    @abc.abstractmethod
    async def open(self, rank, swap):
        """Connect, so that `self.send(buffer)` and `self.recv(buffer)` can be awaited."""

    def ping(self, out, into, count):
        return self.run(self.timed_trips(out, into, count))

    def pong(self, buffer, count):
        self.run(self.windows(self.recv, buffer, 1, self.send, buffer, count))

    def source(self, buffer, window, count):
        self.run(self.windows(self.send, buffer, window, self.recv, self.ack, count))

    def sink(self, buffer, window, count):
        self.run(self.windows(self.recv, buffer, window, self.send, self.ack, count))

    async def timed_trips(self, out, into, count):
        send, recv, stamps = self.send, self.recv, [now()]
        for _ in range(count):
            await send(out)
            await recv(into)
            stamps.append(now())
        return stamps

    async def windows(self, move, buffer, window, answer, reply, count):
        for _ in range(count):
            for _ in range(window):
                await move(buffer)
            await answer(reply)


class AsyncioStreams(AsyncContender):
    """The bare socket's header, and no matching."""

    name = "asyncio-streams"
    pinned = False

    async def open(self, rank, swap):
        self.reader, self.writer = await asyncio.open_connection(sock=connect_ranks(rank, swap), limit=1 << 20)
        self.writer.transport.set_write_buffer_limits(0)  # the loop stops between batches, so drain in full

    async def send(self, buffer):
        view, write = buffer.data, self.writer.write
        if len(view) > 8192:
            write(HEADER.pack(EAGER, len(view) + 8, TAG))
            write(view)
        else:
            write(HEADER.pack(EAGER, len(view) + 8, TAG) + view)
        await self.writer.drain()

    async def recv(self, buffer):
        length = HEADER.unpack(await self.reader.readexactly(HEADER.size))[1] - 8
        view, start = buffer.data, 0
        while start < length:  # for large payloads this beats one readexactly()
            data = await self.reader.read(length - start) or peer_closed()
            view[start : start + len(data)] = data
            start += len(data)
