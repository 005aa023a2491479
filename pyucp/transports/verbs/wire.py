"""Defines the bytes of `rc_verbs` (`uct/ib/base/ib_iface.c`, `uct/ib/rc/base/rc_ep.h`), which are little-endian.

    device address    flags, (GID | LID [interface id] [subnet]), [MTU] [GID index] [partition key]
    channel address   flags, u24 queue pair number, [more keys of libucp's]
    message           one SEND: a byte of credit bits and AM id, then the frame
    remote key        u32 rkey, u32 rkey for atomics

pyucp marks its channel addresses with a flag that libucp does not read. Only to a peer with that mark does it send
a `Notice`, which is a bare grant with a second byte.
"""

import enum
import ipaddress
import struct
from typing import Final, Self

import attrs

from pyucp.base.errors import InvalidParam, ProtocolError

SEGMENT_SIZE: Final = 8256  # This is the default of libucp's UCX_RC_VERBS_SEG_SIZE.
MAX_FRAME: Final = SEGMENT_SIZE - 1
MAX_ACCESS: Final = 8 << 20  # This is Soft-RoCE's limit for one read or write. Hardware takes more.

AM_ID: Final = 0x1F
SOFT_REQUEST: Final = 0x20  # The sender asks for a grant on the receiver's next frame.
HARD_REQUEST: Final = 0x40  # The sender asks for a grant at once.
GRANT: Final = 0x80  # The receiver of this bit has a full window again.
BARE_GRANT: Final = SOFT_REQUEST | HARD_REQUEST | GRANT  # This grant comes with no frame, and costs no credit.

MTU_4096: Final = 5  # This is a value of `enum ibv_mtu`, in which 1 is 256 bytes.
DEFAULT_PARTITION: Final = 0xFFFF
FULL_MEMBER: Final = 0x8000
LINK_LOCAL: Final = bytes.fromhex("fe80000000000000")

_SITE_LOCAL: Final = bytes.fromhex("fec000000000")
_HAS_GID_INDEX, _HAS_MTU, _HAS_PARTITION, _ETHERNET = 0x01, 0x02, 0x04, 0x08
_IPV6, _ROCE_SHIFT = 0x10, 5
_SHORT_SUBNET, _LONG_SUBNET, _HAS_INTERFACE_ID = 0x10, 0x20, 0x40
_IPV4_MAPPED: Final = bytes(10) + b"\xff\xff"
_PYUCP_MARK: Final = 0x80
_KEY: Final = struct.Struct("<II")
_SAME_KEY: Final = 0xFFFFFFFF


class Notice(enum.IntEnum):
    """A control message between two pyucp channels."""

    FLUSH = 1  # The sender asks for FLUSHED once its earlier frames have been handled.
    FLUSHED = 2
    CLOSED = 3  # The sender has closed its channel.
    REJECTED = 4  # The sender has dropped the connection, over a bad frame or an exception.

    def pack(self) -> bytes:
        return bytes([BARE_GRANT, self])


class Roce(enum.IntEnum):
    """A version of RDMA over Converged Ethernet, numbered as in a device address."""

    V1 = 0
    V1_5 = 1
    V2 = 2
    ANY = 3

    def __str__(self) -> str:
        return f"RoCE {self.name.lower().replace('_', '.')}"


def is_ipv4(gid: bytes) -> bool:
    return gid.startswith(_IPV4_MAPPED)


def gid_text(gid: bytes) -> str:
    return str(ipaddress.ip_address(gid[12:] if is_ipv4(gid) else gid))


