"""Whether an interface on this machine still exists.

libfabric answers "try again" alike for a peer that is busy and for one that has died. So each interface holds a name
in the abstract socket namespace, which the kernel frees however its process ends. Nothing is sent to it.
"""

import hashlib
import os
import socket
import sys
from pathlib import Path


def this_place() -> bytes:
    """Equal for processes that share a loopback device and those names: one boot, one network namespace."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{boot} {os.stat('/proc/self/ns/net').st_ino}".encode()).digest()[:8]


def _name(identity: bytes) -> str:
    return f"\0pyucp-ofi-{identity.hex()}"


def _new_socket() -> socket.socket:
    if sys.platform != "linux":
        raise OSError("only Linux has abstract sockets")
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


class Presence:
    def __init__(self, identity: bytes) -> None:
        self._socket = _new_socket()
        self._socket.bind(_name(identity))

    def close(self) -> None:
        self._socket.close()


def is_present(identity: bytes) -> bool:
    try:
        with _new_socket() as probe:
            probe.connect(_name(identity))
    except OSError as error:  # to be out of descriptors says nothing of the peer
        return not isinstance(error, ConnectionRefusedError)
    return True
