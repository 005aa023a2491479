"""Closes the workers that are still open when the process ends, so that what they have sent is delivered.

The close must come after everything else that may use the workers: the program's threads, and its own exit handlers. An
ordinary process gets there through `atexit`. A child that `multiprocessing` has forked skips `atexit`, and needs a hook
of its own. Daemon threads are still running in either case, so each worker is first taken away from them.
"""

import atexit
import logging
import os
import sys
import threading
import time
from types import FrameType
from typing import Final

from pyucp.core.collection import wait_for_collected_workers
from pyucp.core.forks import open_workers
from pyucp.core.shutdown import close_at_exit
from pyucp.core.worker_base import WorkerBase
from pyucp.drivers.selector_driver import SelectorDriver

logger = logging.getLogger("pyucp")

_SEIZE_TIMEOUT: Final = 1.0  # A daemon thread may stay busy with a worker for this many seconds.
_PAUSE: Final = 0.02  # This many seconds pass between two looks at such a thread.

_hooked_processes: Final[set[int]] = set()  # A fork copies this set, so it has process ids and is no mere flag.


class _AfterExitHandlers:
    """An exit handler that closes the workers after all the other handlers have run.

    Handlers run newest first, so one that was registered before pyucp's import would run after ours. But `atexit` lets
    go of its handlers only when all have run. So this one only notes the call, and does its work in `__del__`.
    """

    _called = False

    def __call__(self) -> None:
        self._called = True

    def __del__(self) -> None:
        if self._called:
            _close_all()


def hook_multiprocessing_exit() -> None:
    """In a child that `multiprocessing` has forked, arrange for the workers to be closed at its end.

    Such a child ends by `os._exit`, and runs only the finalizers of `multiprocessing`. In any other process this does
    nothing.
    """
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None or os.getpid() in _hooked_processes:
        return
    _hooked_processes.add(os.getpid())
    if multiprocessing.get_start_method(allow_none=True) == "spawn":
        return  # A spawned child ends by `sys.exit`, and so runs its exit handlers.
    from multiprocessing.util import Finalize, is_exiting

    if not is_exiting():
        Finalize(None, _close_all_after_threads, exitpriority=-sys.maxsize)
    elif threading.current_thread() is not threading.main_thread():
        _start_closing_thread()  # The finalizers have run already, and the child is only waiting for its threads.


def _close_all_after_threads() -> None:
    """Close the workers now, or once the program's threads have ended if it has any.

    `multiprocessing` runs its finalizers before the child waits for its threads, which may still use the workers.
    """
    if _threads_to_wait_for():
        _start_closing_thread()
    else:
        _close_all()


def _start_closing_thread() -> None:
    """Start a thread that waits for the program's threads and then closes. The child waits for this thread too."""

    def join_and_close() -> None:
        while threads := _threads_to_wait_for():
            threads[0].join()
        _close_all()

    threading.Thread(target=join_and_close, name="pyucp-exit", daemon=False).start()


def _threads_to_wait_for() -> list[threading.Thread]:
    """List the live threads that hold up the exit, other than the main thread and the calling one."""
    ours = threading.main_thread(), threading.current_thread()
    return [
        thread for thread in threading.enumerate() if thread.is_alive() and not thread.daemon and thread not in ours
    ]


def _close_all() -> None:
    """Close every open worker that can be seized, and wait for the data of those that were collected."""
    try:
        close_at_exit([worker for worker in open_workers() if _seize(worker)], getattr(sys, "last_value", None))
        wait_for_collected_workers()
    except KeyboardInterrupt:
        logger.warning("Ctrl-C cut the wait at exit short, so what was sent may be lost")


def _seize(worker: WorkerBase) -> bool:
    """Take a worker away from its thread for good, and say whether it is safe to close.

    A single-threaded worker's owner takes no lock, so a daemon thread may be in the middle of a call. It is given time
    to leave pyucp or to fall asleep there.
    """
    driver = worker._driver
    assert isinstance(driver, SelectorDriver)
    owner, deadline = driver.thread, time.monotonic() + _SEIZE_TIMEOUT
    if driver.seize(_SEIZE_TIMEOUT):
        earlier = None
        while time.monotonic() < deadline:
            position = _position_in_pyucp(owner)
            if not driver.in_callback and position in (None, earlier):
                return True
            earlier = position
            time.sleep(_PAUSE)
    if any(link.sends.unconfirmed for link in list(worker._engine.links.values())):
        logger.warning("a thread was still busy with %s at exit, so what it sent may be lost", worker.name)
    return False


def _position_in_pyucp(thread: int | None) -> tuple[FrameType, int] | None:
    """Give the frame and the instruction at which another thread stands, if it is inside a call to pyucp.

    A thread that is at the same position at two looks is taken to be asleep.
    """
    if thread is None or thread == threading.get_ident():
        return None
    frame = innermost = sys._current_frames().get(thread)
    while frame is not None and innermost is not None:
        if frame.f_globals.get("__name__", "").startswith("pyucp."):
            return innermost, innermost.f_lasti
        frame = frame.f_back
    return None


atexit.register(_AfterExitHandlers())
