"""tcp's connections and settings."""

import itertools
import struct

import pytest

import pyucp
from pyucp.proto.am_id import AmId
from tests.marks import needs_ipv6
from tests.support import (
    CM,
    CONN_ACK_AND_REQ,
    CONN_FIN,
    KEEPALIVE,
    MAGIC,
    SIZES,
    TIMEOUT,
    RawPeer,
    assert_reaches,
    connected,
    frame,
    pattern,
    progress_until,
    run_idle,
    tcp_port,
    u64,
)


@needs_ipv6
def test_ipv6(make_context):
    a, b, endpoint = connected(make_context, TCP_AF_PRIO="inet6")
    back = b.connect(a.address)
    for size in SIZES:
        assert_reaches(endpoint, b, size)
        assert_reaches(back, a, size)
    b.close()
    with pytest.raises(pyucp.ConnectionReset, match=r"\[::1\]"):
        endpoint.tag_send(b"", 1, sync=True).wait(TIMEOUT)


@needs_ipv6
def test_two_address_families_do_not_meet_and_the_error_says_so(make_context):
    a, b = make_context(TCP_AF_PRIO="inet6").create_worker(), make_context().create_worker()
    with pytest.raises(pyucp.Unreachable, match="UCX_TCP_AF_PRIO"):
        a.connect(b.address).ready().wait(TIMEOUT)


def test_workers_take_ports_from_the_range_until_none_is_free(make_context):
    # Below the ephemeral ports, so that no other test's socket takes one meanwhile.
    context, workers = make_context(TCP_PORT_RANGE="19370-19373"), []
    with pytest.raises(pyucp.Busy, match="UCX_TCP_PORT_RANGE=19370-19373"):
        workers.extend(context.create_worker() for _ in range(5))
    ports = {tcp_port(worker.address) for worker in workers}
    assert len(ports) == len(workers) >= 2
    assert ports <= set(range(19370, 19374))
    assert_reaches(workers[0].connect(workers[1].address), workers[1])


def test_an_old_address_whose_port_another_worker_has_taken_is_noticed(make_context):
    a, context = make_context().create_worker(), make_context(TCP_PORT_RANGE="19380-19389")
    with context.create_worker() as old:
        address = old.address
    new = context.create_worker()
    assert tcp_port(new.address) == tcp_port(address)
    send = a.connect(address).tag_send(b"x", 1, sync=True)
    progress_until(lambda: send.done, a, new)
    with pytest.raises(pyucp.Unreachable, match="another worker"):
        send.result()
    assert new.unexpected_messages() == []


@pytest.mark.parametrize("order", sorted(set(itertools.permutations("aaabbb"))), ids="".join)
def test_crossing_connects_in_every_order_of_progress(pair, order):
    a, b = pair
    buffers = [bytearray(100), bytearray(100)]
    requests = [b.tag_recv(buffers[0], 1), a.tag_recv(buffers[1], 1)]
    requests += [a.connect(b.address).tag_send(pattern(100, 0), 1, sync=True)]
    requests += [b.connect(a.address).tag_send(pattern(100, 1), 1, sync=True)]
    for name in order:
        (a if name == "a" else b).progress()
    pyucp.wait_all(requests, TIMEOUT)
    assert buffers == [pattern(100, 0), pattern(100, 1)]


@pytest.mark.parametrize("worker_is", ["lower", "higher"])
def test_of_two_crossing_sockets_the_one_that_the_lower_address_dialled_survives(make_context, worker_is):
    worker = make_context(TCP_PORT_RANGE="19390-19399" if worker_is == "lower" else "65400-65500").create_worker()
    with RawPeer(worker, handshake=False) as peer:
        peer.listener.listen()
        send = peer.connect().tag_send(b"queued", 1)
        run_idle(worker)
        dialled_by_worker = peer.listener.accept()[0]
        peer.write(MAGIC + frame(CM, peer.connection_request()))
        with dialled_by_worker:
            if worker_is == "higher":
                assert peer.expect(CM) == struct.pack("<I", CONN_ACK_AND_REQ)
                assert peer.expect(AmId.EAGER_ONLY) == u64(1) + b"queued"
            else:
                run_idle(worker)
                with pytest.raises(BlockingIOError):
                    peer.socket.recv(1)  # neither answered nor closed
                dialled_by_worker.sendall(frame(CM, struct.pack("<I", CONN_ACK_AND_REQ)))
                assert peer.receive() is None
            assert send.wait(TIMEOUT) is None


def test_a_port_that_answers_by_hanging_up_is_tried_only_so_often(make_context):
    worker = make_context(TCP_MAX_CONN_RETRIES="3").create_worker()
    with RawPeer(worker, handshake=False) as peer:
        peer.listener.listen()
        peer.listener.settimeout(TIMEOUT)
        ready = peer.connect().ready()
        for _ in range(4):
            run_idle(worker)
            peer.listener.accept()[0].close()
        with pytest.raises(pyucp.Unreachable, match="4 times"):
            ready.wait(TIMEOUT)


def test_after_fin_the_worker_may_go_on_sending_and_a_keepalive_has_no_answer(make_context):
    worker = make_context().create_worker()
    with RawPeer(worker) as peer:
        endpoint = peer.connect()
        peer.accept_channel()
        peer.send(KEEPALIVE)
        peer.send(CM, struct.pack("<I", CONN_FIN))
        assert peer.flush() == []
        endpoint.tag_send(b"x", 1)
        assert peer.expect(AmId.EAGER_ONLY) == u64(1) + b"x"


def test_sends_to_a_peer_that_does_not_read_stay_pending_and_then_all_arrive(make_context):
    a, b, endpoint = connected(make_context)
    endpoint.ready().wait(TIMEOUT)
    sends = [endpoint.tag_send(number.to_bytes(4) * 1024, 1) for number in range(8000)]
    run_idle(a)
    assert not sends[-1].done
    endpoint.flush().wait(TIMEOUT)
    buffer = bytearray(4096)
    for number in range(8000):
        b.tag_recv(buffer, 1).result()
        assert buffer == number.to_bytes(4) * 1024
