"""What a flood costs the receiver, and the peers that can only be dropped. See `test_flow_control.py` for the rest."""

import re
import struct
import tracemalloc

import pytest

import pyucp
from pyucp.proto.am_id import AmId
from tests.am.routes import connect, failure, needs_posix
from tests.support import PUT_REQ, TIMEOUT, RawPeer, assert_reaches, frame, pattern, progress_until, u64

LIMIT = 2**20
PAYLOAD = pattern(4096)

between_workers = pytest.mark.parametrize("route", ["address", "listener", pytest.param("posix", marks=needs_posix)])


@pytest.mark.parametrize("route", ["address", "self", pytest.param("posix", marks=needs_posix)])
def test_unexpected_messages_take_little_more_than_their_payload_and_give_it_back(make_context, route):
    ends, count, buffer = connect(make_context, route), 1500, bytearray(4096)
    assert_reaches(ends.near, ends.b)
    tracemalloc.start()
    try:
        for tag in range(count):
            ends.near.tag_send(PAYLOAD, tag)
        ends.near.flush().wait(TIMEOUT)
        assert ends.b.tag_probe(count - 1)  # which builds an index, with a bucket for each tag
        held, _ = tracemalloc.get_traced_memory()
        for tag in range(count):
            assert (ends.b.tag_recv(buffer, 0, 0).result().sender_tag, buffer) == (tag, PAYLOAD)
        left, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 1 < held / (count * 4096) < 1.25
    assert left < held / 10


def test_a_worker_warns_once_at_the_mark_and_keeps_everything(make_context, caplog):
    ends = connect(make_context, "address", WARN_UNEXPECTED="100k")
    pyucp.wait_all([*(ends.near.tag_send(PAYLOAD, 1) for _ in range(200)), ends.near.flush()], TIMEOUT)
    (warning,) = caplog.messages
    assert re.search(r"b holds 10\d{4} bytes that its program has yet to take", warning)
    assert "PYUCP_WARN_UNEXPECTED=100k" in warning
    assert len(ends.b.unexpected_messages()) == 200


@between_workers
def test_what_has_been_taken_does_not_count(make_context, route, caplog):
    ends, buffer = connect(make_context, route, MAX_UNEXPECTED=LIMIT), bytearray(200_000)
    ends.b.set_am_handler(1, lambda message: None)
    for large in [buffer, [bytes(100_000)] * 2] * 8:  # in a long frame, and in fragments
        sends = [ends.near.tag_send(PAYLOAD, 1), ends.near.tag_send(large, 1), ends.near.stream_send(buffer)]
        pyucp.wait_all([*sends, ends.near.am_send(1, data=buffer, protocol="eager"), ends.near.flush()], TIMEOUT)
        receives = [ends.b.tag_recv(buffer, 1), ends.b.tag_recv(buffer, 1), ends.far.stream_recv(buffer, waitall=True)]
        pyucp.wait_all(receives, TIMEOUT)
    assert caplog.messages == []


@between_workers
@pytest.mark.parametrize("handled", [True, False])
def test_eager_active_messages_do_not_pile_up_before_their_handler(make_context, route, handled):
    """So they need no limit: each round hands over all that it has read, and it reads only so much."""
    ends, count = connect(make_context, route), 2000
    assert_reaches(ends.near, ends.b, 8)
    ends.b.set_am_handler(1, (lambda message: None) if handled else None)
    for _ in range(count):
        ends.near.am_send(1, data=PAYLOAD)
    flush = ends.near.flush()
    tracemalloc.start()
    try:
        flush.wait(TIMEOUT)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < count * len(PAYLOAD) / 2


FORGED = {
    "fragments of no message": lambda peer, n: frame(AmId.EAGER_MIDDLE, u64(n, 8) + b"x"),
    "empty fragments": lambda peer, n: frame(AmId.EAGER_MIDDLE, u64(1, 8)),
    "active messages that never end": lambda peer, n: frame(
        AmId.AM_FIRST, bytes(8) + b"x" + u64(n, peer.worker_link_id, 2)
    ),
    "islands of a truncated message": lambda peer, n: (
        frame(AmId.EAGER_MIDDLE, u64(0, 2 * n) + b"x") if n else frame(AmId.EAGER_FIRST, u64(7, 2**40, 0))
    ),
    "active fragments": lambda peer, n: frame(AmId.AM_MIDDLE, u64(8) + b"x" + u64(n, peer.worker_link_id)),
}


@pytest.mark.parametrize("case", FORGED)
def test_fragments_that_never_make_a_message_have_a_limit(make_context, caplog, monkeypatch, case):
    monkeypatch.setattr("pyucp.proto.reassembly._LEAST_LIMIT", LIMIT)
    worker = make_context(MAX_UNEXPECTED=LIMIT).create_worker()
    worker.tag_recv(bytearray(1), 7)
    with RawPeer(worker) as peer:
        peer.wire_up()
        peer.write(b"".join(FORGED[case](peer, n) for n in range(5000)))
        peer.wait_until_dropped()
    assert "sent too much" in caplog.messages[0]


def test_a_peer_that_asks_and_never_reads_is_dropped(make_context, caplog):
    context = make_context(MAX_UNEXPECTED=LIMIT)
    worker, memory = context.create_worker(), context.mem_map(LIMIT)
    with RawPeer(worker) as peer:
        peer.wire_up()
        peer.write(frame(AmId.GET_REQ, u64(memory.address, LIMIT, peer.worker_link_id, 1) + bytes(4)) * 5000)
        progress_until(lambda: caplog.messages, worker)
    assert "does not read" in caplog.messages[0]


@pytest.mark.slow
def test_a_peer_that_flushes_and_never_reads_is_dropped(make_context, caplog):
    worker = make_context().create_worker()
    with RawPeer(worker) as peer:
        for _ in range(100):
            peer.write(frame(PUT_REQ, struct.pack("<QQI", 0, 0, 0)) * 50_000)
    assert "answers unread" in caplog.messages[0]


@between_workers
def test_the_limit_on_a_message_holds_where_the_worker_makes_the_buffer(make_context, caplog, route):
    ends = connect(make_context, route, MAX_MESSAGE_SIZE="100k")
    for size in 102_400, 102_401, 102_401:
        ends.near.tag_send(bytes(size), 1)
    assert ends.b.tag_recv_alloc(1).wait(TIMEOUT).length == 102_400
    assert "PYUCP_MAX_MESSAGE_SIZE=100k" in str(failure(ends.b.tag_recv_alloc(1)))
    assert ends.b.tag_recv(bytearray(102_401), 1).wait(TIMEOUT).length == 102_401
    ends.near.am_send(1, data=bytes(102_401), protocol="eager")
    ends.until(lambda: ends.near_errors)
    assert "PYUCP_MAX_MESSAGE_SIZE=100k" in caplog.messages[0]
