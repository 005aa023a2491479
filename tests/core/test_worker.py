"""A worker checks what it is given before anything is sent or posted."""

import array
import mmap

import numpy as np
import pytest

import pyucp
from pyucp import TagInfo
from tests.support import RENDEZVOUS, TIMEOUT, RawPeer, assert_reaches, connected


@pytest.fixture
def watched(make_context):
    """A worker and an endpoint, which must have sent and posted nothing by the end of the test."""
    worker = make_context().create_worker()
    with RawPeer(worker) as peer:
        yield worker, peer.wire_up().connect()
        assert peer.flush() == []
        assert worker.pending_requests() == []


@pytest.mark.parametrize(
    ("value", "error", "words"),
    [
        (-1, pyucp.InvalidParam, "-1"),
        (2**64, pyucp.InvalidParam, str(2**64)),
        (np.int64(-1), pyucp.InvalidParam, "-1"),
        (1.0, TypeError, "float"),
        ("7", TypeError, "str"),
        (None, TypeError, "NoneType"),
    ],
)
def test_a_bad_tag_or_mask_is_refused_and_not_wrapped(watched, value, error, words):
    worker, endpoint = watched
    for noun, call in [
        ("tag", lambda: endpoint.tag_send(b"x", value)),
        ("tag", lambda: worker.tag_recv(bytearray(1), value)),
        ("mask", lambda: worker.tag_recv(bytearray(1), 0, value)),
        ("tag", lambda: worker.tag_probe(value)),
        ("mask", lambda: worker.tag_probe(0, value)),
    ]:
        with pytest.raises(error, match=f"{noun}.*{words}"):
            call()


@pytest.mark.parametrize(
    ("buffer", "error", "words"),
    [
        ("text", TypeError, "encode"),
        (None, TypeError, "NoneType"),
        (5, TypeError, "int"),
        (np.array([object()]), pyucp.InvalidParam, "objects"),
        (np.zeros(2, [("x", "f8"), ("y", "O")]), pyucp.InvalidParam, "objects"),
    ],
)
def test_what_is_no_buffer_is_refused(watched, buffer, error, words):
    worker, endpoint = watched
    with pytest.raises(error, match=words):
        endpoint.tag_send(buffer, 1)
    with pytest.raises(error, match=words):
        worker.tag_recv(buffer, 1)


@pytest.mark.parametrize("buffer", [b"12345678", np.frombuffer(b"12345678"), memoryview(bytearray(8)).toreadonly()])
def test_a_read_only_buffer_cannot_receive(watched, buffer):
    with pytest.raises(pyucp.InvalidParam, match="read-only"):
        watched[0].tag_recv(buffer, 1)


def test_a_malformed_address_is_refused_wherever_it_is_cut(watched):
    worker = watched[0]
    address = worker.address
    for bad in [*(address[:length] for length in range(len(address))), address + b"\0", b"\x0f" + address[1:]]:
        with pytest.raises(pyucp.InvalidParam, match="address"):
            worker.connect(bad)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"target": None}, TypeError, "None"),
        ({"error_mode": "failover"}, pyucp.InvalidParam, "'none' or 'peer'"),
        ({"on_error": 5}, TypeError, "on_error"),
    ],
)
def test_a_wrong_argument_to_connect_is_named(watched, arguments, error, words):
    worker = watched[0]
    with pytest.raises(error, match=words):
        worker.connect(**{"target": worker.address, **arguments})


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.arange(24.0).reshape(2, 3, 4),
        lambda: np.array(2.5),
        lambda: np.zeros((3, 0)),
        lambda: np.arange(6, dtype=">i4"),
        lambda: np.arange(6, dtype=np.float16),
        lambda: np.arange(6) * 1j,
        lambda: np.arange(6).astype("datetime64[s]"),
        lambda: np.array(["ab", "c"]),
        lambda: np.ones(3, [("Origin", "f8"), ("n", "i2")]),
        lambda: array.array("i", [1, 2, 3]),
    ],
)
def test_any_contiguous_buffer_travels_as_its_bytes(make_context, make):
    _, b, endpoint = connected(make_context)
    data, echo = make(), make()
    size = len(data.tobytes())
    with mmap.mmap(-1, 1000) as memory:
        assert pyucp.wait_all([endpoint.tag_send(data, np.uint64(1)), b.tag_recv(memory, 1)], TIMEOUT)[1].length == size
        assert memory[:size] == data.tobytes()
    pyucp.wait_all([endpoint.tag_send(bytes(size), 2**64 - 1), b.tag_recv(echo, np.uint64(2**64 - 1))], TIMEOUT)
    assert echo.tobytes() == bytes(size)


def test_flush_covers_every_endpoint(make_context):
    context = make_context()
    a, *others = (context.create_worker() for _ in range(4))
    assert a.flush().done
    for other in others:
        a.connect(other.address).tag_send(b"abc", 1)
    a.flush().wait(TIMEOUT)
    assert [other.unexpected_messages() for other in others] == [[TagInfo(1, 3)]] * 3


def test_flush_reports_a_lost_peer_once_the_others_have_their_messages(make_context):
    a, b, endpoint = connected(make_context)
    with RawPeer(a) as peer:
        peer.wire_up().connect().tag_send(b"x", 1)
        endpoint.tag_send(b"x", 1)
        flush = a.flush()
    with pytest.raises(pyucp.ConnectionReset):
        flush.wait(TIMEOUT)
    assert b.tag_probe(1)


def test_explain_lists_what_is_posted_unexpected_and_in_flight(make_context):
    a, b, endpoint = connected(make_context)
    assert_reaches(endpoint, b)
    assert a.explain() == "a: nothing is pending or unexpected"
    send, receive = endpoint.tag_send(bytes(RENDEZVOUS), 0xAA), b.tag_recv(bytearray(1), 0xBB, 0xFF)
    endpoint.flush().wait(TIMEOUT)
    assert (a.pending_requests(), b.pending_requests()) == ([send], [receive])
    assert "rendezvous, waiting for the peer to post" in a.explain()
    assert "tag 0xbb under mask 0xff" in b.explain()
    assert f"tag 0xaa ({RENDEZVOUS} bytes from" in b.explain()


def test_a_closed_worker_refuses_everything_and_says_why(make_context):
    a, b, endpoint = connected(make_context)
    a.close()
    for call in [
        lambda: a.connect(b.address),
        lambda: a.tag_recv(bytearray(1), 1),
        lambda: a.tag_probe(1),
        a.flush,
        lambda: endpoint.tag_send(b"x", 1),
        endpoint.flush,
        endpoint.ready,
    ]:
        with pytest.raises(pyucp.InvalidParam, match="a is closed"):
            call()
    assert (a.progress(), endpoint.close().result(), a.close()) == (0, None, None)
