"""Finds the TCP segment in a packet.

Checksums are not checked, because an outgoing packet is captured before the device fills them in.
"""

import struct
from typing import Final

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10

Segment = tuple[bytes, int, int, bytes, int]
"""Source and target IP then source and target port, as on the wire; sequence number; flags; the data that the
capture kept; and the length of the data as it was sent."""

# Each link type gives the length of its header, and the offset of the EtherType in it if it has one.
LINK_TYPES: Final[dict[int, tuple[int, int | None]]] = {
    0: (4, None),  # BSD loopback
    1: (14, 12),  # Ethernet, and Linux's loopback
    12: (0, None),  # raw IP, as are 101, 228 and 229
    101: (0, None),
    108: (4, None),  # OpenBSD loopback
    113: (16, 14),  # Linux cooked
    228: (0, None),
    229: (0, None),
    276: (20, 0),  # Linux cooked, version 2
}

# macOS's PKTAP header stands before a packet of another link type. Apple's own tools give it the first number.
PKTAP: Final = (149, 258)

# The fields are the header's length, 1 if a packet follows, and that packet's link type.
_pktap: Final = struct.Struct("<III")
_IP: Final = (b"\x08\x00", b"\x86\xdd")
# These EtherTypes mark a VLAN tag. The last is the outer tag of switches from before 802.1ad.
_VLAN: Final = (b"\x81\x00", b"\x88\xa8", b"\x91\x00")
_TCP_PROTOCOL: Final = 6
_IPV6_OPTIONS: Final = (0, 43, 60)
_FRAGMENT_BITS: Final = 0x3FFF
_ipv4: Final = struct.Struct("!2xH2xHxB2x8s").unpack_from
_ipv6: Final = struct.Struct("!4xHBx32s").unpack_from
_tcp: Final = struct.Struct("!4sI4xBB").unpack_from


def inside_pktap(packet: bytes) -> tuple[int, bytes] | None:
    """Return the link type and the packet behind a PKTAP header, or None if no packet follows."""
    if len(packet) < _pktap.size:
        return None
    length, follows, link_type = _pktap.unpack_from(packet)
    return (link_type, packet[length:]) if follows == 1 and length >= _pktap.size else None


def tcp_segment(link_type: int, packet: bytes) -> Segment | None:
    """Return the TCP segment in a packet, or None if the packet is not TCP, is an IP fragment, or is too short."""
    start, type_at = LINK_TYPES[link_type]
    if type_at is not None:
        ether_type = packet[type_at : type_at + 2]
        while ether_type in _VLAN:
            ether_type, start = packet[start + 2 : start + 4], start + 4
        if ether_type not in _IP:
            return None
    try:
        version = packet[start] >> 4
        if version == 4:
            length, fragment, protocol, hosts = _ipv4(packet, start)
            if fragment & _FRAGMENT_BITS:
                return None
            end, start = start + length, start + (packet[start] & 15) * 4
        elif version == 6:
            length, protocol, hosts = _ipv6(packet, start)
            end, start = start + 40 + length, start + 40
            while protocol in _IPV6_OPTIONS:
                protocol, start = packet[start], start + 8 + packet[start + 1] * 8
        else:
            return None
        if protocol != _TCP_PROTOCOL:
            return None
        ports, sequence, words, flags = _tcp(packet, start)
    except (IndexError, struct.error):
        return None
    # With segmentation offload a packet can be too long for IP's length field, which is then 0.
    if not length:
        end = len(packet)
    start += (words >> 4) * 4
    return (hosts + ports, sequence, flags, packet[start:end], end - start) if end >= start else None
