"""What a Dask pipe gets from its peer. An input is active messages, each behind its length, for one real pipe."""

import asyncio
import contextlib
import struct

from pyucp.cluster.dask.loop_worker import AM_ID, LoopWorker
from pyucp.cluster.dask.pipe import LARGE, Pipe, pack_frames, unpack_frames
from tests.fuzz.target import Target, refusal
from tests.support import TIMEOUT

TAG = 7
MESSAGES = [[b"one", b"", b"three"], [b"head", bytes(LARGE), b"tail", bytes(LARGE)], []]


def unpack(data):
    with refusal():
        frames = unpack_frames(memoryview(data))
        assert sum(8 + (0 if isinstance(frame, int) else len(frame)) for frame in frames) + 8 == len(data)


async def feed_pipe(data):
    loop_worker, pipes = LoopWorker.current(), asyncio.Queue()
    with loop_worker.worker.listen(
        on_request=lambda request: pipes.put_nowait(Pipe(loop_worker, request.accept))
    ) as listener:
        loop_worker.hold(keeper := Keeper())
        endpoint = loop_worker.worker.connect((listener.host, listener.port), on_error=lambda *_: None)
        pipe = await pipes.get()
    while data:
        part, data = data[1 : 1 + data[0]], data[1 + data[0] :]
        endpoint.am_send(AM_ID, part[:9], part[9:], reply=True)
    for _ in range(2):
        endpoint.tag_send(bytes(LARGE), TAG)
    with refusal():
        await endpoint.close()
    with contextlib.suppress(BrokenPipeError):
        while True:
            assert all(isinstance(frame, bytearray | memoryview) for frame in await pipe.read())
    loop_worker.release(keeper)


class Keeper:
    def drop(self):
        pass


def pipe(data):
    faults = []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda _, context: faults.append(context))
        await asyncio.wait_for(feed_pipe(data), TIMEOUT)

    asyncio.run(main())
    assert not faults


def parts():
    def part(data, last):
        return bytes([9 + len(data)]) + struct.pack("<Q?", TAG, last) + data

    packed = [pack_frames(frames) for frames in MESSAGES]
    return [b"".join(part(each, True) for each in packed), part(packed[1][:20], False) + part(packed[1][20:], True)]


TARGETS = {
    "a Dask message": Target(unpack, lambda: [pack_frames(frames) for frames in MESSAGES]),
    "a Dask pipe": Target(pipe, parts, examples=30),
}
