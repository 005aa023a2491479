"""How much memory and how many descriptors this process may use: what the `auto` of a limit is a share of."""

import os
import sys
from pathlib import Path
from typing import Final

try:
    import resource
except ImportError:
    resource = None  # type: ignore[assignment]

_CGROUP_LIMITS: Final = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_USUAL_DESCRIPTORS: Final = 512  # what select() serves on Windows
_MOST_HALF_OPEN: Final = 4096


def memory() -> int:
    """The least of the machine's memory, the container's, and what `ulimit -v` leaves just now.

    It is asked in the middle of a transfer, so it must do without a descriptor if there is none to be had.
    """
    if sys.platform == "win32" or not hasattr(os, "sysconf"):
        import psutil

        return psutil.virtual_memory().total
    page = os.sysconf("SC_PAGE_SIZE")
    limits = [page * os.sysconf("SC_PHYS_PAGES"), *map(_number_in, _CGROUP_LIMITS)]
    if (address_space := _soft_limit("RLIMIT_AS")) is not None:
        limits.append(max(0, address_space - page * (_number_in("/proc/self/statm") or 0)))
    return min(limit for limit in limits if limit is not None)


def _number_in(path: str) -> int | None:
    try:
        return int(Path(path).read_bytes().partition(b" ")[0])
    except (OSError, ValueError):  # there is no such file, or it says "max"
        return None


def half_open(setting: int | None) -> int:
    """How many sockets one port may keep for callers that have yet to say who they are."""
    return setting or min(max(1, (_soft_limit("RLIMIT_NOFILE") or _USUAL_DESCRIPTORS) // 4), _MOST_HALF_OPEN)


def _soft_limit(name: str) -> int | None:
    if sys.platform == "win32" or resource is None:
        return None
    soft = resource.getrlimit(getattr(resource, name))[0]
    return None if soft == resource.RLIM_INFINITY else soft
