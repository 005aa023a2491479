"""The frames of active messages: as libucp was seen to send them, and as a broken peer might."""

import struct

import pytest

import pyucp
from pyucp.am import wire
from pyucp.proto.am_id import AmId
from tests.am.routes import captured, failure
from tests.support import RawPeer, assert_reaches, progress_until, u64


def word(header_length=0, flags=0):
    return struct.pack("<HHI", 7, flags, header_length)


def first(link_id, data, total, message_id=5):
    return AmId.AM_FIRST, word(2) + data + b"hd" + u64(message_id, link_id, total)


def middle(link_id, offset, data, message_id=5):
    return AmId.AM_MIDDLE, u64(offset) + data + u64(message_id, link_id)


def rts(link_id, size, header_length=0, rest=b""):
    return AmId.RNDV_RTS, word(header_length) + u64(link_id, 99, 0, size) + b"\1" + rest


@pytest.fixture
def served(pair):
    """A raw peer, and the messages that its worker has been handed."""
    inbox = []
    pair[1].set_am_handler(7, inbox.append)
    with RawPeer(pair[1]) as peer:
        yield peer.wire_up(), inbox


@pytest.mark.parametrize(("frame", "fields"), captured("AM_SINGLE", "AM_SINGLE_REPLY", "AM_FIRST", "AM_MIDDLE"))
def test_layouts_give_the_fields_of_captured_frames(frame, fields):
    head, footer = {
        AmId.AM_SINGLE: (wire.SINGLE, None),
        AmId.AM_SINGLE_REPLY: (wire.SINGLE_REPLY, wire.SINGLE_REPLY_FOOTER),
        AmId.AM_FIRST: (wire.FIRST, wire.FIRST_FOOTER),
        AmId.AM_MIDDLE: (wire.MIDDLE, wire.MIDDLE_FOOTER),
    }[frame[0]]
    body, footer_size = frame[5:], footer.size if footer else 0
    values = head.parse(body) + (footer.parse(body[-footer_size:]) if footer else ())
    assert [*values, len(body) - head.size - footer_size] == list(fields.values())


@pytest.mark.parametrize("version", ["1.12.1", "1.13.1", "1.22.0"])
def test_captured_frames_become_the_messages_that_libucp_sent(served, version):
    peer, inbox = served
    for parameter in captured("AM_SINGLE", "AM_SINGLE_REPLY", "AM_FIRST", "AM_MIDDLE", "RNDV_RTS"):
        if version in parameter.id:
            peer.write(parameter.values[0].replace(u64(257), u64(peer.worker_link_id)))
    assert peer.flush() == []
    data = bytes(index % 251 for index in range(600))
    assert [(m.header, m.data, m.length, m.reply_ep is not None) for m in inbox] == [
        (b"defg", data[:6], 6, False),
        (b"defg", data[:6], 6, True),
        (b"defg", data, 600, False),
        (b"defg", None, 300, True),
    ]


def test_fragments_come_in_any_order_and_between_those_of_other_messages(served):
    peer, inbox = served
    link = peer.worker_link_id
    frames = middle(link, 4, b"ef"), first(link, b"all", 3, 6), first(link, b"ab", 6), middle(link, 2, b"cd")
    for frame in frames:
        peer.send(*frame)
    peer.flush()
    assert [(m.header, m.data) for m in inbox] == [(b"hd", b"all"), (b"hd", b"abcdef")]


def test_rule_46_a_peers_header_may_be_longer_than_ours(served):
    peer, inbox = served
    size = peer.worker.max_am_header + 1
    peer.send(AmId.AM_SINGLE, word(size) + bytes(size))
    peer.flush()
    assert [len(message.header) for message in inbox] == [size]


def test_a_claimed_length_allocates_nothing_and_a_cut_message_is_never_delivered(served):
    peer, inbox = served
    endpoint = peer.connect()
    peer.send(*first(peer.worker_link_id, b"ab", 2**30))
    assert peer.flush() == []
    peer.close()
    assert isinstance(failure(endpoint.stream_recv(bytearray(1))), pyucp.ConnectionReset)
    assert not inbox


MALFORMED = {
    "short single": lambda link: [(AmId.AM_SINGLE, word()[:7])],
    "header beyond a single": lambda link: [(AmId.AM_SINGLE, word(4) + b"abc")],
    "no reply footer": lambda link: [(AmId.AM_SINGLE_REPLY, word() + bytes(7))],
    "header over the footer": lambda link: [(AmId.AM_SINGLE_REPLY, word(1) + u64(link))],
    "reply to a false link": lambda link: [(AmId.AM_SINGLE_REPLY, word() + u64(3))],
    "short first": lambda link: [(AmId.AM_FIRST, word() + u64(5, link))],
    "first on a false link": lambda link: [first(3, b"ab", 2)],
    "first beyond its total": lambda link: [first(link, b"abc", 2)],
    "first twice": lambda link: [first(link, b"ab", 4)] * 2,
    "short middle": lambda link: [(AmId.AM_MIDDLE, u64(5, link))],
    "middle on a false link": lambda link: [middle(3, 2, b"cd")],
    "middle beyond the total": lambda link: [first(link, b"ab", 4), middle(link, 3, b"cd")],
    "early middle beyond the total": lambda link: [middle(link, 2**63, b"cd"), first(link, b"ab", 4)],
    "middle over the first": lambda link: [first(link, b"ab", 4), middle(link, 1, b"cd")],
    "header beyond an RTS": lambda link: [rts(link, 8, 4, b"abc")],
    "RTS on a false link": lambda link: [rts(3, 8)],
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_frame_drops_its_connection_and_nothing_else(pair, served, case):
    peer, inbox = served
    errors = []
    peer.connect(on_error=lambda _, error: errors.append(error))
    for frame in MALFORMED[case](peer.worker_link_id):
        peer.send(*frame)
    peer.wait_until_dropped()
    assert [type(error) for error in progress_until(lambda: errors, peer.worker)] == [pyucp.ProtocolError]
    assert not inbox
    assert_reaches(pair[0].connect(pair[1].address), pair[1], 64)
