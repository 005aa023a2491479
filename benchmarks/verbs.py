"""RDMA reads by `pyucp perftest` beside `ucx_perftest`, on rc_verbs over an emulated Soft-RoCE device.

    python -m tests.verbs.rxe_vm -t 900 python -m benchmarks.verbs

The guest's one emulated CPU is also its network card, so only the ratios mean anything, and they say little of
hardware. It runs nowhere else, since the stock server listens on every interface.
"""

import argparse
import itertools
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from pyucp.testing.libucp import find_installs

SETTINGS = {"UCX_NET_DEVICES": "rxe0:1,lo", "UCX_RNDV_SCHEME": "get_zcopy", "UCX_WARN_UNUSED_ENV_VARS": "n"}
PACKETS = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts")
MTU = 4096
PATIENCE = 300
# The RDMA reads are those of a rendezvous, since the stock ucp_get does not end here.
TEST, SIZE, COUNT = "tag_bw", 4 << 20, 20

_ports = itertools.count(13337)


def listens(port):
    return re.search(rf":{port:04X} [0:]+ 0A ", Path("/proc/net/tcp").read_text())


def measure(program, auxiliary, test, size, count):
    """Microseconds for one operation."""
    port, env, packets = next(_ports), os.environ | SETTINGS, int(PACKETS.read_text())
    env["UCX_TLS"] = f"rc_verbs,{auxiliary}"
    with subprocess.Popen([*program, "-p", str(port)], env=env, stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while not listens(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"the server of {program} did not start")
                time.sleep(0.2)
            flags = f"127.0.0.1 -p {port} -t {test} -s {size} -n {count} -w 2 -f -v".split()
            run = subprocess.run([*program, *flags], env=env, capture_output=True, text=True, timeout=PATIENCE)
        finally:
            server.kill()
    rows = [line.split(",") for line in run.stdout.splitlines() if re.match(r"\s*\d+,", line)]
    if run.returncode or not rows:
        sys.exit(f"{program} failed:\n{run.stdout}{run.stderr}")
    if int(PACKETS.read_text()) - packets < count * max(1, size // MTU):
        sys.exit(f"the data of {program} did not go over verbs")
    return float(rows[-1][3])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="the two take turns, and the median counts (default 3)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds is at least 1")
    if not os.environ.get("RXE_VM"):
        sys.exit("this runs in the guest: python -m tests.verbs.rxe_vm python -m benchmarks.verbs")
    install = max(find_installs(), key=lambda each: each.release, default=None)
    if install is None or install.release < (1, 22):
        sys.exit("UCX_PREFIX must name libucp 1.22 or later, since the ud_verbs of 1.13 times out on Soft-RoCE")
    programs = ([sys.executable, "-m", "pyucp", "perftest"], "tcp"), ([install.program("ucx_perftest")], "ud_verbs")
    print(f"EMULATED: Soft-RoCE on one emulated CPU. Microseconds an operation, beside libucp {install.version}")
    print(f"{'test':8} {'bytes':>8} {'pyucp':>10} {'libucp':>10}  pyucp's rate / libucp's", flush=True)
    rounds = [[measure(*program, TEST, SIZE, COUNT) for program in programs] for _ in range(arguments.rounds)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"{TEST:8} {SIZE:8} {ours:10.0f} {theirs:10.0f}  {theirs / ours:.2f}")


if __name__ == "__main__":
    main()
