"""Transports move frames between workers. This package is pyucp's UCT, and exports what a plug-in needs.

A frame is what UCT calls an active message: an id below 32, and some bytes. A transport delivers the frames of one
channel reliably and in order, and knows nothing of tags, rendezvous or any other protocol of UCP. Beyond frames it may
offer put, get, atomics, mapped memory, tag matching or listeners. The layers above emulate or do without the rest.

A context makes one `Transport` of each kind and asks it for its `Device`s. Each worker opens an `Interface` on each
device, and publishes the interfaces' addresses in its own. To reach a peer, wireup pairs one of our interfaces with one
of the peer's and makes a `Channel`, which is a lane of the endpoint. Frames arrive at the peer's interface, which hands
each to its `Receiver` along with the `Origin` that it came from.

Calls go down and events come up, but never both at once. A send returns at once, and may say that it has no room. Every
arrival, completion and failure is reported from the worker's `Driver`, in the course of progress.

The layers above never ask which transport they are using. All that they need to know is a field of `Device`, a method
with a default, or a protocol that an object may satisfy. So a plug-in can do whatever a built-in transport can. It
names its `Transport` class in the `pyucp.transports` entry-point group (docs/writing-a-transport.md).

Read in this order:

    base.py        the contract and its rules
    loopback.py    `self`, the smallest whole transport
    tcp/           sockets, with libucp's wire format
    posix/, cma.py shared memory, which also use locality.py and pointers.py
    verbs/         InfiniBand and RoCE
    simulated/     a network in virtual time, for tests
    cm.py          the further contract for listeners
    tag_list.py    the further contract for matching tags on a device
    registry.py    how transports are found, and their devices chosen
"""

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
    DroppableOrigin,
    Interface,
    MemoryAccess,
    Origin,
    OriginWithCaveat,
    PausableOrigin,
    Placement,
    Receiver,
    Region,
    SentData,
    Transport,
    TrustedOrigin,
)
from pyucp.transports.cm import (
    ConnectionManager,
    HostPort,
    ManagesConnections,
    Port,
    ReplaceableChannel,
    Session,
    SessionOwner,
)
from pyucp.transports.tag_list import TagEntry, TagList

__all__ = [
    "AM_ID_COUNT",
    "MAX_HEADER_SIZE",
    "Allocation",
    "Capability",
    "Channel",
    "ChannelOwner",
    "ConnectionManager",
    "Device",
    "DeviceKind",
    "Driver",
    "DroppableOrigin",
    "HostPort",
    "Interface",
    "ManagesConnections",
    "MemoryAccess",
    "Origin",
    "OriginWithCaveat",
    "PausableOrigin",
    "PeerClosed",
    "Placement",
    "Port",
    "Receiver",
    "Region",
    "ReplaceableChannel",
    "SentData",
    "Session",
    "SessionOwner",
    "Settings",
    "TagEntry",
    "TagList",
    "Timer",
    "Transport",
    "TrustedOrigin",
]
