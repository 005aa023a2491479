"""Wraps the calls that only Linux has, so that the rest of the package can be imported and type-checked anywhere."""

import ctypes
import errno
import itertools
import os
import socket
import struct
import sys
from typing import Final

_CREDENTIALS: Final = struct.Struct("iII")  # This is `struct ucred`: the pid, the user and the group.

# A Python built for an old C library, as conda's is, lacks these constants. They are the same on every processor.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 1, 2, 4

_HIGHEST_DESCRIPTOR: Final = 16384  # A higher one would lengthen the kernel's table, which each fork copies.
_descriptor_offsets: Final = itertools.count(int.from_bytes(os.urandom(2)))

NO_SIGPIPE: Final[int] = getattr(socket, "MSG_NOSIGNAL", 0)


def local_socket(kind: socket.SocketKind) -> socket.socket:
    """Make a Unix socket that never blocks."""
    if sys.platform != "linux":
        raise NotImplementedError
    return socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)


def peer_of(sock: socket.socket) -> tuple[int, int]:
    """Give the pid and the user of the process that connected."""
    if sys.platform != "linux":
        raise NotImplementedError
    pid, user, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return pid, user


def this_user() -> int:
    if sys.platform != "linux":
        raise NotImplementedError
    return os.geteuid()


def create_memory_file(name: str, size: int) -> int:
    """Make a memfd of a fixed size. The seals stop anyone from shrinking it, which would cause SIGBUS in a peer."""
    if sys.platform != "linux":
        raise NotImplementedError
    import fcntl

    fd = getattr(os, "memfd_create", _memfd_create)(name, _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SEAL | _F_SEAL_SHRINK | _F_SEAL_GROW)
    except BaseException:
        os.close(fd)
        raise
    return fd


def _memfd_create(name: str, flags: int) -> int:
    """Call the C library's `memfd_create`, for a Python that lacks `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError(errno.ENOSYS, "neither this Python nor the C library has memfd_create")
    fd: int = create(name.encode(), flags)
    if fd < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return fd


def renumber(fd: int) -> int:
    """Move a descriptor to a high number. The numbers are taken in turn, where the system would reuse the lowest."""
    if sys.platform != "linux":
        raise NotImplementedError
    import fcntl
    import resource

    half = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _HIGHEST_DESCRIPTOR) // 2
    try:
        high = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, half + next(_descriptor_offsets) % half)
    except OSError:  # Every number from there up is in use.
        return fd
    os.close(fd)
    return high


def open_path(path: str) -> int:
    """Get a descriptor for a file without opening it (`O_PATH`), so that a pipe or a device notices nothing."""
    if sys.platform != "linux":
        raise NotImplementedError
    return os.open(path, os.O_PATH)
