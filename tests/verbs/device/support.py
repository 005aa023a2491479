import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

DEVICE = os.environ.get("VERBS_DEVICE") or ("rxe0:1" if os.environ.get("RXE_VM") else None)
SETTINGS = {"TLS": "rc_verbs,tcp", "NET_DEVICES": f"{DEVICE},lo"}
TIMEOUT = 120
LARGEST = 8 << 20
BURST = 700  # more than the credit window, and than the receive queue


def _packets():
    """Soft-RoCE counts the packets that it sends in one place, and hardware in another."""
    name, port = DEVICE.split(":")
    folder = Path("/sys/class/infiniband", name, "ports", port)
    if (counter := folder / "hw_counters/sent_pkts").exists():
        time.sleep(int((folder / "hw_counters/lifespan").read_text()) / 500)  # the kernel caches it for that long
        return int(counter.read_text())
    return int((folder / "counters/port_xmit_packets").read_text())


@contextlib.contextmanager
def over_verbs(length):
    """Fails unless the device has sent packets enough for that many bytes, and tcp has not."""
    loopback = Path("/sys/class/net/lo/statistics/tx_bytes")
    packets, over_tcp = _packets(), int(loopback.read_text())
    yield
    assert _packets() - packets >= length / 4096
    if os.environ.get("RXE_VM"):  # elsewhere other programs use the loopback too
        assert int(loopback.read_text()) - over_tcp < 20_000


def verbs_channel(worker):
    (interface,) = (each for each in worker._interfaces if each.device.transport == "rc_verbs")
    (channel,) = interface._channels.values()
    return channel


def registrations(context):
    """What holds the context's protection domain open: each worker's queues, and each registered buffer."""
    return sum(len(each.users) for owner, _ in context._devices for each in getattr(owner, "_domains", {}).values())


@contextlib.contextmanager
def program(name, *arguments):
    """Runs a function of `programs.py` in a process of its own."""
    command = [sys.executable, "-m", "tests.verbs.device.programs", name, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
