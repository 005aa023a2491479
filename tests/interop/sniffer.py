"""Captures what crosses `lo` in a private network, with tcpdump."""

import contextlib
import shutil
import signal
import sys
import time

from tests.interop.stock import PATIENCE, unavailable

LAST_WORDS = b"the capture is complete"
SAY_THEM = f"import socket; socket.socket(type=socket.SOCK_DGRAM).sendto({LAST_WORDS!r}, ('127.0.0.1', 9))"


def wait_for(condition, tcpdump):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert tcpdump.process.poll() is None, tcpdump.output
        assert time.monotonic() < deadline, tcpdump.output
        time.sleep(0.01)


def has_last_words(path):
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 65536))
        return LAST_WORDS in file.read()


@contextlib.contextmanager
def capturing(sandbox, path, interface="lo"):
    if not shutil.which("tcpdump"):
        unavailable("tcpdump is not installed")
    flags = "-U", "-n", "-B", 131072, "-Z", "root"
    tcpdump = sandbox.start("tcpdump", "-i", interface, *flags, "-w", path)
    wait_for(lambda: "listening on" in tcpdump.output, tcpdump)
    yield
    sandbox.start(sys.executable, "-I", "-S", "-c", SAY_THEM).succeeds()
    wait_for(lambda: has_last_words(path), tcpdump)
    tcpdump.process.send_signal(signal.SIGINT)
    tcpdump.wait()
    assert "\n0 packets dropped by kernel" in tcpdump.output
