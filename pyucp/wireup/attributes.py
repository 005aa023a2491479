"""The block in which an address states an interface's costs and capabilities, in its two versions.

version 1   f32 overhead, f32 bandwidth, f32 latency, u32 capabilities and priority
version 2   fp8 overhead, fp8 bandwidth, fp8 latency, u8 priority, u16 segment size / 64, u16 capabilities

One capability bit that libucp neither sets nor reads marks the interface as pyucp's.
"""

import math
import struct
from typing import Final, Self

import attrs

from pyucp.transports.base import Capability
from pyucp.wireup.float8 import Float8

LAYOUTS: Final = {1: struct.Struct("<fffI"), 2: struct.Struct("<BBBBHH")}

OVERHEAD: Final = Float8(0, 12, per_unit=1e9)
BANDWIDTH: Final = Float8(29, 42)
LATENCY: Final = Float8(4, 17, per_unit=1e9)

_PYUCP_MARK: Final = {1: 1 << 29, 2: 1 << 15}
_SEGMENT_UNIT = 64
_DEFAULT_SEGMENT_SIZE = 8192
_RECEIVES = Capability.AM_BCOPY | Capability.CB_SYNC

# These are in the order of their bits. Version 2 says only that an interface can put or get, and not in which ways.
_V2_CAPABILITIES = (
    Capability.CONNECT_TO_IFACE,
    Capability.ACTIVE_MESSAGES,
    Capability.CB_ASYNC,
    Capability.PUT_SHORT | Capability.PUT_BCOPY | Capability.PUT_ZCOPY,
    Capability.GET_SHORT | Capability.GET_BCOPY | Capability.GET_ZCOPY,
    Capability.TAG_EAGER,
    Capability.TAG_RNDV,
    Capability.EVENT_RECV,
    Capability.ATOMIC32,
    Capability.ATOMIC64,
)


@attrs.frozen(kw_only=True)
class Attributes:
    """The figures and capabilities that a peer needs in order to score an interface."""

    capabilities: Capability = Capability.ACTIVE_MESSAGES | Capability.CONNECT_TO_IFACE
    overhead: float = 0.0  # A message costs the processor so many seconds.
    bandwidth: float = 2.0**30  # This is in bytes a second.
    latency: float = 0.0  # This is in seconds.
    priority: int = 0  # The higher priority wins between interfaces that score the same.
    segment_size: int | None = None  # The interface takes no larger frame. Version 1 cannot state it.
    pyucp: bool = False  # The interface is pyucp's, so its worker knows pyucp's additions to the protocol.

    def flaw(self) -> str | None:
        """Name a figure that would break the scoring of lanes, if there is one. NaN fails every comparison here."""
        if not 0 < self.bandwidth < math.inf:
            return f"a bandwidth of {self.bandwidth}"
        if not 0 <= self.overhead < math.inf:
            return f"an overhead of {self.overhead}"
        if not 0 <= self.latency < math.inf:
            return f"a latency of {self.latency}"
        if not 0 <= self.priority <= 0xFF:
            return f"a priority of {self.priority}"
        if self.segment_size is not None and self.segment_size < _SEGMENT_UNIT:
            return f"a segment size of {self.segment_size}"
        return None

    def pack_attributes(self, version: int) -> bytes:
        """Give the block for an address of that version. Version 2 rounds the figures down."""
        mark = _PYUCP_MARK[version] * self.pyucp
        if version == 1:
            word = self.capabilities.value | self.priority | mark
            return LAYOUTS[1].pack(self.overhead, self.bandwidth, self.latency, word)
        receives = _RECEIVES in self.capabilities
        stated = self.capabilities if receives else self.capabilities & ~Capability.ACTIVE_MESSAGES
        segment_size = self.segment_size or (_DEFAULT_SEGMENT_SIZE if receives else 0)
        return LAYOUTS[2].pack(
            OVERHEAD.pack(self.overhead),
            BANDWIDTH.pack(self.bandwidth),
            LATENCY.pack(self.latency),
            self.priority,
            min(segment_size // _SEGMENT_UNIT, 0xFFFF),
            mark | sum(1 << bit for bit, group in enumerate(_V2_CAPABILITIES) if stated & group),
        )

    @classmethod
    def parse_attributes(cls, block: bytes, version: int) -> Self:
        """Read a block of that version. The caller must check the result with `flaw`."""
        if version == 1:
            overhead, bandwidth, latency, word = LAYOUTS[1].unpack(block)
            return cls(
                capabilities=Capability(word & ~0xFF & ~_PYUCP_MARK[1]),
                overhead=overhead,
                bandwidth=bandwidth,
                latency=latency,
                priority=word & 0xFF,
                pyucp=bool(word & _PYUCP_MARK[1]),
            )
        overhead, bandwidth, latency, priority, segments, bits = LAYOUTS[2].unpack(block)
        capabilities = Capability(sum(group for bit, group in enumerate(_V2_CAPABILITIES) if bits >> bit & 1))
        return cls(
            capabilities=capabilities,
            overhead=OVERHEAD.unpack(overhead),
            bandwidth=BANDWIDTH.unpack(bandwidth),
            latency=LATENCY.unpack(latency),
            priority=priority,
            pyucp=bool(bits & _PYUCP_MARK[2]),
            # An interface that takes no frames, such as cma, has no segment size.
            segment_size=segments * _SEGMENT_UNIT if segments or _RECEIVES in capabilities else None,
        )
