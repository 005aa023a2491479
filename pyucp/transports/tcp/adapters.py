"""This machine's network devices and their IP addresses.

psutil knows them on every system, but to import it is a seventh of pyucp's start-up. So Linux is asked directly.
"""

import array
import os
import socket
import struct
import sys
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Final, NamedTuple

_IFF_RUNNING: Final = 0x40
_IP_IN_SOCKADDR: Final[dict[int, slice]] = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}
_IFADDRS: Final = struct.Struct("PPIP")  # the next entry, name, flags, sockaddr

_SIOCETHTOOL: Final = 0x8946
_ETHTOOL_GSET: Final = 1
_IFREQ: Final = struct.Struct("16sP16x")
_ETHTOOL_CMD: Final = struct.Struct("=I8xH14xH14x")  # command, and the speed's low and high half
_SPEED_UNKNOWN: Final = 0xFFFFFFFF


class Adapter(NamedTuple):
    name: str
    up: bool
    megabits: int  # a second; 0 if it does not say
    ips: list[IPv4Address | IPv6Address]


def adapters() -> list[Adapter]:
    """Those that have an IP address."""
    if sys.platform == "linux":
        try:
            return _ask_linux()
        except ImportError:  # a Python with no ctypes
            pass
    return _ask_psutil()


def adapter_with(ip: bytes) -> Adapter | None:
    """The one that has this address, among others perhaps."""
    return next((adapter for adapter in adapters() if any(each.packed == ip for each in adapter.ips)), None)


def _ask_psutil() -> list[Adapter]:
    import psutil

    states, found = psutil.net_if_stats(), []
    for name, entries in psutil.net_if_addrs().items():
        if ips := [ip_address(each.address.partition("%")[0]) for each in entries if each.family in _IP_IN_SOCKADDR]:
            state = states.get(name)
            found.append(Adapter(name, state is not None and state.isup, state.speed if state else 0, ips))
    return found


def _ask_linux() -> list[Adapter]:
    import ctypes

    libc, first = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), "the network devices cannot be listed")
    found: dict[bytes, Adapter] = {}
    try:
        entry = first.value
        while entry:
            entry, name_at, flags, sockaddr = _IFADDRS.unpack(ctypes.string_at(entry, _IFADDRS.size))
            if sockaddr and (place := _IP_IN_SOCKADDR.get(ctypes.c_ushort.from_address(sockaddr).value)):
                if (name := ctypes.string_at(name_at)) not in found:
                    found[name] = Adapter(os.fsdecode(name), bool(flags & _IFF_RUNNING), _megabits(name), [])
                found[name].ips.append(ip_address(ctypes.string_at(sockaddr, place.stop)[place]))
    finally:
        libc.freeifaddrs(first)
    return sorted(found.values(), key=lambda adapter: adapter.ips[0].version)  # psutil's order


def _megabits(name: bytes) -> int:
    """Not from /sys, which may show another network namespace's devices."""
    if sys.platform != "linux":
        return 0
    import fcntl

    command = array.array("B", _ETHTOOL_CMD.pack(_ETHTOOL_GSET, 0, 0))
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as any_socket:
            fcntl.ioctl(any_socket, _SIOCETHTOOL, _IFREQ.pack(name, command.buffer_info()[0]))
    except OSError:
        return 0
    _, low, high = _ETHTOOL_CMD.unpack(command)
    speed: int = high << 16 | low
    return 0 if speed == _SPEED_UNKNOWN else speed
