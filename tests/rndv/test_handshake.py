"""Each side of a rendezvous, against a raw peer that answers as the releases of libucp do."""

import struct

import pytest

import pyucp
from pyucp import Status, TagInfo
from pyucp.proto.am_id import AmId
from tests.support import TIMEOUT, RawPeer, frame, pattern, run_idle, u64

SIZE = 200_000
DATA = pattern(SIZE)
EMPTY_KEY = bytes(9)


@pytest.fixture
def peer(make_context):
    with RawPeer(make_context(RNDV_THRESH="0").create_worker()) as peer:
        yield peer.wire_up()


def offer(peer):
    send = peer.connect().tag_send(DATA, 7)
    tag, link_id, send_id, _, size, opcode = struct.unpack_from("<5QB", peer.expect(AmId.RNDV_RTS))
    assert (tag, link_id, size, opcode) == (7, peer.LINK_ID, SIZE, 0)
    return send, send_id


def collect(peer, receive_id, size):
    data = b""
    while len(data) < size:
        body = peer.expect(AmId.RNDV_DATA)
        assert len(body) <= 65536
        assert body[:16] == u64(receive_id, len(data))
        data += body[16:]
    return data


def announce(peer, size=SIZE):
    peer.send(AmId.RNDV_RTS, u64(7, peer.worker_link_id, 0x55, 0xADD2E55, size) + b"\0" + EMPTY_KEY)


def fetch(peer, buffer):
    announce(peer)
    receive = peer.worker.tag_recv(buffer, 7)
    send_id, receive_id, _, size, offset = struct.unpack_from("<5Q", peer.expect(AmId.RNDV_RTR))
    assert (send_id, size, offset) == (0x55, SIZE, 0)
    return receive, receive_id


@pytest.mark.parametrize("size", [SIZE, 0], ids=["its size", "size 0, for all of it"])
def test_data_moves_only_after_the_rtr(peer, size):
    send, send_id = offer(peer)
    assert (peer.flush(), send.done) == ([], False)
    peer.send(AmId.RNDV_RTR, u64(send_id, 5, 0, size, 0))
    assert collect(peer, 5, SIZE) == DATA
    assert send.wait(TIMEOUT) is None


def test_a_message_may_be_asked_for_in_parts(peer):
    send, send_id = offer(peer)
    peer.send(AmId.RNDV_RTR, u64(send_id, 5, 0, SIZE - 1000, 1000))
    assert collect(peer, 5, SIZE - 1000) == DATA[1000:]
    assert (peer.flush(), send.done) == ([], False)
    peer.send(AmId.RNDV_RTR, u64(send_id, 6, 0, 1000, 0))
    assert collect(peer, 6, 1000) == DATA[:1000]
    assert send.wait(TIMEOUT) is None


@pytest.mark.parametrize(
    ("answers", "status"),
    [
        ([b"\0" + u64(SIZE)], Status.OK),
        ([b"\0"], Status.OK),
        ([b"\0" + u64(1), b"\0" + u64(SIZE - 1)], Status.OK),
        ([b"\xe9" + u64(SIZE)], Status.REJECTED),
    ],
    ids=["whole", "no size", "in parts", "refused"],
)
def test_an_ats_ends_the_send_with_no_data(peer, answers, status):
    send, send_id = offer(peer)
    for answer in answers:
        assert not send.done
        peer.send(AmId.RNDV_ATS, u64(send_id) + answer)
        assert peer.flush() == []
    assert send.status is status


def test_a_late_answer_to_a_finished_send_is_passed_over(peer):
    send, send_id = offer(peer)
    peer.send(AmId.RNDV_ATS, u64(send_id) + b"\0")
    peer.send(AmId.RNDV_RTR, u64(send_id, 5, 0, SIZE, 0))
    assert (peer.flush(), send.status) == ([], Status.OK)


@pytest.mark.parametrize("piece", [1000, 30_001, 2**20], ids="writes of {} bytes".format)
def test_data_may_come_in_any_order_and_be_cut_anywhere(peer, piece):
    receive, receive_id = fetch(peer, buffer := bytearray(SIZE))
    offsets = [50_000, 150_000, 0, 100_000]
    stream = b"".join(frame(AmId.RNDV_DATA, u64(receive_id, at) + DATA[at : at + 50_000]) for at in offsets)
    for start in range(0, len(stream), piece):
        peer.write(stream[start : start + piece])
        peer.worker.progress()
    assert (receive.wait(TIMEOUT), buffer) == (TagInfo(7, SIZE), DATA)


@pytest.mark.parametrize(("size", "status"), [(0, Status.OK), (SIZE, Status.MESSAGE_TRUNCATED)])
def test_an_empty_or_truncated_message_is_answered_with_success_and_its_full_size(peer, size, status):
    receive = peer.worker.tag_recv(bytearray(10), 7)
    announce(peer, size)
    assert peer.flush() == [(AmId.RNDV_ATS, u64(0x55) + b"\0" + u64(size))]
    assert receive.status is status


def test_a_receive_that_has_ended_is_not_written_to_by_a_frame_that_was_half_in(peer):
    receive, receive_id = fetch(peer, buffer := bytearray(SIZE))
    data = frame(AmId.RNDV_DATA, u64(receive_id, 0) + DATA[:60_000])
    peer.write(data[:20_000])
    run_idle(peer.worker)
    peer.connect().close(force=True)
    with pytest.raises(pyucp.Canceled):
        receive.result()
    as_left = bytes(buffer)
    peer.write(data[20_000:])
    peer.flush()
    assert buffer == as_left
