"""The wireup of one link, against a raw peer."""

import pytest

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.wireup.address import WorkerAddress
from pyucp.wireup.wire import WIREUP, Kind
from tests.support import TIMEOUT, RawPeer, assert_reaches, connected, u64

SMALLEST_UUID, LARGEST_UUID = 1, 2**64 - 1


@pytest.fixture
def worker(make_context):
    return make_context().create_worker()


def expect_request(peer):
    message = peer.expect(AmId.WIREUP)
    kind, error_mode, conn_sn, peer.worker_link_id, destination_id = WIREUP.parse(message)
    assert (kind, conn_sn, destination_id) == (Kind.REQUEST, 0, 0)
    return error_mode, WorkerAddress.parse(message[WIREUP.size :], in_wireup=True)


@pytest.mark.parametrize(("error_mode", "code"), [(None, 0), ("none", 0), ("peer", 1)])
def test_wireup_waits_for_a_send_that_needs_an_answer_and_holds_back_later_ones(worker, error_mode, code):
    with RawPeer(worker) as peer:
        endpoint = peer.connect(error_mode=error_mode)
        peer.accept_channel()
        for tag, sync in enumerate([False, True, False]):
            endpoint.tag_send(b"", tag, sync=sync)
        assert peer.expect(AmId.EAGER_ONLY) == u64(0)
        assert expect_request(peer) == (code, WorkerAddress.parse(worker.address))
        assert peer.flush() == []
        peer.send(AmId.WIREUP, peer.wireup_message(Kind.REPLY, error_mode=code, devices=()))
        assert peer.expect(AmId.EAGER_SYNC_FIRST)[24:32] == u64(peer.LINK_ID)
        assert peer.expect(AmId.EAGER_ONLY) == u64(2)


@pytest.mark.parametrize("uuid", [SMALLEST_UUID, LARGEST_UUID])
def test_when_requests_cross_only_the_larger_uuid_replies(worker, uuid):
    with RawPeer(worker, uuid=uuid) as peer:
        peer.connect().tag_send(b"", 1, sync=True)
        peer.accept_channel()
        expect_request(peer)
        peer.send(AmId.WIREUP, peer.wireup_message(Kind.REQUEST, destination_id=0))
        if uuid == SMALLEST_UUID:
            assert peer.expect(AmId.WIREUP)[0] == Kind.REPLY
        else:
            assert AmId.WIREUP not in dict(peer.flush())
            peer.send(AmId.WIREUP, peer.wireup_message(Kind.REPLY, devices=()))
        assert peer.expect(AmId.EAGER_SYNC_FIRST)[24:32] == u64(peer.LINK_ID)


def test_the_reply_takes_the_error_mode_of_the_request(worker):
    with RawPeer(worker) as peer:
        peer.send(AmId.WIREUP, peer.wireup_message(Kind.REQUEST, error_mode=1))
        peer.accept_channel()
        assert WIREUP.parse(peer.expect(AmId.WIREUP))[:2] == (Kind.REPLY, 1)


def test_a_keepalive_is_answered_only_for_a_link_that_has_gone(worker):
    with RawPeer(worker) as peer:
        peer.send(AmId.WIREUP, peer.wireup_message(Kind.EP_CHECK, destination_id=12345))
        peer.accept_channel()
        kind, _, conn_sn, _, destination_id = WIREUP.parse(peer.expect(AmId.WIREUP))
        assert (kind, conn_sn, destination_id) == (Kind.EP_REMOVED, 0xFFFF, peer.LINK_ID)
    with RawPeer(worker) as peer:
        peer.wire_up().send(AmId.WIREUP, peer.wireup_message(Kind.EP_CHECK))
        assert peer.flush() == []


def test_ep_removed_fails_the_endpoint(worker):
    with RawPeer(worker) as peer:
        send = peer.wire_up().connect().tag_send(b"", 1, sync=True)
        peer.send(AmId.WIREUP, peer.wireup_message(Kind.EP_REMOVED, devices=()))
        with pytest.raises(pyucp.ConnectionReset, match="dropped its end"):
            send.wait(TIMEOUT)


def test_a_link_fails_with_the_connection_that_brings_its_answers(worker):
    with RawPeer(worker) as peer:
        send = peer.connect().tag_send(b"", 1, sync=True)
        peer.accept_channel()
        expect_request(peer)
        with RawPeer(worker) as other_socket:
            other_socket.send(AmId.WIREUP, peer.wireup_message(Kind.REPLY, devices=()))
            peer.expect(AmId.EAGER_SYNC_FIRST)
        with pytest.raises(pyucp.ConnectionReset):
            send.wait(TIMEOUT)


def test_a_peer_whose_request_cannot_be_answered_is_hung_up_on(worker):
    with RawPeer(worker) as peer:
        sharer = peer.connect()  # takes this socket, so the reply must dial the peer's port, where nothing listens
        peer.accept_channel()
        peer.send(AmId.WIREUP, peer.wireup_message(Kind.REQUEST, uuid=2))
        assert peer.receive() is None
        with pytest.raises(pyucp.Unreachable):
            sharer.tag_send(b"", 1).wait(TIMEOUT)


@pytest.mark.parametrize("versions", [("v2", "v2"), ("v1", "v2"), ("v2", "v1")])
def test_the_two_sides_need_not_agree_on_the_address_version(make_context, versions):
    a, b = (make_context(ADDRESS_VERSION=version).create_worker() for version in versions)
    assert [f"v{WorkerAddress.parse(worker.address).version}" for worker in (a, b)] == list(versions)
    assert_reaches(a.connect(b.address), b)
    assert_reaches(b.connect(a.address), a)


def test_a_name_that_the_peer_chose_cannot_drive_a_terminal(make_context):
    a, _, _ = connected(make_context)
    named = make_context(ADDRESS_DEBUG_INFO="y").create_worker(name="rank\x1b[2J\n0")
    assert r"to rank\x1b[2J\n0" in repr(a.connect(named.address))
