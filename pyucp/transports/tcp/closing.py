"""Closes sockets without destroying what has been written to them.

If a socket is closed with unread bytes, or bytes arrive after its close, the kernel resets the connection and drops
all that it had yet to deliver. So unread bytes are discarded first. A socket that still has undelivered bytes then
lingers: a thread keeps it open and discards what comes, until the peer's host has everything. The caller does not wait,
since the peer may be computing, and the thread does not hold up the exit of the process.

Only Linux tells how much is undelivered, so no socket lingers elsewhere.
"""

import contextlib
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import Final

from pyucp.transports.tcp import sockets
from pyucp.transports.tcp.unwatched import unwatched

_LINGER_TIMEOUT: Final = 120.0  # A peer may take nothing for this many seconds. The kernel waits about as long.
_POLL_INTERVAL: Final = 0.02  # The thread polls, since no event says that the last byte has been acknowledged.
_MOST_READS: Final = 256  # This limit keeps a peer that never stops sending from holding up a close.
_READ_SIZE: Final = 2**16

THREAD_NAME: Final = "pyucp closing"


def close_gently(socks: Sequence[socket.socket]) -> None:
    """Take over sockets that no driver watches any more, and close each once it has delivered its bytes."""
    if unfinished := [sock for sock in socks if not _close_if_finished(sock)]:
        unwatched.update(unfinished)
        try:
            threading.Thread(target=_linger, args=(unfinished,), name=THREAD_NAME, daemon=True).start()
        except RuntimeError:  # No thread can be started, as happens while the interpreter exits.
            for sock in unfinished:
                sock.close()


def _linger(socks: list[socket.socket]) -> None:
    """Keep sockets open, in a thread, until they have delivered their bytes or their peers stop taking any."""
    for sock in socks:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
    left, last_change = 0, time.monotonic()
    while socks and time.monotonic() < last_change + _LINGER_TIMEOUT:
        time.sleep(_POLL_INTERVAL)
        socks = [sock for sock in socks if not _close_if_finished(sock)]
        if (undelivered := sum(map(_undelivered, socks))) != left:
            left, last_change = undelivered, time.monotonic()
    for sock in socks:
        sock.close()


def _close_if_finished(sock: socket.socket) -> bool:
    """Close a socket and return True, unless it has bytes that may yet be delivered."""
    if _discard_unread(sock) and _undelivered(sock):
        return False
    sock.close()
    return True


def _discard_unread(sock: socket.socket) -> bool:
    """Read and drop what has arrived. Return False if the peer has hung up, so that nothing more can come."""
    try:
        return all(sock.recv(_READ_SIZE) for _ in range(_MOST_READS))
    except OSError as error:
        if not sockets.is_from_system(error):
            raise
        return isinstance(error, BlockingIOError)


def _undelivered(sock: socket.socket) -> int:
    """Return how many bytes the peer's host may not have. On loopback, every byte that was sent has arrived."""
    if sys.platform != "linux":
        return 0
    import fcntl

    unacknowledged, unsent = 0x5411, 0x894B  # These are the ioctls SIOCOUTQ and SIOCOUTQNSD.
    try:
        request = unsent if sockets.address_of(sock.getpeername()).is_loopback else unacknowledged
        return int.from_bytes(fcntl.ioctl(sock, request, bytes(4)), sys.byteorder)
    except OSError as error:  # The socket has never been connected, or has been reset.
        if not sockets.is_from_system(error):
            raise
        return 0
