"""What a forked child does with its parent's workers: it lets go of their connections, and refuses to use them.

The child has copies of the parent's descriptors. If it kept them, a peer would not see the parent's connections
close. If it closed the workers, it would talk to the peers and edit an epoll set that the parent shares. So a handler
that runs after every fork *disowns* each worker, and puts /dev/null in the place of each descriptor.

Only the forking thread lives on in the child, so a lock that another thread held would stay locked for ever. The
handler therefore replaces the locks too.
"""

import os
import threading
import weakref
from typing import Final

from pyucp.base.errors import InvalidParam
from pyucp.core.worker_base import WorkerBase
from pyucp.drivers.selector_driver import SelectorDriver
from pyucp.drivers.shared_driver import SharedDriver

_NO_THREAD: Final = -1


class ContextLock:
    """Holds the lock of a context, of its mapped memory and of its multi-threaded workers.

    Those objects share the holder and not the lock itself, so that a forked child can replace the lock for them all.
    """

    def __init__(self) -> None:
        self.rlock = threading.RLock()
        _context_locks.add(self)


class ForkAwareDriver(SelectorDriver):
    """The driver of a context's worker. In a forked child it raises at every attempt to post, wait or progress."""

    _refusal: str | None = None  # In a child, this is the text of the error.

    def claim(self) -> None:
        if self._refusal is not None:
            raise InvalidParam(self._refusal)
        super().claim()

    def disown(self, refusal: str) -> list[int]:
        """Refuse all further use, and list the descriptors that would keep the parent's connections and ports open."""
        self._refusal, self.closed, self.watchers = refusal, True, ()
        # A thread that does not own the driver calls `claim` first, so the parent needs no test for a fork of its own.
        self.thread = _NO_THREAD
        descriptors = [*self.known.still_open(), *([] if self.poller_fd is None else [self.poller_fd])]
        self.known.clear()
        return descriptors


class ForkAwareSharedDriver(ForkAwareDriver, SharedDriver):
    """The same for a multi-threaded worker."""


_context_locks: Final[weakref.WeakSet[ContextLock]] = weakref.WeakSet()
_workers: Final[weakref.WeakSet[WorkerBase]] = weakref.WeakSet()


def register_worker(worker: WorkerBase) -> None:
    """Note a worker that has a `ForkAwareDriver`, so that a fork disowns it and the exit closes it."""
    _workers.add(worker)


def open_workers() -> list[WorkerBase]:
    """List the workers that this process has made and not closed. A child's list has none of its parent's."""
    return [worker for worker in list(_workers) if not worker._closed]


def _disown_all() -> None:
    """Run in the child, just after a fork."""
    for lock in list(_context_locks):
        lock.rlock = threading.RLock()
    for worker in list(_workers):
        worker._driver.lock = threading.RLock()
    workers = open_workers()
    _workers.clear()
    if not workers:
        return
    descriptors = {descriptor for worker in workers for descriptor in _disown(worker)}
    # Each number must stay taken, since the socket object that has it will close it when that object is collected.
    null = os.open(os.devnull, os.O_RDONLY)
    for descriptor in descriptors - {null}:
        os.dup2(null, descriptor, inheritable=False)
    if null not in descriptors:  # A child does not inherit a kqueue, so /dev/null may have been given that very number.
        os.close(null)


def _disown(worker: WorkerBase) -> list[int]:
    """Make a worker and its links refuse all use, and list its descriptors."""
    refusal = (
        f"{worker.name} belongs to another process, {os.getppid()}, of which this is a fork; make a new Context here"
    )
    worker._mark_closed()
    for link in worker._engine.links.values():
        link.disown(InvalidParam(refusal))
    assert isinstance(worker._driver, ForkAwareDriver)
    return worker._driver.disown(refusal)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
