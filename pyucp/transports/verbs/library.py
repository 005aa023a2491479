"""Imports pyverbs, and hides the differences between its releases."""

import contextlib
import errno
import functools
import importlib
import logging
import os
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any, Final

from pyucp.base.errors import NoMemory, UcpError, Unsupported
from pyucp.drivers.driver import logger
from pyucp.transports.verbs.transport import HOW_TO_GET_PYVERBS

_CLASSES: Final = {
    "addr": ("GID", "AH", "AHAttr", "GlobalRoute"),
    "cq": ("CQ", "CompChannel"),
    "device": ("Context",),
    "fork": ("fork_init",),
    "mr": ("MR",),
    "pd": ("PD",),
    "pyverbs_error": ("PyverbsError",),
    "qp": ("QP", "QPAttr", "QPCap", "QPInitAttr"),
    "srq": ("SRQ", "SrqAttr", "SrqInitAttr"),
    "wr": ("SGE", "RecvWR", "SendWR"),
}
_finding_descriptor: Final = threading.Lock()


@functools.cache
def load() -> Any:
    """Import pyverbs, and give a namespace with the classes that are used and each `IBV_*` as a plain integer."""
    root, guard = logging.getLogger(), logging.NullHandler()
    root.addHandler(guard)  # pyverbs calls `logging.basicConfig`, which leaves a logger with a handler alone.
    try:
        found = _constants()
        for module, names in _CLASSES.items():
            found |= {name: getattr(importlib.import_module(f"pyverbs.{module}"), name) for name in names}
    except (ImportError, AttributeError) as error:
        raise Unsupported(f"pyverbs does not load ({error}): {HOW_TO_GET_PYVERBS}") from None
    finally:
        root.removeHandler(guard)
    verbs = types.SimpleNamespace(**found)
    _prepare_for_forks(verbs)
    return verbs


def _prepare_for_forks(verbs: Any) -> None:
    """Keep registered pages out of forked children, as libucp does, where the kernel needs that.

    On an old kernel a fork would share such pages, and the parent's next write would move it to a copy that the
    device does not fill. A newer kernel copies them for the child at once, and libibverbs then does nothing here.
    """
    try:
        verbs.fork_init()
    except verbs.PyverbsError as error:
        logger.warning(
            "a fork may lose data that arrives by RDMA, since another library has already registered memory;"
            " set RDMAV_FORK_SAFE=1 before the program starts (%s)",
            error,
        )


def _constants() -> dict[str, object]:
    """Collect pyverbs' integer constants by name, from whichever module this release keeps them in."""
    try:
        module = importlib.import_module("pyverbs.enums")
    except ImportError:  # From release 59 the constants are members of enum classes.
        module = importlib.import_module("pyverbs.libibverbs_enums")
    found: dict[str, object] = {}
    for name, value in vars(module).items():
        members = getattr(value, "__members__", None) or {name: value}
        found |= {each: int(number) for each, number in members.items() if isinstance(number, int)}
    return found


def open_completion_channel(context: Any) -> tuple[Any, int]:
    """Make a completion channel, and give it with its descriptor.

    pyverbs tells the descriptor only from release 57. Before that it is found as the one that is new in /proc/self/fd.
    """
    channel_class = load().CompChannel
    if hasattr(channel_class, "fd"):
        channel = channel_class(context)
        return channel, channel.fd
    with _finding_descriptor:
        before = _event_descriptors()
        channel = channel_class(context)
        new = _event_descriptors() - before
    if len(new) != 1:
        channel.close()
        raise Unsupported("this pyverbs hides the completion channel's descriptor, and /proc/self/fd does not show it")
    return channel, new.pop()


def _event_descriptors() -> set[int]:
    """List this process's descriptors that are completion channels or other verbs event files."""
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if "infinibandevent" in os.readlink(f"/proc/self/fd/{name}"):
                found.add(int(name))
    return found


@contextlib.contextmanager
def attempt(what: str) -> Iterator[None]:
    """Turn what pyverbs raises into "cannot `what`": a `NoMemory` if locked memory may be the cause."""
    try:
        yield
    except load().PyverbsError as error:
        advice = locked_memory_advice()
        if advice and getattr(error, "error_code", None) in (errno.ENOMEM, errno.EPERM, errno.EAGAIN):
            raise NoMemory(f"cannot {what}: {advice}") from None
        raise UcpError(f"cannot {what}: {error}") from None


def locked_memory_advice() -> str | None:
    """Tell the user how to raise the limit on locked memory, or give None if there is no limit."""
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    return (
        f"RDMA needs locked memory, of which this process may have {limit // 1024} KiB. Raise that with"
        " `ulimit -l unlimited`, memlock in /etc/security/limits.conf, systemd's LimitMEMLOCK=infinity"
        " or Docker's --ulimit memlock=-1"
    )
