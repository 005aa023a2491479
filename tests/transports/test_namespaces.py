"""Workers in two network namespaces of one machine stand for two hosts, so their data must cross the link."""

import contextlib
import sys
from pathlib import Path

from tests.cluster.lan import Lan
from tests.cluster.lan_peer import SIZES
from tests.support import TIMEOUT
from tests.transports.shared_memory import needs

pytestmark = [needs("posix"), needs("cma")]


def bytes_received(host):
    (line,) = [line for line in Path(f"/proc/{host.pid}/net/dev").read_text().splitlines() if "wlan0:" in line]
    return int(line.partition(":")[2].split()[0])


def test_with_every_transport_allowed_each_byte_crosses_the_link(tmp_path):
    with contextlib.ExitStack() as stack:
        hosts = Lan(stack, tmp_path, size=2).hosts
        program = sys.executable, "-m", "tests.cluster.lan_peer", "pyucp", "peer"
        settings = {"UCX_TLS": None, "UCX_NET_DEVICES": "wlan0", "PYUCP_KEY": "known to both"}
        peers = [stack.enter_context(host.start(*program, **settings)) for host in hosts]
        for source, target in zip(peers, reversed(peers), strict=True):
            print(source.stdout.readline().strip(), file=target.stdin, flush=True)
        explanations = [peer.stdout.readline() for peer in peers]
        errors = [peer.communicate(timeout=TIMEOUT)[1] for peer in peers]
        for host, explanation in zip(hosts, explanations, strict=True):
            assert "cma/memory to its cma: it is in another network namespace" in explanation, errors
            assert bytes_received(host) >= sum(SIZES)
