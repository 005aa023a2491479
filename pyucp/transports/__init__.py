"""The interface that a transport implements. Name its `Transport` class in the `pyucp.transports` entry-point group."""

from pyucp.base.errors import PeerClosed
from pyucp.config.settings import Settings
from pyucp.drivers.driver import Driver, Timer
from pyucp.transports.base import (
    AM_ID_COUNT,
    MAX_HEADER_SIZE,
    Allocation,
    Capability,
    Channel,
    ChannelOwner,
    Device,
    DeviceKind,
    Interface,
    MemoryAccess,
    Origin,
    Placement,
    Receiver,
    Region,
    Transport,
)

__all__ = [
    "AM_ID_COUNT",
    "MAX_HEADER_SIZE",
    "Allocation",
    "Capability",
    "Channel",
    "ChannelOwner",
    "Device",
    "DeviceKind",
    "Driver",
    "Interface",
    "MemoryAccess",
    "Origin",
    "PeerClosed",
    "Placement",
    "Receiver",
    "Region",
    "Settings",
    "Timer",
    "Transport",
]
