"""ucxx, the Python binding of libucp, with the libucp of its own wheel. It needs no GPU."""

from time import perf_counter_ns as now

import numpy as np

from benchmarks.contenders.base import OVER_TCP, PythonContender
from benchmarks.contenders.coroutines import AsyncContender

DATA, ACK = 7, 8
NEEDS = {"ucxx": "ucxx-cu12", "libucx": "libucx-cu12"}
_CLOSED = []  # never destroyed: libucp takes long to cancel a deep queue


class UcxxRequests(PythonContender):
    name = "ucxx"
    needs = NEEDS
    settings = OVER_TCP

    def __init__(self, rank, swap):
        from ucxx._lib.arr import Array
        from ucxx._lib.libucxx import Feature, UCXAddress, UCXContext, UCXEndpoint, UCXWorker, UCXXTag, UCXXTagMask

        worker = UCXWorker(UCXContext(feature_flags=(Feature.TAG,)))
        address = UCXAddress.create_from_buffer(bytes.fromhex(swap(bytes(worker.address).hex())))
        endpoint = UCXEndpoint.create_from_worker_address(worker, address, False)
        progress, send, recv = worker.progress, endpoint.tag_send, worker.tag_recv

        def post(buffer, tag, mask=None):
            if mask is None:
                return recv(Array(buffer), UCXXTag(tag))
            return recv(Array(buffer), UCXXTag(tag), UCXXTagMask(mask))

        def wait(request):
            while not request.completed:
                progress()

        self.start = lambda buffer, tag: send(Array(buffer), UCXXTag(tag))
        self.post, self.wait, self.ack = post, wait, np.zeros(8, np.uint8)
        self.pong(self.ack, 2) if rank else self.ping(self.ack, self.ack, 2)  # wireup needs both sides to progress

    def close(self):
        _CLOSED.append(self)

    def wait_all(self, requests):
        for request in requests:
            self.wait(request)

    def ping(self, out, into, count):
        start, post, wait, stamps = self.start, self.post, self.wait, [now()]
        for _ in range(count):
            wait(start(out, DATA))
            wait(post(into, DATA))
            stamps.append(now())
        return stamps

    def pong(self, buffer, count):
        start, post, wait = self.start, self.post, self.wait
        for _ in range(count):
            wait(post(buffer, DATA))
            wait(start(buffer, DATA))

    def source(self, buffer, window, count):
        start = self.start
        for _ in range(count):
            self.wait_all([start(buffer, DATA) for _ in range(window)])
            self.wait(self.post(self.ack, ACK))

    def sink(self, buffer, window, count):
        post = self.post
        for _ in range(count):
            self.wait_all([post(buffer, DATA) for _ in range(window)])
            self.wait(self.start(self.ack, ACK))


class UcxxAsyncio(AsyncContender):
    name = "ucxx-asyncio"
    needs = NEEDS
    settings = OVER_TCP
    progress_mode = "thread"  # its default
    pinned = False

    async def open(self, rank, swap):
        import ucxx

        ucxx.init(progress_mode=self.progress_mode)
        address = ucxx.get_ucx_address_from_buffer(bytes.fromhex(swap(bytes(ucxx.get_worker_address()).hex())))
        endpoint = await ucxx.create_endpoint_from_worker_address(address, False)
        self.send = lambda buffer: endpoint.send(buffer, tag=DATA, force_tag=True)
        self.recv = lambda buffer: endpoint.recv(buffer, tag=DATA, force_tag=True)


class UcxxPolling(UcxxAsyncio):
    name = "ucxx-polling"
    progress_mode = "polling"
    pinned = True
