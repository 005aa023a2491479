"""The watchdog is a small process that kills the ranks if the launcher is itself killed.

The launcher writes `+PID` to the watchdog's input for each rank that starts, and `-PID` for each that ends. However the
launcher ends, the system closes that pipe, and the watchdog then kills the ranks that are still listed. A thread in
each rank could not do this, because a rank may be suspended, or deep in compiled code that keeps the interpreter's
lock.

This file imports nothing of pyucp, so that the watchdog starts at once.
"""

import os
import signal
import sys


def stop_tree(pid: int, *, force: bool) -> None:
    """Ask, or force, a rank and the processes that it started to end. It is no error if they have."""
    if sys.platform != "win32" and hasattr(os, "killpg"):
        try:
            os.killpg(pid, signal.SIGKILL if force else signal.SIGTERM)  # A rank's id is also its group's id.
        except (ProcessLookupError, PermissionError):
            pass
    else:
        _stop_descendants(pid, force=force)


def _stop_descendants(pid: int, *, force: bool) -> None:
    """Stop a process and its descendants one by one, on a system that has no process groups to signal."""
    import psutil

    try:
        root = psutil.Process(pid)
        tree = [root, *root.children(recursive=True)]
    except psutil.Error:
        return
    for process in tree:
        try:
            process.kill() if force else process.terminate()
        except psutil.Error:
            pass


def main() -> None:
    """Follow the launcher's list of ranks until the input ends, and then kill those that remain."""
    running: set[int] = set()
    for line in sys.stdin:
        (running.add if line.startswith("+") else running.discard)(int(line[1:]))
    for pid in running:
        stop_tree(pid, force=True)


if __name__ == "__main__":
    main()
