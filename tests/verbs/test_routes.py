"""Which pairs of RoCE v2 ports reach each other, by the real routing tables of a network namespace."""

import ipaddress
import json
import subprocess
import sys

from pyucp.transports.verbs.routes import why_no_route
from tests.plugins.test_ofi import ISOLATED, need
from tests.support import ROOT

LAYOUT = """
link add first type veth peer name second
link add third type veth peer name management
link set first up
link set second up
link set third up
link set management up
address add 10.1.0.1/24 dev first
address add 10.2.0.1/24 dev second
address add 10.2.0.3/24 dev third
address add 10.9.0.1/24 dev management
address add fd01::1/64 dev first nodad
address add fd02::1/64 dev second nodad
route add default via 10.9.0.254
route add default via 10.2.0.254 dev second metric 50
route add 10.11.0.0/16 via 10.1.0.254
route add 10.33.0.0/16 via 10.2.0.254 dev third table 3
rule add from 10.2.0.3 table 3
"""
CASES = [
    ("first", "10.1.0.1", "10.1.0.2", None),
    ("first", "10.1.0.1", "10.2.0.2", "first has no route to 10.2.0.2"),
    ("first", "10.1.0.1", "10.11.0.2", None),  # through its gateway
    ("first", "10.1.0.1", "10.2.0.1", None),  # another port of this host
    ("first", "10.1.0.1", "10.77.0.2", "first has no route to 10.77.0.2"),
    ("second", "10.2.0.1", "10.77.0.2", None),  # by a default route that is not the preferred one
    ("second", "10.2.0.1", "10.1.0.2", "the route to 10.1.0.2 leaves by another device than second"),
    ("second", "10.2.0.1", "10.2.0.2", None),
    ("third", "10.2.0.3", "10.2.0.2", None),  # two ports on one subnet
    ("third", "10.2.0.3", "10.33.0.2", None),  # by a table of its own
    ("first", "fd01::1", "fd01::2", None),
    ("first", "fd01::1", "fd02::1", None),
    ("first", "fd01::1", "fd02::2", "the route to fd02::2 leaves by another device than first"),
    ("first", "fe80::1", "fe80::2", None),
    ("elsewhere", "10.1.0.1", "10.2.0.2", None),
]


def gid(text):
    return ipaddress.IPv6Address(text if ":" in text else f"::ffff:{text}").packed


def print_verdicts():
    subprocess.run(["ip", "-batch", "-"], input=LAYOUT.lstrip(), text=True, check=True)
    print(json.dumps([why_no_route(device, gid(own), gid(peer)) for device, own, peer, _ in CASES]))


def test_a_port_reaches_the_peers_to_which_it_has_the_best_route():
    need(sys.platform == "linux" and not subprocess.run([*ISOLATED, "true"]).returncode, "a network namespace")
    command = [*ISOLATED, sys.executable, "-c", "from tests.verbs.test_routes import print_verdicts; print_verdicts()"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=60)
    assert json.loads(done.stdout) == [case[-1] for case in CASES]
