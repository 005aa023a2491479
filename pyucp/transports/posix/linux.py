"""The calls that only Linux has. The rest of the package can then be imported, and type-checked, anywhere."""

import os
import socket
import struct
import sys
from typing import Final

_CREDENTIALS: Final = struct.Struct("iII")  # pid, user, group

NO_SIGPIPE: Final[int] = getattr(socket, "MSG_NOSIGNAL", 0)


def local_socket(kind: socket.SocketKind) -> socket.socket:
    """It never blocks."""
    if sys.platform != "linux":
        raise NotImplementedError
    return socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)


def peer_of(sock: socket.socket) -> tuple[int, int]:
    """The pid and the user of the process that connected."""
    if sys.platform != "linux":
        raise NotImplementedError
    pid, user, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return pid, user


def this_user() -> int:
    if sys.platform != "linux":
        raise NotImplementedError
    return os.geteuid()


def create_memory_file(name: str, size: int) -> int:
    """It is sealed, so that nobody can shrink it under a process that has mapped it, which would get SIGBUS."""
    if sys.platform != "linux":
        raise NotImplementedError
    import fcntl

    fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    except BaseException:
        os.close(fd)
        raise
    return fd


def take_hold_of(path: str) -> int:
    """A descriptor for a file that is not opened, so that a pipe or a device notices nothing."""
    if sys.platform != "linux":
        raise NotImplementedError
    return os.open(path, os.O_PATH)
