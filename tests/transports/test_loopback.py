"""The self transport."""

import tracemalloc

import pytest

import pyucp
from tests.support import TIMEOUT, assert_reaches, connected, pattern


def test_self_reaches_no_other_worker(make_context):
    context = make_context(TLS="self")
    a, b = context.create_worker(), context.create_worker()
    with pytest.raises(pyucp.Unreachable, match="another worker"):
        a.connect(b.address).ready().wait(TIMEOUT)


@pytest.mark.parametrize("threshold", ["0", "inf"])
def test_a_large_message_to_oneself_is_not_held_twice(make_context, threshold):
    worker, _, endpoint = connected(make_context, "self", RNDV_THRESH=threshold)
    data, buffer = pattern(2**24), bytearray(2**24)
    tracemalloc.start()
    try:
        pyucp.wait_all([worker.tag_recv(buffer, 1), endpoint.tag_send(data, 1)], TIMEOUT)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert buffer == data
    assert peak < 2**22


def test_a_forced_close_in_the_middle_of_a_message_fails_its_receive(make_context):
    worker, _, endpoint = connected(make_context, "self", RNDV_THRESH="inf", MAX_UNEXPECTED="8G")
    receive, trigger = worker.tag_recv(bytearray(2**22), 1), worker.tag_recv(bytearray(), 2)
    # Inside a callback nothing is delivered, so the send is still unfinished at the close.
    trigger.add_done_callback(lambda _: (endpoint.tag_send(bytes(2**22), 1), endpoint.close(force=True)))
    trigger.cancel()
    with pytest.raises(pyucp.Canceled, match="closed"):
        receive.wait(TIMEOUT)
    assert_reaches(worker.connect(worker.address), worker)
