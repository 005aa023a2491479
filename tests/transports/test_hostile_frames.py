"""Malformed bytes from a peer fail that connection alone."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.wireup.wire import Kind
from tests.support import (
    CM,
    CONFIG,
    CONN_ACK,
    MAGIC,
    PUT_ACK,
    PUT_REQ,
    RENDEZVOUS,
    SINGLE,
    TIMEOUT,
    RawPeer,
    assert_reaches,
    connected,
    frame,
    u64,
)

NEVER_GIVEN = 2**64 - 1


class Scene:
    """A worker with one of each kind of request open to a raw peer, and a bystander."""

    def __init__(self, context):
        self.worker, other = context.create_worker(), context.create_worker()
        self.bystander = other.connect(self.worker.address)
        self.peer = peer = RawPeer(self.worker).wire_up()
        self.link_id, self.errors = peer.worker_link_id, []
        endpoint = peer.connect(on_error=lambda _, error: self.errors.append(error))
        self.memory = bytearray(b"\xee" * 300)
        self.requests = [
            endpoint.tag_send(b"sync", 1, sync=True),
            endpoint.tag_send(bytes(RENDEZVOUS), 2),
            self.worker.tag_recv(memoryview(self.memory)[:100], 3),
            self.worker.tag_recv(memoryview(self.memory)[200:], 4),
        ]
        (self.sync_id,) = struct.unpack_from("<Q", peer.expect(AmId.EAGER_SYNC_FIRST), 32)
        (self.offer_id,) = struct.unpack_from("<Q", peer.expect(AmId.RNDV_RTS), 16)
        peer.send(AmId.RNDV_RTS, u64(3, self.link_id, 77, 0, 100) + b"\0")
        (self.fetch_id,) = struct.unpack_from("<Q", peer.expect(AmId.RNDV_RTR), 8)
        self.message_id = 88
        peer.send(AmId.EAGER_FIRST, u64(4, 100, self.message_id) + bytes(10))

    def assert_the_rest_is_unharmed(self):
        assert self.memory[100:200] == b"\xee" * 100
        assert_reaches(self.bystander, self.worker, SINGLE)


def wireup(kind, **options):
    return lambda s: frame(AmId.WIREUP, s.peer.wireup_message(kind, **options))


def short(am_id, header_size):
    return lambda s: frame(am_id, bytes(header_size - 1))


MALFORMED = {
    "id 0": lambda s: frame(0, bytes(64)),
    "id 31": lambda s: frame(31, bytes(64)),
    "id 255": lambda s: frame(255),
    "a 4 GiB frame": lambda s: struct.pack("<BI", AmId.EAGER_ONLY, 2**32 - 1),
    "short wireup": short(AmId.WIREUP, 20),
    "short eager": short(AmId.EAGER_ONLY, 8),
    "short first": short(AmId.EAGER_FIRST, 24),
    "short middle": short(AmId.EAGER_MIDDLE, 16),
    "short sync": short(AmId.EAGER_SYNC_ONLY, 24),
    "short sync first": short(AmId.EAGER_SYNC_FIRST, 40),
    "short sync ack": short(AmId.EAGER_SYNC_ACK, 9),
    "short RTS": short(AmId.RNDV_RTS, 41),
    "short ATS": short(AmId.RNDV_ATS, 9),
    "short RTR": short(AmId.RNDV_RTR, 40),
    "short data": short(AmId.RNDV_DATA, 16),
    "short event": short(CM, 4),
    "short PUT": short(PUT_REQ, 20),
    "short PUT ack": short(PUT_ACK, 4),
    "first longer than its message": lambda s: frame(AmId.EAGER_FIRST, u64(9, 2, 1) + b"abc"),
    "message id in use": lambda s: frame(AmId.EAGER_FIRST, u64(9, 50, s.message_id)),
    "middle past the end": lambda s: frame(AmId.EAGER_MIDDLE, u64(s.message_id, 99) + b"ab"),
    "middle at a huge offset": lambda s: frame(AmId.EAGER_MIDDLE, u64(s.message_id, 2**64 - 1) + b"ab"),
    "middle twice": lambda s: frame(AmId.EAGER_MIDDLE, u64(s.message_id, 50) + b"ab") * 2,
    "middles that leave a hole": lambda s: b"".join(
        frame(AmId.EAGER_MIDDLE, u64(s.message_id, offset) + bytes(50)) for offset in (40, 50)
    ),
    "early middle past the end": lambda s: (
        frame(AmId.EAGER_MIDDLE, u64(1, 9) + b"ab") + frame(AmId.EAGER_FIRST, u64(9, 10, 1))
    ),
    "sync on an unknown link": lambda s: frame(AmId.EAGER_SYNC_ONLY, u64(9, NEVER_GIVEN, 1)),
    "sync ack of an unknown request": lambda s: frame(AmId.EAGER_SYNC_ACK, u64(NEVER_GIVEN) + b"\0"),
    "sync ack of a rendezvous": lambda s: frame(AmId.EAGER_SYNC_ACK, u64(s.offer_id) + b"\0"),
    "RTS on an unknown link": lambda s: frame(AmId.RNDV_RTS, u64(9, NEVER_GIVEN, 1, 0, 5) + b"\0"),
    "RTS with an unknown opcode": lambda s: frame(AmId.RNDV_RTS, u64(9, s.link_id, 1, 0, 5) + b"\x63"),
    "RTR past the end": lambda s: frame(AmId.RNDV_RTR, u64(s.offer_id, 1, 0, RENDEZVOUS, 1)),
    "RTR of a sync send": lambda s: frame(AmId.RNDV_RTR, u64(s.sync_id, 1, 0, 4, 0)),
    "RTR of a receive": lambda s: frame(AmId.RNDV_RTR, u64(s.fetch_id, 1, 0, 4, 0)),
    "ATS for too much": lambda s: frame(AmId.RNDV_ATS, u64(s.offer_id) + b"\0" + u64(RENDEZVOUS + 1)),
    "ATS cut in its size": lambda s: frame(AmId.RNDV_ATS, u64(s.offer_id) + bytes(4)),
    "data past the end": lambda s: frame(AmId.RNDV_DATA, u64(s.fetch_id, 0) + bytes(101)),
    "large data past the end": lambda s: frame(AmId.RNDV_DATA, u64(s.fetch_id, 0) + bytes(60_000))[:1000],
    "data for a send": lambda s: frame(AmId.RNDV_DATA, u64(s.offer_id, 0) + b"x"),
    "data for an unknown request": lambda s: frame(AmId.RNDV_DATA, u64(NEVER_GIVEN, 0) + b"x"),
    "unknown wireup type": wireup(99),
    "unknown error mode": wireup(Kind.REQUEST, error_mode=9),
    "wireup from link 0": wireup(Kind.REQUEST, source_id=0),
    "wireup to an unknown link": wireup(Kind.REPLY, destination_id=NEVER_GIVEN),
    "reply with no request": wireup(Kind.REPLY),
    "request that cannot be answered": wireup(Kind.REQUEST, destination_id=0, uuid=2, devices=()),
    "wireup with a cut address": lambda s: frame(AmId.WIREUP, s.peer.wireup_message(Kind.REQUEST)[:-3]),
    "unknown event": lambda s: frame(CM, struct.pack("<I", 9)),
    "ack out of turn": lambda s: frame(CM, struct.pack("<I", CONN_ACK)),
    "request with no socket address": lambda s: frame(CM, s.peer.connection_request()[:14]),
    "PUT to memory never offered": lambda s: frame(PUT_REQ, struct.pack("<QQI", id(s.memory), 8, 0)) + bytes(8),
    "ack of no PUT": lambda s: frame(PUT_ACK, struct.pack("<I", 5)),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_frame_fails_its_connection_alone(make_context, caplog, case):
    scene = Scene(make_context(**CONFIG))
    with scene.peer as peer:
        peer.write(MALFORMED[case](scene))
        peer.wait_until_dropped()
    for request in scene.requests:
        with pytest.raises(pyucp.ProtocolError, match=f"127.0.0.1:{peer.port}"):
            request.result()
    assert [type(error) for error in scene.errors] == [pyucp.ProtocolError]
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    scene.assert_the_rest_is_unharmed()


@pytest.mark.parametrize(
    "greeting",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        b"POST / HTTP/1.1\r\n\r\n" + bytes(20_000),
        MAGIC + frame(AmId.EAGER_ONLY, u64(1) + b"before the handshake"),
        MAGIC + struct.pack("<BI", CM, 2**31),
        MAGIC[:4],
        b"",
    ],
    ids=["GET", "POST", "no handshake", "huge handshake", "half a magic", "silence"],
)
def test_a_stranger_is_dropped_without_a_word(make_context, caplog, greeting):
    worker = make_context(HANDSHAKE_TIMEOUT="50ms" if len(greeting) < 8 else "inf").create_worker()
    with RawPeer(worker, handshake=False) as stranger:
        stranger.write(greeting)
        assert stranger.receive() is None
    assert (worker.unexpected_messages(), caplog.records) == ([], [])


def test_a_length_on_the_peers_word_allocates_nothing(make_context):
    _, b, endpoint = connected(make_context)
    with RawPeer(b) as peer:
        peer.wire_up()
        peer.send(AmId.EAGER_FIRST, u64(1, 2**64 - 1, 5) + b"x")
        peer.send(AmId.RNDV_RTS, u64(1, peer.worker_link_id, 5, 0, 2**64 - 1) + b"\0")
        for _ in range(2):
            with pytest.raises(pyucp.MessageTruncated, match=str(2**64 - 1)):
                b.tag_recv(bytearray(8), 1).wait(TIMEOUT)
    assert_reaches(endpoint, b)


# Ids that are really in use, and numbers near the scene's sizes, get a frame past the first checks.
ids = st.sampled_from(["link_id", "sync_id", "offer_id", "fetch_id", "message_id"])
numbers = st.sampled_from([0, 1, 3, 4, 10, 50, 90, 100, RENDEZVOUS, 2**63, 2**64 - 1])
random_frames = st.tuples(
    st.sampled_from([*AmId, *range(2, 13), *range(2, 13), 32, 34, 35]),
    st.tuples(ids | numbers, ids | numbers, numbers, ids | numbers, numbers),
    st.sampled_from([1, 2, 3, 5, 5]),
    st.sampled_from([b"", b"\0", b"\xf7", bytes(9), bytes(50), bytes(90)]) | st.binary(max_size=120),
)


@settings(max_examples=300)
@given(st.lists(random_frames, min_size=1, max_size=5))
def test_random_frames_never_escape_progress_or_leave_a_request_hanging(frames):
    with pyucp.Context({"TLS": "tcp", **CONFIG}) as context:
        scene = Scene(context)
        with scene.peer as peer:
            for am_id, fields, count, tail in frames:
                values = [getattr(scene, field) if isinstance(field, str) else field for field in fields[:count]]
                peer.send(am_id, u64(*values) + tail)
            peer.flush()
        for request in scene.requests:
            pyucp.wait_any([request], TIMEOUT)
        scene.assert_the_rest_is_unharmed()
