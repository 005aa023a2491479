"""A trace of one side, when the other is real libucp and leaves none."""

import pytest

from pyucp.study import Trace
from tests.interop.peers import RENDEZVOUS, SINGLE, Pair
from tests.interop.test_sockaddr import join


@pytest.mark.parametrize("way", ["tcp", "sm", "client", "server"])
def test_libucp_has_a_lifeline_and_its_frames_join_our_requests(start_worker, start_peer, tmp_path, way):
    settings = {"TLS": "sm" if way == "sm" else "tcp", "RNDV_THRESH": "64k"}
    pair = Pair(start_worker(TRACE=str(tmp_path), **settings), start_peer(**settings))
    ours, theirs = join(pair, way) if way in ("client", "server") else (pair.connect_ours(), pair.connect_theirs())
    for size in SINGLE, RENDEZVOUS:
        pair.to_libucp(ours, size)
        pair.to_pyucp(theirs, size)

    trace = Trace.read(tmp_path)
    timeline = trace._timeline
    _, libucp, *others = timeline.lifelines
    assert not libucp.traced
    assert [each.name for each in others] == (["unnamed posix senders"] if way == "sm" else [])
    assert [message.length for message in timeline.messages] == [SINGLE, SINGLE, RENDEZVOUS, RENDEZVOUS]
    assert all(arrow.message and not arrow.lost for arrow in timeline.arrows if arrow.family != "wireup")
