"""Endpoints go on pairing when conn_sn wraps, and what is kept for pairing has a bound."""

import pytest

from pyucp.wireup import numbering
from pyucp.wireup.numbering import Numbering
from tests.support import TIMEOUT, assert_reaches, run_idle


def skip_endpoints(worker, peer, count):
    """As if `worker` had made and closed so many endpoints to `peer`, which would take minutes."""
    worker._wireup._matcher._numberings.of(peer._engine.uuid).made += count


@pytest.mark.parametrize("made", [65533, 2 * 65536 - 3])
def test_early_stream_bytes_reach_their_endpoints_across_the_wrap(pair, made):
    a, b = pair
    old_there, old_back = a.connect(b.address), b.connect(a.address)  # not wired up until their conn_sn is in use again
    skip_endpoints(a, b, made - 1)
    skip_endpoints(b, a, made - 1)
    for index in range(6):
        there = a.connect(b.address)
        there.stream_send(bytes([index]))
        there.close().wait(TIMEOUT)
    old_there.stream_send(b"old").wait(TIMEOUT)
    run_idle(a, b)
    assert [b.connect(a.address).stream_recv_data() for _ in range(6)] == [bytes([index]) for index in range(6)]
    assert old_back.stream_recv_data() == b"old"


def test_a_peer_that_is_a_whole_lap_ahead_does_not_pair_with_our_first_endpoint(pair):
    a, b = pair
    first = b.connect(a.address)
    skip_endpoints(a, b, 65536)
    a.connect(b.address).stream_send(b"x").wait(TIMEOUT)
    run_idle(a, b)
    assert first.stream_recv_data() is None
    skip_endpoints(b, a, 65535)
    assert b.connect(a.address).stream_recv_data() == b"x"


@pytest.mark.parametrize(
    ("made", "conn_sn", "number"),
    [
        (0, 0, 0),
        (0, 60000, 60000),
        (65530, 65535, 65535),
        (65530, 2, 65538),
        (65540, 65534, 65534),
        (131072, 1, 131073),
    ],
)
def test_the_conn_sn_of_libucp_means_the_nearest_number(made, conn_sn, number):
    peer = Numbering()
    peer.made = made
    assert peer.whole_number(conn_sn) == number


def test_a_peer_that_closes_is_forgotten(make_context):
    context = make_context()
    server = context.create_worker()
    for _ in range(3):
        with context.create_worker() as client:
            assert_reaches(endpoint := server.connect(client.address), client, 8)
        run_idle(server)
        endpoint.close()
    numberings = server._wireup._matcher._numberings
    assert not numberings._linked
    assert not numberings._idle


def test_only_so_many_peers_with_no_link_are_remembered(make_context, monkeypatch):
    monkeypatch.setattr(numbering, "MOST_IDLE_PEERS", 2)
    context = make_context()
    server, *clients = (context.create_worker() for _ in range(5))
    for client in clients:
        server.connect(client.address).close().wait(TIMEOUT)
    assert list(server._wireup._matcher._numberings._idle) == [client._engine.uuid for client in clients[-2:]]
