"""How much memory and how many descriptors this process may use: what the `auto` of a limit is a share of."""

import sys
from pathlib import Path
from typing import Final

_CGROUP_LIMITS: Final = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_USUAL_DESCRIPTORS: Final = 512  # what select() serves on Windows
_MOST_HALF_OPEN: Final = 4096


def memory() -> int:
    """The least of the machine's memory, the container's, and what `ulimit -v` leaves just now."""
    import psutil  # only a worker that holds much pays for it

    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        try:
            limits.append(int(Path(path).read_bytes()))
        except (OSError, ValueError):  # there is no such file, or it says "max"
            pass
    if (address_space := _soft_limit("RLIMIT_AS")) is not None:
        limits.append(max(0, address_space - psutil.Process().memory_info().vms))
    return min(limits)


def half_open(setting: int | None) -> int:
    """How many sockets one port may keep for callers that have yet to say who they are."""
    return setting or min(max(1, (_soft_limit("RLIMIT_NOFILE") or _USUAL_DESCRIPTORS) // 4), _MOST_HALF_OPEN)


def _soft_limit(name: str) -> int | None:
    try:
        import resource
    except ImportError:
        return None
    if sys.platform == "win32":
        return None
    soft = resource.getrlimit(getattr(resource, name))[0]
    return None if soft == resource.RLIM_INFINITY else soft
