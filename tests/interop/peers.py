"""What the tests against real libucp share."""

import functools
import os
import random
import socket
import time

import pytest

from pyucp.base.status import Status
from pyucp.testing.libucp import find_installs

VERSIONS_IN_CI = ("1.13.1", "1.22.0")
TIMEOUT = 30
LOST = (Status.CONNECTION_RESET, Status.ENDPOINT_TIMEOUT)  # which of them libucp reports depends on its version
LARGEST = 32 << 20
SINGLE, FRAGMENTED, RENDEZVOUS = SIZES = (64, 100_000, 2 << 20)  # given RNDV_THRESH=256k


def install_params():
    """A parameter for each install, and for each missing one a parameter that is the complaint."""
    installs = find_installs()
    params = [pytest.param(install, id=install.version) for install in installs]
    if os.environ.get("CI"):
        missing = [version for version in VERSIONS_IN_CI if all(install.version != version for install in installs)]
        params += [pytest.param(f"CI needs libucp {version} in UCX_PREFIX", id=version) for version in missing]
    return params or [pytest.param("libucp is not installed, and UCX_PREFIX is not set", id="none")]


def require_ipv6(install):
    if install.release < (1, 22):
        pytest.skip(f"libucp {install.version} does not offer ::1 as a device")
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")


@functools.cache
def _noise():
    return random.Random(0).randbytes(LARGEST + 4096)


def noise(length, salt=0):
    """Bytes that differ with the length and the salt, so that a misplaced fragment or message shows."""
    start = (length + 31 * salt) % 4093
    return _noise()[start : start + length]


def thirds(length):
    """The sizes of an iov, with an empty piece in it."""
    return [length // 3, 0, length - length // 3]


class Pair:
    """A pyucp worker and a libucp peer. `ours` is pyucp's endpoint and `theirs` is libucp's."""

    def __init__(self, worker, peer):
        self.worker, self.peer = worker, peer
        self.errors = []  # what pyucp's error callbacks were given

    def connect_ours(self, error_mode=None):
        return self.worker.connect(self.peer.address, error_mode=error_mode, on_error=self._record)

    def connect_theirs(self, error_mode=None):
        return self.peer.connect(self.worker.address, error_mode=error_mode)

    def until(self, condition):
        return self.peer.wait_until(condition, self.worker.progress, TIMEOUT)

    def wait(self, operation, check=True):
        """Waits for an operation of libucp's."""
        return self.peer.wait(operation, self.worker.progress, TIMEOUT, check=check)

    def run_for(self, seconds):
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() > end)

    def to_libucp(self, ours, size, *, sync=False, iov=False, unexpected=False, tag=2**63 + 5):
        data, room = noise(size), thirds(size + 1) if iov else size + 1
        received = None if unexpected else self.peer.tag_recv(room, tag)
        sent = ours.tag_send(data, tag, sync=sync)
        if unexpected:
            assert self.until(lambda: self.peer.tag_probe(tag)).length == size
            assert not (sync and sent.done), f"a sync send of {size} bytes ended with no receive"
            received = self.peer.tag_recv(room, tag)
        self.wait(received)
        assert (received.sender_tag, received.length, received.data == data) == (tag, size, True)
        sent.wait(TIMEOUT)

    def to_pyucp(self, theirs, size, *, sync=False, iov=False, unexpected=False, tag=2**63 + 6):
        data, buffer = noise(size), bytearray(b"\xee" * (size + 1))
        received = None if unexpected else self.worker.tag_recv(buffer, tag)
        sent = theirs.tag_send([data[: size // 3], b"", data[size // 3 :]] if iov else data, tag, sync=sync)
        if unexpected:
            self.until(lambda: self.worker.tag_probe(tag) is not None)
            assert self.worker.tag_probe(tag).length == size
            assert not (sync and sent.done), f"a sync send of {size} bytes ended with no receive"
            received = self.worker.tag_recv(buffer, tag)
        self.until(lambda: received.done)
        info = received.result()
        assert (info.sender_tag, info.length, buffer == data + b"\xee") == (tag, size, True)
        self.wait(sent)

    def exchange(self, ours, theirs):
        """Each kind of message, each way."""
        for size, sync in [(SINGLE, False), (SINGLE, True), (FRAGMENTED, False), (RENDEZVOUS, False)]:
            self.to_libucp(ours, size, sync=sync)
            self.to_pyucp(theirs, size, sync=sync)

    def _record(self, _, error):
        self.errors.append(error)
