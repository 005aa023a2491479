"""A small process that kills the ranks if the launcher is itself killed.

The launcher writes `+PID` to its input for each rank that starts and `-PID` for each that ends. However the
launcher goes, the system closes that pipe. A process can do this where a thread in each rank could not: a rank
may be stopped, or deep in compiled code that keeps the interpreter's lock.

It imports nothing of pyucp, so that it starts at once.
"""

import os
import signal
import sys


def stop_tree(pid: int, *, force: bool) -> None:
    """Ask, or force, a rank and the processes that it started to end. It is no error if they have."""
    if sys.platform != "win32" and hasattr(os, "killpg"):
        try:
            os.killpg(pid, signal.SIGKILL if force else signal.SIGTERM)  # each rank leads a session
        except (ProcessLookupError, PermissionError):
            pass
    else:
        _stop_descendants(pid, force=force)


def _stop_descendants(pid: int, *, force: bool) -> None:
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
    running: set[int] = set()
    for line in sys.stdin:
        (running.add if line.startswith("+") else running.discard)(int(line[1:]))
    for pid in running:
        stop_tree(pid, force=True)


if __name__ == "__main__":
    main()
