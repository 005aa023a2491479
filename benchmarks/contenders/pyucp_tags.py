"""pyucp as a user would write it: the public API, with default settings."""

from time import perf_counter_ns as now

import pyucp
from benchmarks.contenders.base import UCX_OVER_TCP, PythonContender

DATA, ACK = 7, 8


class PyucpTags(PythonContender):
    name = "pyucp"
    settings = UCX_OVER_TCP

    @classmethod
    def version(cls):
        return f"pyucp {pyucp.__version__}"

    def __init__(self, rank, swap):
        self.context = pyucp.Context()
        worker = self.context.create_worker()
        endpoint = worker.connect(bytes.fromhex(swap(worker.address.hex())))
        self.send, self.recv = endpoint.tag_send, worker.tag_recv
        self.ack = bytearray(8)

    def ping(self, out, into, count):
        send, recv, stamps = self.send, self.recv, [now()]
        for _ in range(count):
            send(out, DATA).wait()
            recv(into, DATA).wait()
            stamps.append(now())
        return stamps

    def pong(self, buffer, count):
        send, recv = self.send, self.recv
        for _ in range(count):
            recv(buffer, DATA).wait()
            send(buffer, DATA).wait()

    def source(self, buffer, window, count):
        send = self.send
        for _ in range(count):
            pyucp.wait_all([send(buffer, DATA) for _ in range(window)])
            self.recv(self.ack, ACK).wait()

    def sink(self, buffer, window, count):
        recv = self.recv
        for _ in range(count):
            pyucp.wait_all([recv(buffer, DATA) for _ in range(window)])
            self.send(self.ack, ACK).wait()

    def close(self):
        self.context.close()
