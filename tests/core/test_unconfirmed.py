"""Sends that ended OK, and whose peer was lost before any flush: the worker's flush or close says so, once."""

import contextlib

import pytest

import pyucp
from tests.am.routes import needs_posix
from tests.support import TIMEOUT, Child, assert_reaches, connected, hear, progress_until, say

pytestmark = pytest.mark.parametrize("transport", ["tcp", pytest.param("posix", marks=needs_posix)])


def receive_one_and_stop(transport):
    worker = pyucp.Context({"TLS": transport}).create_worker()
    say(worker.address.hex())
    worker.tag_recv(bytearray(1), 1).wait(TIMEOUT)
    worker.tag_recv(bytearray(1), 1).wait(TIMEOUT)
    say(None)
    hear()


def send_to_a_peer_that_is_killed(worker, transport, *, noticed=True, **options):
    with Child(receive_one_and_stop, transport) as child:
        endpoint = worker.connect(bytes.fromhex(child.hear()), **options)
        endpoint.tag_send(b"x", 1, sync=True).wait(TIMEOUT)
        endpoint.tag_send(b"x", 1).wait(TIMEOUT)
        child.hear(worker)
        endpoint.tag_send(b"never read", 2).wait(TIMEOUT)
    if noticed:
        progress_until(lambda: "failed" in repr(endpoint), worker)
    return endpoint


def test_the_next_flush_of_the_worker_fails_and_nothing_later_does(make_context, transport, caplog):
    worker = make_context(TLS=transport).create_worker()
    for _ in range(2):
        send_to_a_peer_that_is_killed(worker, transport)
    with pytest.raises(pyucp.ConnectionReset, match="and to 1 more peers was never confirmed, and may be lost"):
        worker.flush().wait(TIMEOUT)
    worker.flush().wait(TIMEOUT)
    worker.close()
    assert caplog.records == []


@pytest.mark.parametrize("noticed", [True, False])
def test_with_no_flush_the_close_says_so(make_context, transport, caplog, noticed):
    context = make_context(TLS=transport)
    _endpoint = send_to_a_peer_that_is_killed(context.create_worker(), transport, noticed=noticed)
    context.close()
    [record] = caplog.records
    assert "may be lost" in record.getMessage()


@pytest.mark.parametrize("way", ["on_error", "tag_send", "stream_recv", "flush", "close"])
def test_a_program_that_heard_through_the_endpoint_is_not_told_again(make_context, transport, caplog, way):
    worker, errors = make_context(TLS=transport).create_worker(), []
    on_error = (lambda _, error: errors.append(error)) if way == "on_error" else None
    endpoint = send_to_a_peer_that_is_killed(worker, transport, on_error=on_error)
    if on_error is None:
        arguments = {"tag_send": (b"x", 1), "stream_recv": (bytearray(1),)}.get(way, ())
        with pytest.raises(pyucp.ConnectionReset):
            getattr(endpoint, way)(*arguments).wait(TIMEOUT)
    worker.flush().wait(TIMEOUT)
    worker.close()
    assert caplog.records == []


def test_a_peer_that_closed_in_good_order_raises_no_alarm(make_context, transport, caplog):
    a, b, endpoint = connected(make_context, transport)
    assert_reaches(endpoint, b, 8)
    with contextlib.closing(a):
        b.close()
        progress_until(lambda: "failed" in repr(endpoint), a)
        a.flush().wait(TIMEOUT)
    assert caplog.records == []
