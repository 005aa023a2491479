"""pyzmq: a PAIR of sockets, so no matching. It receives in place, and sends large messages with no copy."""

from time import perf_counter_ns as now

from benchmarks.contenders.base import PythonContender


class Pyzmq(PythonContender):
    name = "pyzmq"
    needs = {"zmq": "pyzmq"}  # noqa: RUF012
    pinned = False

    def __init__(self, rank, swap):
        import zmq

        self.sock = zmq.Context.instance().socket(zmq.PAIR)
        if rank == 0:
            self.sock.connect(swap(None))
        else:
            self.sock.bind("tcp://127.0.0.1:*")
            swap(self.sock.last_endpoint.decode())
        self.ack = bytearray(8)

    def ping(self, out, into, count):
        send, recv, stamps = self.sock.send, self.sock.recv_into, [now()]
        for _ in range(count):
            send(out)
            recv(into)
            stamps.append(now())
        return stamps

    def pong(self, buffer, count):
        send, recv = self.sock.send, self.sock.recv_into
        for _ in range(count):
            recv(buffer)
            send(buffer)

    def source(self, buffer, window, count):
        send, copy = self.sock.send, buffer.nbytes < 65536
        for _ in range(count):
            for _ in range(window):
                send(buffer, 0, copy)
            self.sock.recv_into(self.ack)

    def sink(self, buffer, window, count):
        recv = self.sock.recv_into
        for _ in range(count):
            for _ in range(window):
                recv(buffer)
            self.sock.send(self.ack)
