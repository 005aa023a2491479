"""Field case 4: someone else's client finds the listener's port, or the worker's data port."""

import contextlib
import socket
import struct
import tracemalloc

import psutil
import pytest

from tests.support import MAGIC, TIMEOUT, assert_reaches, frame, progress_until, run_idle, tcp_port

VISITS = {
    "a short GET": b"GET /\r\n",
    "a long POST": b"POST / HTTP/1.1\r\nContent-Length: 20000\r\n\r\n" + b"x" * 20_000,
    "a TLS hello": bytes.fromhex("160301020001"),
    "a huge length": struct.pack("<Q8x", 2**31),
    "zeros": bytes(64),
    "a well-framed nonsense": struct.pack("<Q8x", 30) + b"\1" * 30,
    "a reject": struct.pack("<Qb7x", 0, -23),
    "a lane that nobody expects": MAGIC + frame(32, struct.pack("<IBQH14x", 1, 1, 2**63 + 3, 2)),
}


class Site:
    """A server with one client, and the two ports that a stranger may find."""

    def __init__(self, context):
        self.server, self.client = context.create_worker(), context.create_worker()
        self.accepted = []
        listener = self.server.listen(on_request=lambda request: self.accepted.append(request.accept()))
        self.ports = {"listener": listener.port, "data": tcp_port(self.server.address)}
        self.old = self.connect()
        self.descriptors = psutil.Process().num_fds()

    def connect(self):
        endpoint = self.client.connect(("127.0.0.1", self.ports["listener"]))
        assert_reaches(endpoint, self.server)
        return endpoint

    def visit(self, port):
        return socket.create_connection(("127.0.0.1", self.ports[port]), TIMEOUT)

    def wait_until_dropped(self, stranger):
        stranger.setblocking(False)

        def dropped():
            try:
                return not stranger.recv(100)
            except ConnectionError:
                return True
            except BlockingIOError:
                return False

        progress_until(dropped, self.server)

    def assert_unharmed(self, clients=1):
        run_idle(self.server, self.client)
        assert len(self.accepted) == clients
        assert psutil.Process().num_fds() <= self.descriptors + 4 * (clients - 1)
        assert_reaches(self.old, self.server)
        self.connect()


@pytest.fixture(params=["listener", "data"])
def port(request):
    return request.param


@pytest.mark.parametrize("visit", VISITS)
def test_bytes_that_cannot_be_ucx_are_dropped_at_once(make_context, caplog, port, visit):
    site = Site(make_context(HANDSHAKE_TIMEOUT="inf"))
    tracemalloc.start()
    try:
        with site.visit(port) as stranger:
            stranger.sendall(VISITS[visit])
            site.wait_until_dropped(stranger)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    site.assert_unharmed()
    assert caplog.records == []


@pytest.mark.parametrize("sent", [b"", b"\x30"], ids=["nothing", "a start"])
def test_a_silent_stranger_is_dropped_after_the_handshake_timeout(make_context, skip_ahead, port, sent):
    site = Site(make_context(HANDSHAKE_TIMEOUT="100s"))
    with site.visit(port) as stranger:
        stranger.sendall(sent)
        run_idle(site.server)
        skip_ahead(100)
        site.wait_until_dropped(stranger)
    site.assert_unharmed()


def test_real_clients_are_served_while_strangers_linger_and_leave(make_context, port):
    site = Site(make_context(HANDSHAKE_TIMEOUT="inf"))
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(site.visit(port)) for _ in range(20)]
        strangers[0].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        strangers[0].close()  # by a reset, before it is accepted
        site.connect()
    site.assert_unharmed(clients=2)
