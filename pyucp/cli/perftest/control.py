"""The control socket: a plain socket over which the two sides of a test exchange addresses and keep in step.

    record     u64 length, then that many bytes
    status     a record of one byte, a `ucs_status_t`
    barrier    u32 0xdeadbeef

Each exchange is symmetric: both sides write their own, and read the other's.
"""

import select
import socket
import struct
import time
from collections.abc import Callable
from types import TracebackType
from typing import Final, Self

import click

from pyucp import Status

LENGTH: Final = struct.Struct("<Q")
BARRIER: Final = struct.pack("<I", 0xDEADBEEF)
# The stock program has room for a record of this size.
MAX_RECORD: Final = 4096
# This limit is above the longest thing that a peer sends, which is its parameter block and sizes.
MAX_UNREAD: Final = 1 << 20
POLL_INTERVAL: Final = 0.001


class PerftestError(click.ClickException):
    """A test cannot start or cannot go on."""


class PeerSilent(PerftestError):
    """The peer hung up, or has said nothing for too long."""


class ControlSocket:
    """One side's end of the control socket. While it waits for the peer, it keeps the worker making progress."""

    def __init__(self, sock: socket.socket, peer: str, timeout: float, outgoing: socket.socket | None = None) -> None:
        self.sock = sock
        self.outgoing = outgoing or sock
        self.peer = peer  # Error messages call the peer by this name.
        self.timeout = timeout
        # The peer flushes before each barrier, and a flush needs our worker to answer.
        self.progress: Callable[[], int] = lambda: 0
        self._unread = bytearray()
        self._hung_up = False
        self.outgoing.settimeout(timeout)
        if self.local_host is not None:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def to_self(cls, timeout: float) -> Self:
        """Return a control socket that reads back what it writes, for a process that is its own peer."""
        incoming, outgoing = socket.socketpair()
        return cls(incoming, "this process", timeout, outgoing)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None and not self._hung_up:
            # The connection is reset, because ucx_perftest 1.13 spins for ever on a socket that was merely closed.
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.sock.close()
        self.outgoing.close()

    @property
    def local_host(self) -> str | None:
        """The local IP address of the connection, or None if the socket is not an IP socket."""
        if self.sock.family not in (socket.AF_INET, socket.AF_INET6):
            return None
        return str(self.sock.getsockname()[0])

    def write(self, data: bytes) -> None:
        try:
            self.outgoing.sendall(data)
        except ConnectionError:
            raise self._closed() from None

    def read(self, length: int) -> bytes:
        """Read exactly `length` bytes. Raise `PeerSilent` if the peer hangs up or the timeout passes."""
        since = time.monotonic()
        while len(self._unread) < length:
            self.expect_more(since)
            self._receive(0 if self.progress() else POLL_INTERVAL)
        data = bytes(self._unread[:length])
        del self._unread[:length]
        return data

    def write_record(self, record: bytes) -> None:
        self.write(LENGTH.pack(len(record)) + record)

    def read_record(self) -> bytes:
        (length,) = LENGTH.unpack(self.read(LENGTH.size))
        if length > MAX_RECORD:
            raise PerftestError(f"{self.peer} announced a record of {length} bytes; the limit is {MAX_RECORD}")
        return self.read(length)

    def swap_status(self, ours: Status) -> int:
        """Send this side's status, and return the peer's."""
        self.write_record(ours.to_bytes(1, signed=True))
        theirs = self.read_record()
        if len(theirs) != 1:
            raise PerftestError(f"{self.peer} sent {len(theirs)} bytes where a one-byte status was due")
        return int.from_bytes(theirs, signed=True)

    def barrier(self) -> None:
        """Return once the peer has reached its barrier too."""
        self.write(BARRIER)
        if (word := self.read(len(BARRIER))) != BARRIER:
            raise PerftestError(f"{self.peer} is out of step: it sent {word.hex()} where a barrier was due")

    def has_input(self) -> bool:
        """Say whether the peer has sent bytes that are unread, or has hung up."""
        self._receive(0)
        return bool(self._unread) or self._hung_up

    def check_alive(self, since: float) -> None:
        """Poll the socket, and then do as `expect_more`. This is for a caller that waits for the peer over UCP."""
        self._receive(0)
        self.expect_more(since)

    def expect_more(self, since: float) -> None:
        """Raise `PeerSilent` if the peer has hung up, or if a wait that began at `since` has timed out."""
        if self._hung_up:
            raise self._closed()
        if time.monotonic() - since > self.timeout:
            raise PeerSilent(f"{self.peer} has not answered for {self.timeout:g} s (--timeout)")

    def _closed(self) -> PeerSilent:
        self._hung_up = True
        return PeerSilent(f"{self.peer} closed the connection")

    def _receive(self, timeout: float) -> None:
        """Buffer what the socket has, waiting up to `timeout` seconds for it."""
        if not select.select([self.sock], [], [], timeout)[0]:
            return
        try:
            data = self.sock.recv(65536)
        except ConnectionError:
            data = b""
        self._hung_up = not data
        self._unread += data
        if len(self._unread) > MAX_UNREAD:
            raise PerftestError(f"{self.peer} is flooding the set-up socket")


def dial(host: str, port: int, ipv6: bool, timeout: float) -> ControlSocket:
    """Connect to a server."""
    try:
        address = str(socket.getaddrinfo(host, port, socket.AF_INET6)[0][4][0]) if ipv6 else host
        sock = socket.create_connection((address, port), timeout)
    except (OSError, UnicodeError) as error:
        raise PerftestError(
            f"cannot connect to {host} port {port}: {error}. Start `pyucp perftest` or `ucx_perftest` there first; "
            "the former takes clients from other hosts only with --bind"
        ) from None
    return ControlSocket(sock, f"the server at {host} port {port}", timeout)


def accept_client(host: str, port: int, timeout: float) -> ControlSocket:
    """Listen on a port, and return the control socket to the first client."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # `bind` raises TypeError for a name that it cannot encode.
    except (OSError, TypeError) as error:
        raise PerftestError(f"cannot listen on {host} port {port}: {error}") from None
    with listener:
        click.echo(f"Waiting for connection on {host} port {listener.getsockname()[1]}", err=True)
        sock, address = listener.accept()
    click.echo(f"Accepted connection from {address[0]} port {address[1]}", err=True)
    return ControlSocket(sock, f"the client at {address[0]}", timeout)
