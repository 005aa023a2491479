"""Asks /proc what a FIFO cannot tell about its writers: whether they exist, and whether one may still fill a slot.

Each query treats an `OSError`, such as running out of descriptors, as no evidence about the peers. An `OSError` with
no errno was raised by a signal handler of the user's, as `TimeoutError` often is, and is passed on.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final

from pyucp.transports.posix import linux
from pyucp.transports.posix.segments import file_name

# These are the states of a thread that is asleep or has ended. One that waits for a page or a core is in none of them.
_INACTIVE_STATES: Final = (b"S", b"Z", b"X")
_USER_TIME: Final = 11  # This is the index of utime among the fields of /proc's stat that follow the name.
_ENOUGH_TICKS: Final = 5  # A tick is 10 ms, which is far longer than the copy of a frame.


class ClaimCheck:
    """Proves that the slot of frame `index`, which is claimed and unwritten, belongs to no living pyucp writer.

    Between claiming a slot and publishing it, a writer makes no call that sleeps and copies one frame at most. So a
    thread cannot hold an earlier claim once it has been seen asleep, or has run for far longer than that copy takes.
    The evidence adds up over several calls of `rules_out`.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self._first_ticks: dict[Path, int] = {}  # This holds each thread's CPU time when it was first seen.
        self._ruled_out: set[Path] = set()

    def rules_out(self, pids: Iterable[int]) -> bool:
        """Say whether every thread of these processes is known by now not to hold the slot.

        This process needs no check, since a writer keeps the GIL for as long as it holds a claim.
        """
        try:
            threads = {thread for pid in pids if pid != os.getpid() for thread in _threads_of(pid)}
            self._ruled_out |= {thread for thread in threads - self._ruled_out if self._has_moved_on(thread)}
        except OSError as error:
            if error.errno is None:
                raise
            return False
        return threads <= self._ruled_out

    def _has_moved_on(self, thread: Path) -> bool:
        """Say whether the thread sleeps, has ended, or has used enough CPU time since it was first seen."""
        try:
            fields = _status_of(thread)
        except (FileNotFoundError, ProcessLookupError):
            return True
        ticks = int(fields[_USER_TIME])
        return fields[0] in _INACTIVE_STATES or ticks - self._first_ticks.setdefault(thread, ticks) >= _ENOUGH_TICKS


class Mappers:
    """Finds the libucp processes that can write to a FIFO. Their frames do not name them, but each must map it."""

    def __init__(self, nonce: int, size: int) -> None:
        self._file = file_name(nonce).encode()
        self._size = size
        self.last_found: int | None = None  # This pid is tried first, which usually saves a search of all of /proc.

    def any_libucp(self) -> bool:
        """Say whether a libucp process may still have the FIFO mapped."""
        try:
            self.last_found = next(filter(self._is_writer, self._candidates()), None)
        except OSError as error:
            if error.errno is None:
                raise
            return True
        return self.last_found is not None

    def _candidates(self) -> Iterator[int]:
        """Yield pids to try: the last one found, and then all, from the highest, which is likely the newest."""
        if self.last_found is not None:
            yield self.last_found
        yield from sorted((int(name) for name in os.listdir("/proc") if name.isdigit()), reverse=True)

    def _is_writer(self, pid: int) -> bool:
        """Say whether the process maps the slots alone, as libucp does. The owner and its forks map the whole file."""
        maps = _read_maps(pid)
        if self._file not in maps:
            return False
        spans = (line.partition(b" ")[0].split(b"-") for line in maps.splitlines() if self._file in line)
        return any(int(stop, 16) - int(start, 16) < self._size for start, stop in spans)


def is_stopped(pid: int) -> bool:
    """Say whether a signal or a debugger has stopped the process."""
    try:
        return _status_of(Path("/proc", str(pid)))[0] in (b"T", b"t")
    except OSError:
        return False


def _status_of(folder: Path) -> list[bytes]:
    """Read the stat fields of a process or thread, from its state on."""
    return (folder / "stat").read_bytes().rpartition(b") ")[2].split()


def _threads_of(pid: int) -> list[Path]:
    try:
        return list(Path("/proc", str(pid), "task").iterdir())
    except (FileNotFoundError, ProcessLookupError):
        return []


def _read_maps(pid: int) -> bytes:
    """Read a process's mappings. There are none if it has ended, or is another user's and so cannot open the FIFO."""
    folder = Path("/proc", str(pid))
    try:
        return (folder / "maps").read_bytes() if folder.stat().st_uid == linux.this_user() else b""
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
