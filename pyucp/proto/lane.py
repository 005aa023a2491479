"""A lane is one way to a peer: a local device paired with one of the peer's, and the channel between them."""

import enum
import functools
from typing import Final

import attrs

from pyucp.base.status import NO_RESOURCE, Status
from pyucp.memory.rkey import HOST_MEMORY, PackedKey
from pyucp.proto.traced_channel import TracedChannel
from pyucp.transports.base import Capability, Channel, Completion, Device, Interface, MemoryAccess, Payload

_EVERYTHING: Final = ~Capability(0)


class LaneType(enum.Flag):
    """The jobs that a lane was chosen for, in the order in which libucp prints them."""

    RMA = enum.auto()  # small puts and gets
    RMA_BW = enum.auto()  # bulk puts and gets, a rendezvous's among them
    AMO = enum.auto()  # atomics
    AM = enum.auto()  # frames, in order
    RKEY_PTR = enum.auto()  # maps a sender's buffer
    AM_BW = enum.auto()  # the later fragments of a message
    TAG = enum.auto()  # matches tags on the device
    KEEPALIVE = enum.auto()
    WIREUP = enum.auto()


class Locality(enum.StrEnum):
    SELF = "self"
    INTRA_NODE = "intra-node"
    INTER_NODE = "inter-node"


class PeerKind(enum.Enum):
    PYUCP = enum.auto()
    LIBUCP = enum.auto()
    OLD_LIBUCP = enum.auto()  # before 1.19, when even a domain that has no keys wanted an empty one


@attrs.frozen(cache_hash=True, slots=False)
class LaneConfig:
    """What selection knows of a lane. `segment_size` is the largest frame that the peer takes, if it has said."""

    device: Device
    segment_size: int | None = None
    types: LaneType = LaneType.AM
    peer_capabilities: Capability = _EVERYTHING
    stated_capabilities: Capability = _EVERYTHING  # those of ours that the peer knows of
    md_index: int = 0  # the lane's place in our packed keys
    remote_md_index: int = 0  # and in the peer's

    @property
    def max_short(self) -> int:
        return self._capped(self.device.max_short)

    @property
    def max_bcopy(self) -> int:
        return self._capped(self.device.max_bcopy)

    @property
    def max_zcopy(self) -> int:
        return self._capped(self.device.max_zcopy)

    @functools.cached_property
    def needs_key(self) -> bool:
        return MemoryAccess.NEEDS_KEY in self.device.memory

    def can(self, capability: Capability) -> bool:
        """Whether we can do that to the peer."""
        return capability in self.device.capabilities & self.peer_capabilities

    def peer_can(self, capability: Capability) -> bool:
        return self.can(capability) and capability in self.stated_capabilities

    def key_in(self, key: PackedKey) -> bytes:
        """This lane's part of a peer's key, for `Channel.put`, `get` and `map`."""
        return key.keys.get(self.remote_md_index, b"")

    def _capped(self, limit: int) -> int:
        return limit if self.segment_size is None else min(limit, self.segment_size)


@attrs.frozen(cache_hash=True)
class RkeyConfig:
    """What selection knows of a peer's memory: which lanes its key opens, and its type (`ucp_rkey_config`)."""

    lanes: frozenset[int] = frozenset()
    memory_type: int = HOST_MEMORY


@attrs.frozen(cache_hash=True, slots=False)
class LinkConfig:
    """The lanes of a link. Lane 0 is the `am` lane. Links with equal configurations share their protocol tables."""

    am: LaneConfig
    others: tuple[LaneConfig, ...] = ()
    locality: Locality = Locality.INTRA_NODE
    peer: PeerKind = PeerKind.PYUCP
    refused: frozenset[int] = frozenset()  # On these lanes the system has forbidden access to the peer's memory.
    plug_ins: frozenset[str] | None = None  # Both sides have the plug-in protocols with these names, once they agree.

    @functools.cached_property
    def lanes(self) -> tuple[LaneConfig, ...]:
        return self.am, *self.others

    @property
    def intra_node(self) -> bool:
        return self.locality is not Locality.INTER_NODE

    def of_type(self, types: LaneType) -> list[int]:
        """The numbers of the lanes that have any of those types."""
        return [number for number, lane in enumerate(self.lanes) if lane.types & types]

    def reach(self, key: PackedKey) -> RkeyConfig:
        if key.memory_type != HOST_MEMORY:
            return self._reach(key)
        # By the domains that the lanes have, so that a peer's keys cannot make the cache grow.
        domains = self._domains.intersection(key.keys)
        if domains not in self._reaches:
            self._reaches[domains] = self._reach(key)
        return self._reaches[domains]

    @functools.cached_property
    def _domains(self) -> frozenset[int]:
        return frozenset(lane.remote_md_index for lane in self.lanes)

    @functools.cached_property
    def _reaches(self) -> dict[frozenset[int], RkeyConfig]:
        return {}

    def _reach(self, key: PackedKey) -> RkeyConfig:
        host = key.memory_type == HOST_MEMORY
        opened = (
            number
            for number, lane in enumerate(self.lanes)
            if (lane.remote_md_index in key.keys if lane.needs_key else host) and number not in self.refused
        )
        return RkeyConfig(frozenset(opened), key.memory_type)


@attrs.frozen
class Lane:
    config: LaneConfig
    channel: Channel
    interface: Interface

    @property
    def transport_channel(self) -> Channel:
        """The transport's own channel, which `channel` wraps while the worker is traced."""
        return self.channel.wrapped if isinstance(self.channel, TracedChannel) else self.channel


class NoChannel(Channel):
    """Stands where a link has no lane, before wireup and after the end, so that senders need not ask."""

    name = "none"
    connected = False

    def am_send(self, am_id: int, header: bytes, payload: Payload, completion: Completion | None) -> Status:
        return NO_RESOURCE

    def flush(self, completion: Completion) -> Status:
        return NO_RESOURCE

    def close(self, farewell: tuple[int, bytes] | None = None) -> None:
        pass
