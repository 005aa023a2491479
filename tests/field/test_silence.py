"""A peer whose host falls silent is found by keepalive; one that is only slow is left alone."""

import contextlib

from tests.cluster.lan import Lan
from tests.field import programs
from tests.support import Child

# Two seconds of silence are too many.
SETTINGS = {"UCX_TCP_KEEPIDLE": "1s", "UCX_TCP_KEEPINTVL": "1s", "UCX_TCP_KEEPCNT": "1", "UCX_NET_DEVICES": "wlan0"}


def test_only_a_silent_host_is_given_up_whatever_is_on_the_way_to_it(tmp_path):
    with contextlib.ExitStack() as stack:
        lan = Lan(stack, tmp_path)
        watcher, *peers = (
            stack.enter_context(Child(program, env=SETTINGS, prefix=host.argv()))
            for host, program in zip(lan.hosts, [programs.watch_peers, *[programs.stop_reading] * 2], strict=True)
        )
        watcher.say([peer.hear() for peer in peers])
        for peer in peers:
            peer.hear()
        assert watcher.hear() == "connected"
        with lan.partitioned(1):
            watcher.say()
            silent, slow = watcher.hear()
    assert silent == dict.fromkeys(["idle", "sending", "idle, by listener", "sending, by listener"], "CONNECTION_RESET")
    assert slow == dict.fromkeys(silent, "INPROGRESS")
