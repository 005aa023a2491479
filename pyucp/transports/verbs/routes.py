"""Finds out whether a RoCE v2 port has a route to a peer (`uct_ib_iface_roce_is_routable`).

RoCE v2 packets are IP packets, and leave by the port's own network device whatever the routing table prefers. So on
a host with a subnet for each port, only some pairs of ports reach each other. The kernel is asked over netlink, which
follows policy rules and VRFs and sends nothing to the network.
"""

import ipaddress
import socket
import struct
import sys
from typing import Final, NamedTuple

from pyucp.transports.verbs import wire

_HEADER: Final = struct.Struct("=IHHII")  # `struct nlmsghdr` has a length, type, flags, sequence number and port.
_ROUTE: Final = struct.Struct("=BBBxxxxBI")  # `struct rtmsg` has a family, two prefix lengths, a type and flags.
_ATTRIBUTE: Final = struct.Struct("=HH")  # `struct rtattr` has a length and a type.
_NEW_ROUTE, _GET_ROUTE, _REQUEST = 24, 26, 1
_TARGET, _SOURCE, _EXIT_DEVICE = 1, 2, 4
_LOCAL: Final = 2  # This is RTN_LOCAL.
_TABLE_ENTRY: Final = 0x2000  # RTM_F_FIB_MATCH asks for the entry that matched, which has its prefix length.


class _Route(NamedTuple):
    """The entry of the routing table that matches an address."""

    prefix_length: int
    is_local: bool
    device_index: int | None  # This is None if the route has several ways out.


def why_no_route(network_device: str, own_gid: bytes, peer_gid: bytes) -> str | None:
    """Say why packets to the peer cannot leave by `network_device`.

    Gives None if no other device has a more specific route to the peer, or if the kernel cannot be asked.
    """
    source, target = (gid[12:] if wire.is_ipv4(gid) else gid for gid in (own_gid, peer_gid))
    if ipaddress.ip_address(target).is_link_local:
        return None
    try:
        index = socket.if_nametoindex(network_device)
        best, own = _look_up(source, target, 0), _look_up(source, target, index)
    except OSError:  # The device is in another namespace, or a sandbox forbids netlink.
        return None
    if any(route is not None and route.is_local for route in (best, own)):
        return None
    if own is None:
        return f"{network_device} has no route to {wire.gid_text(peer_gid)}"
    # For IPv6 the kernel takes the device as a wish, and may answer with another.
    if own.device_index not in (None, index) or (best is not None and own.prefix_length < best.prefix_length):
        return f"the route to {wire.gid_text(peer_gid)} leaves by another device than {network_device}"
    return None


def _look_up(source: bytes, target: bytes, device_index: int) -> _Route | None:
    """Ask the kernel for the route that leaves by a device, or by any device if the index is 0."""
    if sys.platform != "linux":
        raise OSError("only Linux has netlink")
    family, bits = socket.AF_INET if len(target) == 4 else socket.AF_INET6, 8 * len(target)
    body = _ROUTE.pack(family, bits, bits, 0, _TABLE_ENTRY)
    for kind, value in (_TARGET, target), (_SOURCE, source), (_EXIT_DEVICE, struct.pack("=I", device_index)):
        body += _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.settimeout(1)
        kernel.send(_HEADER.pack(_HEADER.size + len(body), _GET_ROUTE, _REQUEST, 0, 0) + body)
        answer = kernel.recv(8192)
    if _HEADER.unpack_from(answer)[1] != _NEW_ROUTE:
        return None
    _, prefix_length, _, kind, _ = _ROUTE.unpack_from(answer, _HEADER.size)
    return _Route(prefix_length, kind == _LOCAL, _exit_device(answer[_HEADER.size + _ROUTE.size :]))


def _exit_device(attributes: bytes) -> int | None:
    """Find the index of the outgoing device (RTA_OIF) among a route's attributes."""
    while len(attributes) >= _ATTRIBUTE.size:
        length, kind = _ATTRIBUTE.unpack_from(attributes)
        if kind == _EXIT_DEVICE:
            return int.from_bytes(attributes[_ATTRIBUTE.size : length], sys.byteorder)
        attributes = attributes[max(length + -length % 4, _ATTRIBUTE.size) :]
    return None
