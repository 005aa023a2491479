"""Finds out whether an interface on this machine still exists.

libfabric answers "try again" alike for a peer that is busy and for one that has died. So each interface holds a name
in the abstract socket namespace, which the kernel frees however its process ends. Nothing is sent to it.
"""

import hashlib
import os
import socket
import sys
from pathlib import Path


def this_place() -> bytes:
    """Give a digest of the boot and the network namespace. Processes that share it see the same socket names."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{boot} {os.stat('/proc/self/ns/net').st_ino}".encode()).digest()[:8]


def _name(identity: bytes) -> str:
    return f"\0pyucp-ofi-{identity.hex()}"


def _new_socket() -> socket.socket:
    if sys.platform != "linux":
        raise OSError("only Linux has abstract sockets")
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)


class Presence:
    """Holds an interface's name for as long as the interface is open."""

    def __init__(self, identity: bytes) -> None:
        self._socket = _new_socket()
        self._socket.bind(_name(identity))

    def close(self) -> None:
        self._socket.close()


def is_present(identity: bytes) -> bool:
    """Say whether the interface with that identity may still hold its name."""
    try:
        with _new_socket() as probe:
            probe.connect(_name(identity))
    except OSError as error:  # Any other error, such as a lack of descriptors, says nothing of the peer.
        return not isinstance(error, ConnectionRefusedError)
    return True
