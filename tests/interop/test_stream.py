"""Streams against real libucp, each way."""

import random

import pytest

import pyucp
from tests.interop.peers import LOST, TIMEOUT, Pair, noise, thirds
from tests.interop.routes import SWEEP, every_route, wired


@every_route
def test_rules_37_and_39_every_size_goes_each_way(pair, route):
    ours, theirs = wired(pair, route)
    for size in SWEEP:
        data, buffer = noise(size), bytearray(size)
        ours.stream_send(data).wait(TIMEOUT)
        assert pair.wait(theirs.stream_recv(size, waitall=True)).data == data
        received = ours.stream_recv(buffer, waitall=True)
        pair.wait(theirs.stream_send(data))
        assert (received.wait(TIMEOUT), buffer == data) == (size, True)
    assert (pair.errors, theirs.errors) == ([], [])


def test_rules_33_and_36_each_side_cuts_the_stream_where_it_likes(pair):
    ours, theirs = wired(pair, "address")
    data = noise(300_000)
    cuts = [0, *sorted(random.Random(1).choices(range(len(data)), k=20)), len(data)]
    for piece in map(slice, cuts, cuts[1:]):
        ours.stream_send([data[piece][:9], data[piece][9:]])
        theirs.stream_send([data[piece][:9], data[piece][9:]])
    at_libucp, at_pyucp, buffer = b"", b"", bytearray(7001)
    while len(at_libucp) < len(data):
        at_libucp += pair.wait(theirs.stream_recv(thirds(9001))).data
    while len(at_pyucp) < len(data):
        count = ours.stream_recv(buffer).wait(TIMEOUT)
        at_pyucp += buffer[:count]
    assert (at_libucp == data, at_pyucp == data) == (True, True)


def test_rule_41_the_nth_endpoints_pair_whichever_side_is_first(start_worker, start_peer):
    # When two connections come at once, libucp may read a socket that it has just moved, log that, and carry on.
    pair = Pair(start_worker(), start_peer(tolerate=["recv(-1) failed"]))
    ours = [pair.connect_ours() for _ in range(2)]
    pyucp.wait_all([endpoint.stream_send(bytes([number])) for number, endpoint in enumerate(ours)], TIMEOUT)
    theirs = [pair.connect_theirs() for _ in range(4)]
    for number, endpoint in enumerate(theirs):
        pair.wait(endpoint.stream_send(bytes([number])))
    ours += [pair.connect_ours() for _ in range(2)]
    buffers = [bytearray(1) for _ in ours]
    pyucp.wait_all([endpoint.stream_recv(buffer) for endpoint, buffer in zip(ours, buffers, strict=True)], TIMEOUT)
    assert b"".join(buffers) == bytes(range(4))
    assert [pair.wait(endpoint.stream_recv(9)).data for endpoint in theirs[:2]] == [b"\0", b"\1"]


@pytest.mark.parametrize("route", ["client", "server"])
def test_rule_43_what_libucp_sent_is_read_after_it_has_closed(pair, route):
    ours, theirs = wired(pair, route, "peer")
    theirs.stream_send(noise(100_000))
    pair.wait(theirs.close())
    pair.until(lambda: pair.errors)
    buffer = bytearray(100_001)
    with pytest.raises(pyucp.ConnectionReset) as caught:
        ours.stream_recv(buffer, waitall=True).result()
    assert buffer[: caught.value.length] == noise(100_000)


def test_rule_42_our_close_ends_the_receive_of_libucp_with_the_count_it_holds(pair):
    ours, theirs = wired(pair, "client", "peer")
    received = theirs.stream_recv(10, waitall=True)
    ours.stream_send(b"abcdef")
    ours.close().wait(TIMEOUT)
    assert (pair.wait(received, check=False).status in LOST, received.length) == (True, 6)
