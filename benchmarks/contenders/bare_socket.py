"""The least that Python can do over TCP: a header the size of libucp's, no matching and no requests.

The receiver knows what comes next, and spins on `recv_into`. This is a floor for latency and bandwidth,
but not for message rate: it makes one system call per message, and joining messages beats that.
"""

import socket
import struct
from time import perf_counter_ns as now

from benchmarks.contenders.base import PythonContender

HEADER = struct.Struct("<BIQ")  # message id, length of the tag and payload, tag
EAGER, TAG = 2, 7


class BareSocket(PythonContender):
    """The loops for 8 bytes hold literals, since a global costs time: 13 of header and 8 of payload make 21."""

    name = "socket"

    def __init__(self, rank, swap):
        self.sock = connect_ranks(rank, swap)
        self.sock.setblocking(False)
        self.ring = memoryview(bytearray(65536))

    def ping(self, out, into, count):
        send, recv_into, pack, unpack = self.sock.send, self.sock.recv_into, HEADER.pack, HEADER.unpack_from
        ring, out, into, stamps = self.ring, out.data, into.data, [now()]
        for _ in range(count):
            send(pack(2, 16, 7) + out)
            while True:
                try:
                    recv_into(ring)  # 21 bytes sent alone on loopback arrive whole
                    break
                except BlockingIOError:
                    pass
            into[:] = ring[13 : 5 + unpack(ring)[1]]
            stamps.append(now())
        return stamps

    def pong(self, buffer, count):
        send, recv_into, pack, unpack = self.sock.send, self.sock.recv_into, HEADER.pack, HEADER.unpack_from
        ring, view = self.ring, buffer.data
        for _ in range(count):
            while True:
                try:
                    recv_into(ring)
                    break
                except BlockingIOError:
                    pass
            view[:] = ring[13 : 5 + unpack(ring)[1]]
            send(pack(2, 16, 7) + view)

    def source(self, buffer, window, count):
        send_window = self.send_small if buffer.nbytes == 8 else self.send_large
        for _ in range(count):
            send_window(buffer.data, window)
            self.fill(self.ring[:21])

    def sink(self, buffer, window, count):
        receive_window = self.receive_small if buffer.nbytes == 8 else self.receive_large
        for _ in range(count):
            receive_window(buffer.data, window)
            self.send_small(bytes(8), 1)

    def close(self):
        self.sock.close()

    def send_small(self, view, window):
        send, pack = self.sock.send, HEADER.pack
        for _ in range(window):
            send(pack(2, 16, 7) + view)

    def receive_small(self, view, window):
        ring, unpack = self.ring, HEADER.unpack_from
        start = end = 0
        while start < 21 * window:
            try:
                end += self.sock.recv_into(ring[end:]) or peer_closed()
            except BlockingIOError:
                continue
            while end - start >= 21:
                view[:] = ring[start + 13 : start + 5 + unpack(ring, start)[1]]
                start += 21

    def send_large(self, view, window):
        for _ in range(window):
            head, body = HEADER.pack(EAGER, len(view) + 8, TAG), view
            while body:
                try:
                    sent = self.sock.sendmsg((head, body))
                except BlockingIOError:
                    continue
                head, body = head[sent:], body[max(sent - len(head), 0) :]

    def receive_large(self, view, window):
        for _ in range(window):
            self.fill(self.ring[: HEADER.size])
            self.fill(view[: HEADER.unpack_from(self.ring)[1] - 8])

    def fill(self, view):
        while view:
            try:
                view = view[self.sock.recv_into(view) or peer_closed() :]
            except BlockingIOError:
                pass


class RenoSocket(BareSocket):
    """With the congestion control that pyucp picks on loopback, to show how much of a lead is due to that."""

    def __init__(self, rank, swap):
        super().__init__(rank, swap)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def peer_closed():
    raise ConnectionResetError("the peer closed the connection")


def connect_ranks(rank, swap):
    if rank == 0:
        sock = socket.create_connection(("127.0.0.1", swap(None)))
    else:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            swap(listener.getsockname()[1])
            sock = listener.accept()[0]
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock
