"""A message that a probe has removed, and that the program then drops, is discarded, and its sender is released."""

import gc

import pytest

import pyucp
from tests.support import SIZES, TIMEOUT, TRANSPORTS, connected, pattern, progress_until


@pytest.fixture(params=TRANSPORTS)
def route(request, make_context):
    """A receiver, an endpoint to it, and a function that waits until it has so many unexpected messages."""
    a, b, endpoint = connected(make_context, request.param)
    return b, endpoint, lambda count: progress_until(lambda: len(b.unexpected_messages()) == count, a, b)


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_a_loop_of_probes_empties_the_queue_and_every_send_ends(route, size, sync, caplog):
    b, endpoint, arrived = route
    sends = [endpoint.tag_send(pattern(size, tag), tag, sync=sync) for tag in range(3)]
    arrived(3)
    assert [b.tag_probe(0, 0, remove=True).sender_tag for _ in range(3)] == [0, 1, 2]
    assert pyucp.wait_all([*sends, endpoint.flush()], TIMEOUT) == [None] * 4
    gc.collect()
    b.progress()
    assert (b.tag_probe(0, 0), b.pending_requests(), caplog.records) == (None, [], [])


def test_a_message_that_was_only_seen_stays_queued(route):
    b, endpoint, arrived = route
    endpoint.tag_send(b"x", 1)
    arrived(1)
    assert b.tag_probe(1) is not None
    b.progress()
    assert b.tag_recv(bytearray(1), 1).wait(TIMEOUT) == pyucp.TagInfo(1, 1)
