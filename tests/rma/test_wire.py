"""The frames of emulated RMA: as libucp was seen to send them, and as a broken peer might."""

import struct

import pytest

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.rma import wire
from tests.am.routes import captured, failure
from tests.support import RawPeer, assert_reaches, pattern, progress_until, u64

LAYOUTS = {
    header.name: header
    for header in (wire.PUT, wire.COMPLETION, wire.GET_REQUEST, wire.GET_REPLY, wire.ATOMIC_REQUEST, wire.ATOMIC_REPLY)
}
HOST = bytes(4)


def atomic(address, link, size=8, opcode=0, operands=bytes(8), request=0):
    return AmId.ATOMIC_REQ, u64(address, link, request) + struct.pack("BB", size, opcode) + operands


@pytest.fixture
def served(make_context):
    """A raw peer, its worker's mapped memory, and another worker."""
    context = make_context()
    with RawPeer(context.create_worker()) as peer:
        yield peer.wire_up(), context.mem_map(bytearray(pattern(64))), context.create_worker()


@pytest.mark.parametrize(("frame", "fields"), captured(*LAYOUTS))
def test_layouts_give_the_fields_of_captured_frames(frame, fields):
    header = LAYOUTS[AmId(frame[0]).name]
    assert list(header.parse(frame[5:])) == list(fields.values())[: len(header.fields)]


def test_each_request_gets_its_own_kind_of_answer(served):
    peer, memory, _ = served
    link, address = peer.worker_link_id, memory.address
    peer.send(AmId.PUT, u64(address, link) + HOST + u64(5))
    peer.send(*atomic(address, link, operands=u64(2)))
    peer.send(*atomic(address, link, opcode=5, operands=u64(7, 9), request=41))
    peer.send(AmId.GET_REQ, u64(address, 8, link, 43) + HOST)
    peer.send(AmId.GET_REQ, u64(address, 0, link, 45) + HOST)
    assert [peer.receive() for _ in range(5)] == [
        (AmId.CMPL, u64(peer.LINK_ID)),
        (AmId.CMPL, u64(peer.LINK_ID)),
        (AmId.ATOMIC_REP, u64(41, 7)),
        (AmId.GET_REP, u64(43, 0, 9)),
        (AmId.GET_REP, u64(45, 0)),
    ]


MALFORMED = {
    "short put": lambda address, link: (AmId.PUT, u64(address, link)),
    "put on a false link": lambda address, link: (AmId.PUT, u64(address, 3) + HOST + b"x"),
    "put at the top of memory": lambda address, link: (AmId.PUT, u64(2**64 - 1, link) + HOST + b"xy"),
    "short get": lambda address, link: (AmId.GET_REQ, u64(address, 8, link, 1)),
    "get whose length wraps": lambda address, link: (AmId.GET_REQ, u64(address + 1, 2**64 - 1, link, 1) + HOST),
    "atomic of 2 bytes": lambda address, link: atomic(address, link, 2, operands=b"ab"),
    "unknown atomic": lambda address, link: atomic(address, link, opcode=6),
    "cswap with one operand": lambda address, link: atomic(address, link, opcode=5, request=1),
    "misaligned atomic": lambda address, link: atomic(address + 4, link, operands=u64(1)),
    "completion of nothing": lambda address, link: (AmId.CMPL, u64(link)),
    "reply to no get": lambda address, link: (AmId.GET_REP, u64(3, 0) + b"x"),
    "reply to no atomic": lambda address, link: (AmId.ATOMIC_REP, u64(3, 0)),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_request_fails_its_endpoint_and_touches_nothing(served, case):
    peer, memory, other = served
    errors = []
    peer.connect(on_error=lambda _, error: errors.append(error))
    peer.send(*MALFORMED[case](memory.address, peer.worker_link_id))
    assert [type(error) for error in progress_until(lambda: errors, peer.worker)] == [pyucp.ProtocolError]
    assert memory.view == pattern(64)
    assert_reaches(other.connect(peer.worker.address), peer.worker, 64)


WRONG_ANSWERS = {
    "data beyond the get": lambda get, fetch: (AmId.GET_REP, u64(get, 4) + b"12345"),
    "data for the atomic": lambda get, fetch: (AmId.GET_REP, u64(fetch, 0) + b"1"),
    "an old value for the get": lambda get, fetch: (AmId.ATOMIC_REP, u64(get, 1)),
    "an old value of the wrong size": lambda get, fetch: (AmId.ATOMIC_REP, u64(fetch) + b"1234"),
}


@pytest.mark.parametrize("case", WRONG_ANSWERS)
def test_a_wrong_answer_fails_the_initiator_and_writes_nothing(served, case):
    peer, memory, _ = served
    endpoint, buffer = peer.connect(), bytearray(16)
    rkey = endpoint.unpack_rkey(memory.pack_rkey())
    requests = endpoint.get(memoryview(buffer)[:8], 0x1000, rkey), endpoint.atomic("add", 1, 0x1000, rkey)
    get_id = wire.GET_REQUEST.decode(peer.expect(AmId.GET_REQ))["request_id"]
    fetch_id = wire.ATOMIC_REQUEST.decode(peer.expect(AmId.ATOMIC_REQ))["request_id"]
    peer.send(*WRONG_ANSWERS[case](get_id, fetch_id))
    assert [type(failure(request)) for request in requests] == [pyucp.ProtocolError] * 2
    assert not any(buffer)
