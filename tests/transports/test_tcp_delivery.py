"""What is sent over tcp arrives, though its sender makes no further progress or closes."""

import contextlib
import socket
import sys

import pytest

import pyucp
from pyucp.transports.tcp import reader, wire, writer
from tests.support import KEEPALIVE, TIMEOUT, RawPeer, assert_reaches, descriptors, pattern, progress_until, run_idle
from tests.transports.lingering import wait_for_closing_sockets

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's socket options")


@pytest.fixture(params=["worker address", "socket address"])
def linked(request, make_context):
    """Two workers that progress apart, with an endpoint each way that has been used."""
    a, b = make_context().create_worker(), make_context().create_worker()
    if request.param == "worker address":
        forth, back = a.connect(b.address), b.connect(a.address)
    else:
        listener = b.listen()
        forth, accept = a.connect(("127.0.0.1", listener.port)), listener.accept()
        progress_until(lambda: accept.done, a, b)
        back = accept.result()
    assert_reaches(forth, b)
    assert_reaches(back, a)
    run_idle(a, b)
    return a, b, forth, back


@pytest.mark.parametrize(("count", "size"), [(2, 8), (11, 8), (100, 8), (3, 20_000), (30, 2000)])
@pytest.mark.parametrize("family", ["tag", "am", "stream"])
def test_a_burst_arrives_with_no_further_call_of_the_sender(linked, family, count, size):
    _, b, forth, back = linked
    arrived, buffers = [], [bytearray(size) for _ in range(count)]
    b.set_am_handler(1, lambda message: arrived.append(bytes(message.data)))
    for buffer in buffers if family != "am" else ():
        receive = b.tag_recv(buffer, 1) if family == "tag" else back.stream_recv(buffer, waitall=True)
        receive.add_done_callback(lambda _, buffer=buffer: arrived.append(buffer))
    send = {
        "tag": lambda data: forth.tag_send(data, 1),
        "am": lambda data: forth.am_send(1, b"", data, protocol="eager"),
        "stream": forth.stream_send,
    }[family]
    messages = [pattern(size, number) for number in range(count)]
    assert all(send(message).done for message in messages)
    progress_until(lambda: len(arrived) == count, b)
    assert arrived == messages


def nagle_is_on(worker):
    (sock,) = worker._interfaces[0]._connections.values()
    return not sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@linux_only
def test_the_kernel_joins_only_during_a_burst_whose_every_read_is_acknowledged(linked, monkeypatch):
    a, b, forth, _ = linked
    acknowledged, acknowledge = [], reader.acknowledge_now
    monkeypatch.setattr(reader, "acknowledge_now", lambda sock: acknowledged.append(acknowledge(sock)))

    def send_one():
        """Gives how often the receiver acknowledged it at once."""
        acknowledged.clear()
        forth.tag_send(b"x", 2)
        b.tag_recv(bytearray(1), 2).wait(TIMEOUT)
        return len(acknowledged)

    for _ in range(writer._BURST):
        send_one()
    assert nagle_is_on(a)
    assert send_one() == 1
    run_idle(a, b)
    assert not nagle_is_on(a)
    for _ in range(3):
        assert send_one() == 0
        assert not nagle_is_on(a)
        a.progress()


def test_the_kernel_never_joins_for_a_peer_that_has_not_said_hello(make_context):
    worker = make_context().create_worker()
    with RawPeer(worker) as peer:
        endpoint = peer.connect()
        peer.accept_channel()
        endpoint.ready().wait(TIMEOUT)
        assert all(endpoint.tag_send(b"x", 1).done for _ in range(100))
        assert not nagle_is_on(worker)
        assert KEEPALIVE not in dict(peer.flush())


def test_a_hello_that_is_cut_short_drops_the_connection(make_context):
    with RawPeer(make_context().create_worker()) as peer:
        peer.send(KEEPALIVE, wire.HELLO + b"short")
        assert peer.flush() is None


def fill_socket(endpoint):
    """Gives the number of sends that ended before the socket was full."""
    count = 0
    while endpoint.tag_send(pattern(4000, count % 7), 1).done:
        count += 1
    return count


def receive_all(worker, count):
    buffer = bytearray(4000)
    for number in range(count):
        worker.tag_recv(buffer, 1).wait(TIMEOUT)
        assert buffer == pattern(4000, number % 7)


@linux_only
@pytest.mark.parametrize("answer", ["before", "after"])
def test_a_close_destroys_nothing_though_the_peer_has_answered(linked, answer):
    a, b, forth, back = linked
    count = fill_socket(forth)
    if answer == "before":
        back.tag_send(b"unread", 2)
    with contextlib.suppress(TimeoutError):
        a.close(timeout=0)
    back.tag_send(b"too late", 2)
    receive_all(b, count)


@linux_only
def test_a_socket_lingers_no_longer_than_its_peer(make_context):
    before = descriptors()
    contexts = make_context(), make_context()
    a, b = (context.create_worker() for context in contexts)
    endpoint = a.connect(b.address)
    assert_reaches(endpoint, b)
    fill_socket(endpoint)
    for context in contexts:
        with contextlib.suppress(TimeoutError):
            context.close(timeout=0)
    wait_for_closing_sockets()
    assert descriptors() <= before


@pytest.mark.parametrize("linked", ["socket address"], indirect=True)
def test_a_busy_receiver_gets_all_that_a_client_sent_before_it_hung_up(linked, skip_ahead):
    _, b, forth, _ = linked
    count = fill_socket(forth)
    forth.close(force=True)
    for _ in range(3):
        b.progress()
        skip_ahead(5)
    receive_all(b, count)
    with pytest.raises(pyucp.ConnectionReset):
        linked[3].tag_send(b"", 1, sync=True).wait(TIMEOUT)
