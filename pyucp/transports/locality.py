"""What two processes must have in common to share memory: a machine, an IPC namespace and a pid namespace.

The device address of posix and cma is a u64 host id. If its bit 63 is set, the IPC namespace's inode follows.
libucp gave an inode 8 bytes up to 1.21 and gives it 4 since, so 8 are written and 4 are read.
"""

import os
import struct
import sys
from pathlib import Path
from typing import Final, NamedTuple, Self

from pyucp.base.errors import Unsupported

INODE: Final = struct.Struct("<I")

_HOST: Final = struct.Struct("<Q")
_HAS_NAMESPACE: Final = 1 << 63
_INITIAL_NAMESPACES: Final = {"ipc": 0xEFFFFFFF, "pid": 0xEFFFFFFC}


def system_id() -> int:
    """Return the id of this boot of this machine, as `ucs_get_system_id` does. Raises `OSError` off Linux."""
    a, b, c, d, e = Path("/proc/sys/kernel/random/boot_id").read_text().strip().split("-")
    low = int(a, 16) | int(b, 16) << 32 | int(c, 16) << 48
    high = int(d, 16) | int.from_bytes(bytes.fromhex(e), "little") << 16
    return (low ^ high) & (_HAS_NAMESPACE - 1)


def _namespace(kind: str) -> int | None:
    """Return the inode of one of this process's namespaces, or None if it is the machine's initial one."""
    inode = os.stat(f"/proc/self/ns/{kind}").st_ino
    return None if inode == _INITIAL_NAMESPACES[kind] else inode


class Locality(NamedTuple):
    """The machine and the namespaces in which a process runs. A namespace is None if it is the initial one."""

    host: int
    ipc_namespace: int | None
    pid_namespace: int | None

    @classmethod
    def find(cls) -> Self:
        """Return this process's locality, or raise `Unsupported` where the system cannot say."""
        if sys.platform != "linux" or sys.byteorder != "little" or sys.maxsize < 2**32:
            raise Unsupported("it needs 64-bit little-endian Linux")
        try:
            if os.readlink("/proc/self") != str(os.getpid()):
                raise Unsupported("/proc shows another pid namespace than this process's")
            return cls(system_id(), _namespace("ipc"), _namespace("pid"))
        except OSError as error:
            raise Unsupported(f"it needs /proc: {error}") from None

    @property
    def device_address(self) -> bytes:
        if self.ipc_namespace is None:
            return _HOST.pack(self.host)
        return struct.pack("<QQ", self.host | _HAS_NAMESPACE, self.ipc_namespace)

    def why_apart(self, device_address: bytes, pid_namespace: int | None) -> str | None:
        """Return why this process cannot share memory with another, or None if it can."""
        try:
            (host,) = _HOST.unpack_from(device_address)
            ipc_namespace = INODE.unpack_from(device_address, _HOST.size)[0] if host & _HAS_NAMESPACE else None
        except struct.error:
            return "its device address is cut short"
        if host & ~_HAS_NAMESPACE != self.host:
            return "it is on another machine"
        if ipc_namespace != self.ipc_namespace:
            return "it is in another IPC namespace"
        if pid_namespace != self.pid_namespace:
            return "it is in another pid namespace"
        return None
