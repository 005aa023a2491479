"""Delivers what a worker has sent when the garbage collector takes it unclosed.

The worker cannot be closed then. A collection may strike at any allocation, in any thread, and it finalizes the
worker's sockets in no particular order. But no protocol has to run: a send that ended OK is already in the peer's
shared memory, or with the system's TCP. The one danger is that TCP throws away what it has yet to send if a closed
socket has input. So copies of the sockets stay open, in a thread of their own, until the peers have read them out.

Python calls the callbacks of weak references before any `__del__`. The copies are made in the one, while the sockets
are still open, and handed to the thread in the other, where the worker's links can be read.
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
from pyucp.proto.engine import Engine
from pyucp.transports.base import SentData

if sys.platform == "linux":
    import fcntl
    import termios

logger = logging.getLogger("pyucp")

_lingering: Final[weakref.WeakSet[threading.Thread]] = weakref.WeakSet()


class CollectionGuard:
    """The worker holds it, and so the two are collected together."""

    def __init__(self, engine: Engine, descriptors: Descriptors) -> None:
        self._engine = engine
        self._armed = True
        self._copies: list[socket.socket] = []
        self._copier = weakref.finalize(self, _copy_connections, descriptors, self._copies)
        self._copier.atexit = False

    def disarm(self) -> None:
        self._copier.detach()
        self._armed = False

    def __del__(self) -> None:
        if not self._armed:
            return
        name, copies = self._engine.name, self._copies
        unconfirmed = [link for link in self._engine.links.values() if link.sends.unconfirmed]
        over_tcp = [link.peer for link in unconfirmed if SentData.IN_SOCKET in undelivered_in(link) and copies]
        saved = {SentData.IN_SOCKET} if copies else set()
        beyond_help = [link.peer for link in unconfirmed if undelivered_in(link) - saved or link.pending]
        if beyond_help:
            _report(name, beyond_help)
        if not over_tcp:
            for copy in copies:
                copy.close()
            return
        thread = threading.Thread(target=_linger, args=(name, over_tcp, copies), name="pyucp-linger", daemon=True)
        try:
            thread.start()
            _lingering.add(thread)
        except RuntimeError:  # no thread can be had
            _linger(name, over_tcp, copies)


def wait_for_collected_workers() -> None:
    """Each thread ends by itself within `CLOSE_TIMEOUT`."""
    for thread in list(_lingering):
        thread.join()


def _copy_connections(descriptors: Descriptors, copies: list[socket.socket]) -> None:
    for fd in descriptors.still_open():
        with contextlib.suppress(OSError):  # such as a descriptor that is no socket, or a listener
            original = socket.socket(fileno=fd)
            try:
                if original.type == socket.SOCK_STREAM and isinstance(original.getpeername(), tuple):
                    copies.append(original.dup())
            finally:
                original.detach()


def _linger(name: str, peers: list[str], copies: list[socket.socket]) -> None:
    """End each stream, and throw its input away until the peer ends it too, which it does after our last byte."""
    deadline, lost = time.monotonic() + CLOSE_TIMEOUT, False
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(getattr(selectors, "PollSelector", selectors.SelectSelector)())
        for copy in copies:
            stack.enter_context(copy).setblocking(False)
            selector.register(copy, selectors.EVENT_READ, copy)
            with contextlib.suppress(OSError):  # the next read says the same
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
    if sys.platform == "linux":
        return any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)))
    else:
        return True


def _report(name: str, peers: list[str]) -> None:
    others = f" and to {len(peers) - 1} more peers" if len(peers) > 1 else ""
    logger.warning("%s was dropped without a close, and what it sent to %s%s may be lost", name, peers[0], others)
