"""pyucp as a user would write it: the public API, with default settings but for the choice of transport."""

import warnings
from collections import deque
from time import perf_counter_ns as now

import pyucp
from benchmarks.contenders.base import OVER_TCP, Contender, PythonContender
from benchmarks.contenders.coroutines import AsyncContender

DATA, ACK = 7, 8


class Ours(Contender):
    settings = OVER_TCP

    @classmethod
    def missing(cls):
        try:
            with warnings.catch_warnings(action="error", category=pyucp.ConfigWarning):
                pyucp.Context({name.partition("_")[2]: value for name, value in cls.settings.items()}).close()
        except (pyucp.UcpError, pyucp.ConfigWarning) as error:
            return str(error)
        return None

    @classmethod
    def version(cls):
        return f"pyucp {pyucp.__version__}"


class Connected(Ours):
    def connect(self, swap):
        self.context = pyucp.Context()
        self.worker = self.context.create_worker()
        self.endpoint = self.worker.connect(bytes.fromhex(swap(self.worker.address.hex())))
        self.ack = bytearray(8)
        pyucp.wait_all([self.endpoint.tag_send(b"", ACK, sync=True), self.worker.tag_recv(self.ack, ACK)])
        swap(None, self.worker.progress)

    def close(self):
        self.context.close()


class Tags(Connected, PythonContender):
    name = "pyucp"

    def __init__(self, rank, swap):
        self.rank, self.swap = rank, swap
        self.connect(swap)
        self.start, self.post = self.endpoint.tag_send, self.worker.tag_recv
        self.wait, self.wait_all = pyucp.Request.wait, pyucp.wait_all

    def ping(self, out, into, count):
        send, recv, stamps = self.start, self.post, [now()]
        for _ in range(count):
            send(out, DATA).wait()
            recv(into, DATA).wait()
            stamps.append(now())
        return stamps

    def pong(self, buffer, count):
        send, recv = self.start, self.post
        for _ in range(count):
            recv(buffer, DATA).wait()
            send(buffer, DATA).wait()

    def source(self, buffer, window, count):
        send = self.start
        for _ in range(count):
            pyucp.wait_all([send(buffer, DATA) for _ in range(window)])
            self.post(self.ack, ACK).wait()

    def sink(self, buffer, window, count):
        recv = self.post
        for _ in range(count):
            pyucp.wait_all([recv(buffer, DATA) for _ in range(window)])
            self.start(self.ack, ACK).wait()

    def open_idle_endpoints(self, count):
        """Both ranks connect so many more endpoints to each other, and use each once."""
        import resource  # not on Windows, where this module is still imported

        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        address = bytes.fromhex(self.swap(self.worker.address.hex()))
        sends = [self.worker.connect(address).tag_send(b"", ACK, sync=True) for _ in range(count)]
        pyucp.wait_all(sends + [self.post(self.ack, ACK) for _ in range(count)])
        self.swap(None, self.worker.progress)


class TracedTags(Tags):
    name = "pyucp-traced"

    @classmethod
    def launch(cls, trial, argv):
        for rank in "01":
            trial.start(argv, PYUCP_TRACE=str(trial.folder / "trace"), **{cls.rank_variable: rank})


class Streams(Connected, PythonContender):
    name = "pyucp-stream"

    def __init__(self, rank, swap):
        self.connect(swap)
        self.send, self.recv = self.endpoint.stream_send, self.endpoint.stream_recv

    def ping(self, out, into, count):
        send, recv, stamps = self.send, self.recv, [now()]
        for _ in range(count):
            send(out).wait()
            recv(into, waitall=True).wait()
            stamps.append(now())
        return stamps

    def pong(self, buffer, count):
        send, recv = self.send, self.recv
        for _ in range(count):
            recv(buffer, waitall=True).wait()
            send(buffer).wait()

    def source(self, buffer, window, count):
        send = self.send
        for _ in range(count):
            pyucp.wait_all([send(buffer) for _ in range(window)])
            self.recv(self.ack, waitall=True).wait()

    def sink(self, buffer, window, count):
        recv = self.recv
        for _ in range(count):
            pyucp.wait_all([recv(buffer, waitall=True) for _ in range(window)])
            self.send(self.ack).wait()


class ActiveMessages(Connected, PythonContender):
    """The handler queues each message, and the loop brings its data into the buffer."""

    name = "pyucp-am"

    def __init__(self, rank, swap):
        self.connect(swap)
        self.inbox = deque()
        self.worker.set_am_handler(DATA, self.inbox.append)
        self.send, self.progress = self.endpoint.am_send, self.worker.progress

    def take(self, view):
        """A request if the data has yet to come."""
        while not self.inbox:
            self.progress()
        message = self.inbox.popleft()
        if message.data is None:
            return message.recv(view)
        view[:] = message.data
        return None

    def ping(self, out, into, count):
        send, take, into, stamps = self.send, self.take, into.data, [now()]
        for _ in range(count):
            send(DATA, b"", out).wait()
            if (fetch := take(into)) is not None:
                fetch.wait()
            stamps.append(now())
        return stamps

    def pong(self, buffer, count):
        send, take, view = self.send, self.take, buffer.data
        for _ in range(count):
            if (fetch := take(view)) is not None:
                fetch.wait()
            send(DATA, b"", buffer).wait()

    def source(self, buffer, window, count):
        send = self.send
        for _ in range(count):
            pyucp.wait_all([send(DATA, b"", buffer) for _ in range(window)])
            self.take(self.ack)

    def sink(self, buffer, window, count):
        take, view = self.take, buffer.data
        for _ in range(count):
            pyucp.wait_all([fetch for _ in range(window) if (fetch := take(view)) is not None])
            self.send(DATA, b"", self.ack).wait()


class AsyncTags(Connected, AsyncContender):
    name = "pyucp-asyncio"

    def __init__(self, rank, swap):
        self.connect(swap)
        super().__init__(rank, swap)

    async def open(self, rank, swap):
        send, recv = self.endpoint.tag_send, self.worker.tag_recv
        self.send = lambda buffer: send(buffer, DATA)
        self.recv = lambda buffer: recv(buffer, DATA)
