"""What a forked child does with its parent's workers: it lets go of their connections, and refuses to use them.

It does not close them, since a close talks to the peers and edits an epoll set that the parent shares.
"""

import os
import weakref
from typing import Final, NoReturn

from pyucp.base.errors import InvalidParam
from pyucp.core.worker import Worker
from pyucp.drivers.selector_driver import SelectorDriver

_NO_THREAD: Final = -1  # so every call goes by `claim`, at no cost to the parent's

_workers: Final[weakref.WeakSet[Worker]] = weakref.WeakSet()


def keep_from_children(worker: Worker) -> None:
    _workers.add(worker)


def open_workers() -> list[Worker]:
    """Those of this process. A child has none of its parent's."""
    return [worker for worker in list(_workers) if not worker._closed]


def _disown_all() -> None:
    workers = open_workers()
    _workers.clear()
    if not workers:
        return
    # The numbers stay taken, since the objects that own them will close them some day.
    descriptors = {descriptor for worker in workers for descriptor in _disown(worker)}
    nothing = os.open(os.devnull, os.O_RDONLY)
    for descriptor in descriptors - {nothing}:
        os.dup2(nothing, descriptor, inheritable=False)
    if nothing not in descriptors:  # a child does not inherit a kqueue, so it may have been given that very number
        os.close(nothing)


def _disown(worker: Worker) -> list[int]:
    """Gives the descriptors that would keep the parent's connections and ports open."""
    driver, engine = worker._driver, worker._engine
    assert isinstance(driver, SelectorDriver)
    complaint = (
        f"{worker.name} belongs to another process, {os.getppid()}, of which this is a fork; make a new Context here"
    )

    def refuse(made: object = None) -> NoReturn:
        raise InvalidParam(complaint)

    worker._closed = driver.closed = True
    vars(worker)["_check_open"] = vars(driver)["claim"] = refuse
    driver.thread, driver.watchers = _NO_THREAD, ()
    driver.lock._at_fork_reinit()  # type: ignore[attr-defined]  # another thread may have held it
    for link in engine.links.values():
        link.disown(InvalidParam(complaint))
    if worker._guard_at_collection is not None:
        worker._guard_at_collection.disarm()
    descriptors = [*driver.known.still_open(), *([] if driver.poller_fd is None else [driver.poller_fd])]
    driver.known.clear()
    return descriptors


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
