"""A tagged message in one tcp frame that is longer than any segment, as pyucp workers send to each other."""

import struct
import tracemalloc

import pytest

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.study import why_protocol
from pyucp.transports.tcp.wire import LONG_FRAME
from tests.field.scenes import LAYOUTS
from tests.field.strikes import Failure
from tests.support import TIMEOUT, RawPeer, connected, frame, pattern, progress_until, run_idle, u64

SIZE = 700_000  # more than the reader's ring
DATA = pattern(SIZE)
FRAME = frame(AmId.EAGER_ONLY, u64(7) + DATA)
NEXT = frame(AmId.EAGER_ONLY, u64(7) + b"next")


@pytest.fixture
def peer(make_context):
    with RawPeer(make_context().create_worker()) as peer:
        yield peer


def assert_next_follows(worker):
    assert worker.tag_recv_alloc(7).wait(TIMEOUT).data == b"next"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("cut", [0, 3, 12, 53, 100_000, 400_000, len(FRAME) - 1, len(FRAME)])
def test_the_receive_may_be_posted_at_any_point_of_the_frame(peer, cut, layout):
    buffer = LAYOUTS[layout](bytes(SIZE + 1))
    peer.write(FRAME[:cut])
    run_idle(peer.worker)
    receive = peer.worker.tag_recv(buffer, 7)
    peer.write(FRAME[cut:] + NEXT)
    assert receive.wait(TIMEOUT) == pyucp.TagInfo(7, SIZE)
    assert bytes(buffer) == DATA + b"\0"
    assert_next_follows(peer.worker)


def test_it_lands_in_a_waiting_buffer_with_no_copy_beside_it_and_then_lets_go(peer):
    buffer = bytearray(SIZE)
    receive = peer.worker.tag_recv(buffer, 7)
    tracemalloc.start()
    try:
        peer.write(FRAME)
        receive.wait(TIMEOUT)
        assert tracemalloc.get_traced_memory()[1] < SIZE // 10
    finally:
        tracemalloc.stop()
    assert buffer == DATA
    buffer.clear()  # which a view of it would prevent


def test_one_that_does_not_fit_is_consumed(peer):
    buffer = bytearray(SIZE - 1)
    receive = peer.worker.tag_recv(buffer, 7)
    peer.write(FRAME + NEXT)
    with pytest.raises(pyucp.MessageTruncated):
        receive.wait(TIMEOUT)
    assert not any(buffer)
    assert_next_follows(peer.worker)


def test_a_sender_that_is_lost_half_way_fails_the_receive(peer):
    buffer = bytearray(SIZE)
    receive = peer.worker.tag_recv(buffer, 7)
    peer.write(FRAME[:1000])
    progress_until(lambda: any(buffer[:100]), peer.worker)
    assert not receive.cancel()
    peer.socket.close()
    with pytest.raises(pyucp.ConnectionReset):
        receive.wait(TIMEOUT)
    buffer.clear()


def test_a_stated_length_reserves_nothing(peer):
    tracemalloc.start()
    try:
        peer.write(struct.pack("<BI", AmId.EAGER_ONLY, LONG_FRAME) + bytes(1000))
        run_idle(peer.worker)
        assert tracemalloc.get_traced_memory()[1] < LONG_FRAME // 20
    finally:
        tracemalloc.stop()


def test_a_longer_frame_drops_the_connection(peer, caplog):
    peer.write(struct.pack("<BI", AmId.EAGER_ONLY, LONG_FRAME + 1))
    peer.wait_until_dropped()
    assert f"over the limit of {LONG_FRAME}" in caplog.text


@pytest.mark.parametrize("posted_at", [0, 1000])
def test_an_exception_at_any_place_leaves_whole_data_or_an_error(make_context, posted_at):
    worker, striker = make_context().create_worker(), Failure(1)

    def receive_the_rest():
        peer.write(message[posted_at:20_000])
        worker.progress()
        peer.write(message[20_000:])
        receive.wait(TIMEOUT)

    while striker.where or not striker.strikes:
        with RawPeer(worker) as peer:
            buffer, message = bytearray(30_000), frame(AmId.EAGER_ONLY, u64(7) + DATA[:30_000])
            peer.write(message[:posted_at])
            peer.worker.progress()
            receive = worker.tag_recv(buffer, 7)
            striker.run(receive_the_rest)
        if not receive.cancel():
            progress_until(lambda: receive.done, worker)  # noqa: B023
        assert receive.status is not pyucp.Status.OK or buffer == DATA[:30_000], striker.where
        while (late := worker.tag_probe(7)) is not None:
            worker.tag_recv(bytearray(late.length), 7)
    assert striker.strikes > 20


@pytest.mark.parametrize(
    ("config", "size", "way"),
    [
        ({}, 65_529, "long frame"),
        ({}, LONG_FRAME - 8, "long frame"),
        ({}, LONG_FRAME - 7, "rendezvous"),
        ({"TCP_RX_SEG_SIZE": "32k"}, 65_529, "multi-frag"),
        ({"RNDV_THRESH": "512k"}, 2**20, "rendezvous"),
    ],
)
def test_between_workers(make_context, config, size, way):
    _, receiver, endpoint = connected(make_context, **{"RNDV_THRESH": "auto", **config})
    endpoint.ready().wait(TIMEOUT)
    assert way in why_protocol(endpoint, size).description
    buffers = [bytearray(size) for _ in range(3)]
    sends = [endpoint.tag_send(pattern(size, seed), 1) for seed in range(3)]
    for buffer in buffers:
        receiver.tag_recv(buffer, 1).wait(TIMEOUT)
    pyucp.wait_all(sends, TIMEOUT)
    assert buffers == [pattern(size, seed) for seed in range(3)]
