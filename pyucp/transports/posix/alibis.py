"""Shows that a slot which is claimed and unwritten belongs to no living pyucp writer.

From its claim to its flags a writer makes no call that sleeps, and copies one frame at most. So a thread cannot hold
an earlier claim once it has been seen asleep, or has run for far longer than that copy takes.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Final

_CLEAR_STATES: Final = (b"S", b"Z", b"X")  # asleep, or ended. A thread that waits for a page or a core is in neither
_USER_TIME: Final = 11  # among the fields of /proc's stat that follow the name
_ENOUGH_TICKS: Final = 5  # of 10 ms


class Alibis:
    """For the slot of frame `index`, which has been claimed already."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._first_ticks: dict[Path, int] = {}
        self._cleared: set[Path] = set()

    def gather(self, pids: Iterable[int]) -> bool:
        """Whether every thread of these processes has one by now. Ours have: a writer keeps the GIL meanwhile."""
        try:
            threads = [thread for pid in pids if pid != os.getpid() for thread in _threads_of(pid)]
            self._cleared.update([thread for thread in threads if thread not in self._cleared and self._clears(thread)])
        except OSError as error:  # to be out of descriptors says nothing of the peers
            if error.errno is None:  # from a signal handler
                raise
            return False
        return self._cleared.issuperset(threads)

    def _clears(self, thread: Path) -> bool:
        try:
            fields = status_of(thread)
        except (FileNotFoundError, ProcessLookupError):
            return True
        ticks = int(fields[_USER_TIME])
        return fields[0] in _CLEAR_STATES or ticks - self._first_ticks.setdefault(thread, ticks) >= _ENOUGH_TICKS


def status_of(folder: Path) -> list[bytes]:
    """Of a process or thread in /proc, from its state on."""
    return (folder / "stat").read_bytes().rpartition(b") ")[2].split()


def _threads_of(pid: int) -> list[Path]:
    try:
        return list(Path("/proc", str(pid), "task").iterdir())
    except (FileNotFoundError, ProcessLookupError):
        return []