@attrs.frozen(kw_only=True)
class DeviceAddress:
    """The address of a port (`uct_ib_address_t`).

    `roce` is None on InfiniBand. There the second half of `gid` is zero, unless packets need it to be routed.
    """

    gid: bytes
    roce: Roce | None = None
    lid: int = 0
    mtu: int = MTU_4096
    partition: int = DEFAULT_PARTITION

    @property
    def is_global(self) -> bool:
        """Whether packets to this port need a global route header."""
        return self.roce is not None or any(self.gid[8:])

    def pack(self) -> bytes:
        """Write the address as libucp does. A field that has its default value is left out, as the flags say."""
        if self.roce is not None:
            flags, body = _ETHERNET | self.roce << _ROCE_SHIFT | (0 if is_ipv4(self.gid) else _IPV6), self.gid
        else:
            flags, body, subnet = 0, self.lid.to_bytes(2, "little"), self.gid[:8]
            if self.is_global:
                flags, body = _HAS_INTERFACE_ID, body + self.gid[8:]
            if subnet.startswith(_SITE_LOCAL):
                flags, body = flags | _SHORT_SUBNET, body + subnet[6:]
            elif subnet != LINK_LOCAL:
                flags, body = flags | _LONG_SUBNET, body + subnet
        if self.mtu != MTU_4096:
            flags, body = flags | _HAS_MTU, body + bytes([self.mtu])
        if self.partition != DEFAULT_PARTITION:
            flags, body = flags | _HAS_PARTITION, body + self.partition.to_bytes(2, "little")
        return bytes([flags]) + body

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Read an address. Bytes after the last field are ignored, since libucp may reserve more than it fills."""
        offset = 0

        def take(size: int) -> bytes:
            nonlocal offset
            offset += size
            if offset > len(data):
                raise ProtocolError(f"an rc_verbs device address of {len(data)} bytes is cut short")
            return data[offset - size : offset]

        flags, roce, lid = take(1)[0], None, 0
        if flags & _ETHERNET:
            if flags >> _ROCE_SHIFT > Roce.ANY:
                raise ProtocolError(f"an rc_verbs device address has RoCE version code {flags >> _ROCE_SHIFT}")
            roce, gid = Roce(flags >> _ROCE_SHIFT), take(16)
        else:
            lid, subnet = int.from_bytes(take(2), "little"), LINK_LOCAL
            interface_id = take(8) if flags & _HAS_INTERFACE_ID else bytes(8)
            if flags & _SHORT_SUBNET:
                subnet = _SITE_LOCAL + take(2)
            if flags & _LONG_SUBNET:
                subnet = take(8)
            gid = subnet + interface_id
        mtu = take(1)[0] if flags & _HAS_MTU else MTU_4096
        if not 1 <= mtu <= MTU_4096:
            raise ProtocolError(f"an rc_verbs device address has MTU code {mtu}")
        take(1 if flags & _HAS_GID_INDEX else 0)
        partition = int.from_bytes(take(2), "little") if flags & _HAS_PARTITION else DEFAULT_PARTITION
        return cls(gid=gid, roce=roce, lid=lid, mtu=mtu, partition=partition)

    def why_apart(self, peer: "DeviceAddress") -> str | None:
        """Say why this port cannot reach the peer's, as far as the two addresses show."""
        if (self.roce is None) != (peer.roce is None):
            return f"{self} and {peer} are on different link layers"
        if (self.partition ^ peer.partition) & ~FULL_MEMBER or not (self.partition | peer.partition) & FULL_MEMBER:
            return f"the partition keys {self.partition:#06x} and {peer.partition:#06x} do not admit each other"
        if self.roce is None:
            return None if self.gid[:8] == peer.gid[:8] else f"{self} and {peer} are on different subnets"
        if Roce.ANY in (self.roce, peer.roce):
            return None
        if self.roce != peer.roce or (self.roce is Roce.V2 and is_ipv4(self.gid) != is_ipv4(peer.gid)):
            return f"{self} and {peer} differ in RoCE version or address family; see UCX_IB_GID_INDEX"
        return None

    def __str__(self) -> str:
        if self.roce is None:
            return f"LID {self.lid} of InfiniBand subnet {self.gid[:8].hex(':', 2)}"
        return f"{gid_text(self.gid)} ({self.roce!s})"


@attrs.frozen
class ChannelAddress:
    """The number of a queue pair, and whether its owner is pyucp and so takes notices."""

    queue_pair: int
    pyucp: bool

    def pack(self) -> bytes:
        return bytes([_PYUCP_MARK * self.pyucp]) + self.queue_pair.to_bytes(3, "little")

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if len(data) < 4:
            raise ProtocolError(f"an rc_verbs channel address has {len(data)} bytes, and the least is 4")
        return cls(int.from_bytes(data[1:4], "little"), bool(data[0] & _PYUCP_MARK))


def pack_key(rkey: int) -> bytes:
    return _KEY.pack(rkey, _SAME_KEY)


def parse_key(key: bytes) -> int:
    """Give the rkey in a packed key. The second word is for atomics, which this transport does not do."""
    if len(key) != _KEY.size:
        raise InvalidParam(f"an rc_verbs key has {_KEY.size} bytes, not {len(key)}")
    rkey: int = _KEY.unpack(key)[0]
    return rkey
