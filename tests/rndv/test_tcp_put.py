"""tcp's own PUT, against a raw peer and between workers."""

import struct

import pytest

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.transports.tcp.targets import PutTargets
from tests.support import PUT_ACK, PUT_REQ, TIMEOUT, RawPeer, assert_reaches, connected, frame, pattern, run_idle, u64

SIZE = 400_000
DATA = pattern(SIZE)
GUARD = b"\xee" * 16


@pytest.fixture
def peer(make_context):
    with RawPeer(make_context(RNDV_THRESH="0", TCP_PUT_ENABLE="y").create_worker()) as peer:
        yield peer.wire_up()


def offered(peer):
    """A receive that waits for a PUT: its request, id, address, and its buffer with a guard at each end."""
    memory = bytearray(GUARD + bytes(SIZE) + GUARD)
    peer.send(AmId.RNDV_RTS, u64(7, peer.worker_link_id, 0x55, 0, SIZE) + b"\0")
    receive = peer.worker.tag_recv(memoryview(memory)[16:], 7)
    rtr = peer.expect(AmId.RNDV_RTR)
    _, receive_id, address, _, _ = struct.unpack_from("<5Q", rtr)
    assert address
    assert rtr[40:] == bytes(9)
    return receive, receive_id, address, memory


def put(address, data, sn=0):
    return frame(PUT_REQ, struct.pack("<QQI", address, len(data), sn)) + data


def atp(receive_id, size, status=0):
    return frame(AmId.RNDV_ATP, struct.pack("<QbQ", receive_id, status, size))


@pytest.mark.parametrize("cut", [1, 100, SIZE // 2, SIZE - 1])
def test_puts_land_in_any_order_and_their_atps_add_up(peer, cut):
    receive, receive_id, address, memory = offered(peer)
    peer.write(put(address + cut, DATA[cut:]) + atp(receive_id, 1) + put(address, DATA[:cut], 1))
    assert [peer.expect(PUT_ACK) for _ in range(2)] == [struct.pack("<I", sn) for sn in range(2)]
    assert not receive.done
    peer.write(atp(receive_id, SIZE - 1))
    assert receive.wait(TIMEOUT).length == SIZE
    assert memory == GUARD + DATA + GUARD


@pytest.mark.parametrize(("start", "length"), [(-8, 8), (-1, 8), (SIZE - 7, 8), (0, SIZE + 1), (SIZE + 4096, 8)])
def test_a_put_outside_the_offered_bytes_drops_the_connection_and_writes_nothing(peer, start, length):
    receive, _, address, memory = offered(peer)
    peer.write(put(address + start, b"\xff" * length))
    with pytest.raises(pyucp.ProtocolError, match="PUT of"):
        receive.wait(TIMEOUT)
    assert memory == GUARD + bytes(SIZE) + GUARD


def test_a_buffer_is_closed_to_puts_once_its_receive_has_ended(peer):
    receive, receive_id, address, memory = offered(peer)
    peer.write(put(address, DATA) + atp(receive_id, SIZE))
    receive.wait(TIMEOUT)
    peer.write(put(address, bytes(SIZE), 1))
    assert len([peer.expect(PUT_ACK) for _ in range(2)]) == 2
    assert memory == GUARD + DATA + GUARD


def test_a_receive_that_fails_in_the_middle_of_a_put_is_written_no_further(peer):
    receive, _, address, memory = offered(peer)
    whole = put(address, DATA)
    peer.write(whole[:1000])
    run_idle(peer.worker)
    peer.connect().close(force=True)
    assert receive.status is pyucp.Status.CANCELED
    before = bytes(memory)
    peer.write(whole[1000:])
    run_idle(peer.worker)
    assert memory == before


def test_atps_for_more_than_the_message_are_refused(peer):
    receive, receive_id, _, _ = offered(peer)
    peer.write(atp(receive_id, SIZE + 1))
    with pytest.raises(pyucp.ProtocolError, match="add up to more"):
        receive.wait(TIMEOUT)


def test_an_atp_with_an_error_fails_the_receive(peer):
    receive, receive_id, _, _ = offered(peer)
    peer.write(atp(receive_id, SIZE, pyucp.Status.IO_ERROR))
    with pytest.raises(pyucp.UcpError, match="could not write"):
        receive.wait(TIMEOUT)


@pytest.mark.parametrize(("enable", "puts"), [("auto", 1), ("y", 1), ("n", 0)])
@pytest.mark.parametrize("by_listener", [False, True])
def test_between_workers_a_large_message_is_one_put(make_context, monkeypatch, enable, puts, by_listener):
    lengths, place = [], PutTargets.place
    monkeypatch.setattr(PutTargets, "place", lambda *given: lengths.append(given[2]) or place(*given))
    sender, receiver, endpoint = connected(make_context, TCP_PUT_ENABLE=enable)
    if by_listener:
        listener = receiver.listen()
        endpoint = sender.connect(("127.0.0.1", listener.port))
        listener.accept().wait(TIMEOUT)
    assert_reaches(endpoint, receiver, 8 << 20)
    assert lengths == [8 << 20] * puts
