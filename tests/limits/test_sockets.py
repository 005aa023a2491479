"""Sockets that say nothing, and too few descriptors."""

import contextlib
import select
import socket
import sys
import time

import pytest

import pyucp
from pyucp.cluster.control import coordinator, network
from pyucp.cluster.control.protocol import ControlConnection
from pyucp.cluster.control.supervisor import NodeTable, Supervisor
from tests.support import TIMEOUT, Child, assert_reaches, progress_until, run_idle, tcp_port

needs_ulimit = pytest.mark.skipif(sys.platform == "win32", reason="there is no ulimit")


@contextlib.contextmanager
def silent(port, count):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(socket.create_connection(("127.0.0.1", port), TIMEOUT)) for _ in range(count)]


def dropped(strangers):
    return select.select(strangers, [], [], 0)[0]


@pytest.mark.parametrize("key", ["none", "secret"])
@pytest.mark.parametrize("port", ["data", "listener"])
def test_the_oldest_silent_sockets_make_way_for_a_peer(make_context, caplog, port, key):
    context = make_context(MAX_HALF_OPEN=5, HANDSHAKE_TIMEOUT="inf", KEY=key)
    client, server = context.create_worker(), context.create_worker()
    listener = server.listen(on_request=lambda request: request.accept())
    with silent(listener.port if port == "listener" else tcp_port(server.address), 8) as strangers:
        assert_reaches(client.connect(("127.0.0.1", listener.port) if port == "listener" else server.address), server)
        assert dropped(strangers) == strangers[:4]
    (warning,) = caplog.messages
    assert "PYUCP_MAX_HALF_OPEN=5" in warning


def test_they_make_way_at_a_coordinator_too(monkeypatch):
    monkeypatch.setattr(coordinator, "GRACE", 0.05)
    serving = coordinator.Coordinator(
        network.listen(network.LOOPBACK), b"key", Supervisor(NodeTable(1, "node"), 1), print, 5
    )
    with contextlib.closing(serving), silent(serving.address.port, 8) as strangers:
        ControlConnection.open(network.connect(serving.address), b"key", dialling=True).close()
        assert dropped(strangers) == strangers[:4]


def test_a_crowd_of_real_clients_waits_its_turn(make_context, caplog):
    context = make_context(MAX_HALF_OPEN=2)
    client, server = context.create_worker(), context.create_worker()
    listener = server.listen(on_request=lambda request: request.accept())
    endpoints = [client.connect(("127.0.0.1", listener.port)) for _ in range(20)]
    run_idle(client)
    pyucp.wait_all([endpoint.ready() for endpoint in endpoints], TIMEOUT)


def test_a_client_that_spoke_in_time_is_served_however_late_the_server_looks(make_context):
    context = make_context(HANDSHAKE_TIMEOUT="200ms")
    client, server = context.create_worker(), context.create_worker()
    listener = server.listen(on_request=lambda request: request.accept())
    endpoints = [client.connect(("127.0.0.1", listener.port)) for _ in range(50)]  # more than one round reads
    server.progress()
    run_idle(client)
    time.sleep(0.25)
    for _ in range(3):
        server.progress()
    assert all(pyucp.wait_all([endpoint.ready()], TIMEOUT) for endpoint in endpoints)


@needs_ulimit
def test_strangers_cannot_use_up_the_descriptors_that_clients_need(make_context):
    from tests.limits import programs

    worker = make_context().create_worker()
    with Child(programs.serve_with_few_descriptors, 40, env={"PYUCP_HANDSHAKE_TIMEOUT": "inf"}) as child:
        address, port = child.hear()
        with silent(port, 30), silent(tcp_port(bytes.fromhex(address)), 30):
            for byte in b"a", b"q":
                endpoint, echo = worker.connect(("127.0.0.1", port)), bytearray(1)
                pyucp.wait_all([endpoint.stream_send(byte), endpoint.stream_recv(echo)], TIMEOUT)
                assert echo == byte
                progress_until(lambda endpoint=endpoint: "failed" in repr(endpoint), worker)
            assert 1 <= len(child.hear(worker)) <= 4


@needs_ulimit
@pytest.mark.parametrize("transports", ["tcp", "all"])
def test_with_no_descriptor_left_each_call_says_so_and_works_later(make_context, transports):
    from tests.limits import programs

    worker = make_context(TLS=transports).create_worker()
    listener = worker.listen(on_request=lambda request: request.accept())
    receives = [worker.tag_recv(bytearray(), 1) for _ in range(20)]
    with Child(
        programs.connect_with_no_descriptors, worker.address.hex(), listener.port, env={"UCX_TLS": transports}
    ) as child:
        outcomes, warnings = child.hear(worker)
    assert len(outcomes) >= 4
    assert sum(not receive.cancel() for receive in receives) >= 2
    assert [outcome for outcome in outcomes + warnings if "Too many open files" not in outcome] == []
