"""Closes the workers that are still open when the process ends, so that what they have sent is delivered.

That must come after everything else that may use them: the program's threads, and its own exit handlers.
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

_TAKE_TIMEOUT: Final = 1.0  # seconds for which a daemon thread may stay busy with a worker
_PAUSE: Final = 0.02

_hooked_processes: Final[set[int]] = set()


class _AfterExitHandlers:
    """Exit handlers run newest first, so one that is older than our import would run after ours.

    But `atexit` lets go of its handlers only when all have run. So this one does its work as it is let go of.
    """

    _called = False

    def __call__(self) -> None:
        self._called = True

    def __del__(self) -> None:
        if self._called:
            _close_all()


def hook_multiprocessing_exit() -> None:
    """A child that multiprocessing has forked ends by `os._exit`, and runs only the finalizers of multiprocessing."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None or os.getpid() in _hooked_processes:
        return
    _hooked_processes.add(os.getpid())
    if multiprocessing.get_start_method(allow_none=True) == "spawn":
        return
    from multiprocessing.util import Finalize, is_exiting

    if not is_exiting():
        Finalize(None, _close_all_after_threads, exitpriority=-sys.maxsize)
    elif threading.current_thread() is not threading.main_thread():
        _start_closing_thread()


def _close_all_after_threads() -> None:
    """Those finalizers run before the child waits for its threads. It then waits for the one that starts here too."""
    if _threads_to_wait_for():
        _start_closing_thread()
    else:
        _close_all()


def _start_closing_thread() -> None:
    def join_and_close() -> None:
        while threads := _threads_to_wait_for():
            threads[0].join()
        _close_all()

    threading.Thread(target=join_and_close, name="pyucp-exit", daemon=False).start()


def _threads_to_wait_for() -> list[threading.Thread]:
    ours = threading.main_thread(), threading.current_thread()
    return [
        thread for thread in threading.enumerate() if thread.is_alive() and not thread.daemon and thread not in ours
    ]


def _close_all() -> None:
    try:
        close_at_exit([worker for worker in open_workers() if _take(worker)], getattr(sys, "last_value", None))
        wait_for_collected_workers()
    except KeyboardInterrupt:
        logger.warning("Ctrl-C cut the wait at exit short, so what was sent may be lost")


def _take(worker: WorkerBase) -> bool:
    """Take a worker for good. A daemon thread may be using it, and is first given time to come to a stop."""
    driver = worker._driver
    assert isinstance(driver, SelectorDriver)
    owner, deadline = driver.thread, time.monotonic() + _TAKE_TIMEOUT
    if driver.seize(_TAKE_TIMEOUT):
        earlier = None
        while time.monotonic() < deadline:
            place = _place_in_pyucp(owner)
            if not driver.in_callback and place in (None, earlier):
                return True
            earlier = place
            time.sleep(_PAUSE)
    if any(link.sends.unconfirmed for link in list(worker._engine.links.values())):
        logger.warning("a thread was still busy with %s at exit, so what it sent may be lost", worker.name)
    return False


def _place_in_pyucp(thread: int | None) -> tuple[FrameType, int] | None:
    """Where another thread stands, if that is inside a call to pyucp. One that stays in its place is asleep."""
    if thread is None or thread == threading.get_ident():
        return None
    frame = innermost = sys._current_frames().get(thread)
    while frame is not None and innermost is not None:
        if frame.f_globals.get("__name__", "").startswith("pyucp."):
            return innermost, innermost.f_lasti
        frame = frame.f_back
    return None


atexit.register(_AfterExitHandlers())
