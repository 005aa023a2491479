"""Delivers what a worker has sent when the garbage collector takes the worker unclosed.

The worker cannot be closed then. A collection may start at any allocation, in any thread, and it finalizes the worker's
sockets in no particular order. But no protocol has to run: over shared memory and tcp, a send that ended well is
already in the peer's memory or with the system. The one danger is that TCP throws away what it has yet to send if a
closed socket has input. So copies of the sockets *linger* in a thread of their own, until the peers have read all that
was sent. What cannot be saved in that way is logged.

Python calls the callbacks of weak references before any `__del__`. So a callback makes the copies, while the sockets
are still open. `__del__` hands them to the thread, since it alone can still read the worker's links.
"""

import contextlib
import logging
import selectors
import socket
import sys
import threading
import time
import weakref
from typing import Final

from pyucp.core.shutdown import CLOSE_TIMEOUT, undelivered_in
from pyucp.drivers.descriptors import Descriptors
from pyucp.drivers.poller import one_use_selector
from pyucp.proto.engine import Engine
from pyucp.transports.base import SentData

if sys.platform == "linux":
    import fcntl
    import termios

logger = logging.getLogger("pyucp")

# The exit waits for these threads, each of which holds the sockets of one collected worker.
_lingering: Final[weakref.WeakSet[threading.Thread]] = weakref.WeakSet()


class CollectionGuard:
    """Acts when a worker is collected unclosed. Only the worker holds it, so the two are collected together."""

    def __init__(self, engine: Engine, descriptors: Descriptors) -> None:
        self._engine = engine
        self._armed = True
        self._copies: list[socket.socket] = []
        self._copier = weakref.finalize(self, _copy_connections, descriptors, self._copies)
        self._copier.atexit = False  # A worker that lives until the exit is closed by `exit.py`.

    def disarm(self) -> None:
        """Do nothing at the collection, because the worker has closed or belongs to a parent process."""
        self._copier.detach()
        self._armed = False

    def __del__(self) -> None:
        """Log what may be lost, and let the copied sockets linger if they may still have data to send."""
        if not self._armed:
            return
        name, copies = self._engine.name, self._copies
        unconfirmed = [link for link in self._engine.links.values() if link.sends.unconfirmed]
        over_tcp = [link.peer for link in unconfirmed if SentData.IN_SOCKET in undelivered_in(link) and copies]
        # The copies save only what is in a socket. They do nothing for queued sends, or for data in another device.
        saved = {SentData.IN_SOCKET} if copies else set()
        unprotected = [link.peer for link in unconfirmed if undelivered_in(link) - saved or link.pending]
        if unprotected:
            _report(name, unprotected)
        if not over_tcp:
            for copy in copies:
                copy.close()
            return
        thread = threading.Thread(target=_linger, args=(name, over_tcp, copies), name="pyucp-linger", daemon=True)
        try:
            thread.start()
            _lingering.add(thread)
        except RuntimeError:  # No thread can be started, as while the interpreter exits.
            _linger(name, over_tcp, copies)


def wait_for_collected_workers() -> None:
    """Wait for the lingering sockets of collected workers. Each thread ends by itself within `CLOSE_TIMEOUT`."""
    for thread in list(_lingering):
        thread.join()


def _copy_connections(descriptors: Descriptors, copies: list[socket.socket]) -> None:
    """Duplicate each TCP connection among a driver's descriptors, so that it outlives the worker's own socket."""
    for fd in descriptors.still_open():
        with contextlib.suppress(OSError):  # A descriptor that is no connected socket raises, and is skipped.
            original = socket.socket(fileno=fd)
            try:
                if original.type == socket.SOCK_STREAM and isinstance(original.getpeername(), tuple):
                    copies.append(original.dup())
            finally:
                original.detach()


def _linger(name: str, peers: list[str], copies: list[socket.socket]) -> None:
    """Shut down the sending side of each connection, and discard its input until the peer closes it too.

    A peer closes when it reads the end of our stream, and so only after our last byte.
    """
    deadline, lost = time.monotonic() + CLOSE_TIMEOUT, False
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(one_use_selector())
        for copy in copies:
            stack.enter_context(copy).setblocking(False)
            selector.register(copy, selectors.EVENT_READ, copy)
            with contextlib.suppress(OSError):  # If the connection is broken, the read below finds that too.
                copy.shutdown(socket.SHUT_WR)
        while selector.get_map() and (remaining := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(remaining):
                try:
                    if key.data.recv(2**16):
                        continue
                except BlockingIOError:
                    continue
                except OSError:
                    lost = True
                selector.unregister(key.data)
                key.data.close()
        if lost or any(_may_have_unsent_bytes(key.data) for key in selector.get_map().values()):
            _report(name, peers)


def _may_have_unsent_bytes(connection: socket.socket) -> bool:
    """Say whether the peer's system may lack some bytes that were sent. Only on Linux is that asked of the system."""
    if sys.platform == "linux":
        return any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))
    else:
        return True


def _report(name: str, peers: list[str]) -> None:
    """Log that what the worker called `name` sent to these peers may be lost."""
    others = f" and to {len(peers) - 1} more peers" if len(peers) > 1 else ""
    logger.warning("%s was dropped without a close, and what it sent to %s%s may be lost", name, peers[0], others)
