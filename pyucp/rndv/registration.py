"""Opens the buffer of a rendezvous to the peer, for just as long as the peer may name its transfer."""

from collections.abc import Callable, Sequence
from typing import Final

from pyucp.base.errors import PeerClosed, UcpError
from pyucp.dt.iterator import DataIterator
from pyucp.memory.rkey import PackedKey, Registration
from pyucp.proto.lane import LaneType, LinkConfig, PeerKind, RkeyConfig
from pyucp.proto.link import Link
from pyucp.proto.protocol import Query
from pyucp.proto.transfer import Transfer
from pyucp.transports.base import Capability, MemoryAccess

NOT_REGISTERED: Final = 0, b""

_REGISTERS_WITH_KEYS: Final = MemoryAccess.REGISTERS | MemoryAccess.NEEDS_KEY


def readable_lanes(query: Query) -> list[int]:
    """Those by which the receiver could take the data from a sender's buffer."""
    if not query.contiguous or query.settings.rndv_scheme in ("am", "put_zcopy", "put_ppln"):
        return []
    config = query.lanes
    return sorted({*_bulk_lanes(config, Capability.GET_ZCOPY), *config.of_type(LaneType.RKEY_PTR)})


def writable_lanes(query: Query) -> list[int]:
    """Those by which the sender could put the data in a receiver's buffer.

    A lane that cannot be closed to the peer again could write after the receive has failed. It takes the user's word.
    """
    scheme, config = query.settings.rndv_scheme, query.lanes
    if not query.contiguous or scheme == "am":
        return []
    lanes = _bulk_lanes(config, Capability.PUT_ZCOPY)
    return [each for each in lanes if scheme == "put_zcopy" or not is_unchecked(config, each)]


def is_unchecked(config: LinkConfig, lane: int) -> bool:
    return MemoryAccess.UNCHECKED in config.lanes[lane].device.memory


def expected_rkey_config(query: Query) -> RkeyConfig | None:
    """What the key to a buffer like ours would open, for an estimate of what the peer will do."""
    if not query.contiguous:
        return None
    lanes = enumerate(query.lanes.lanes)
    return RkeyConfig(frozenset(number for number, lane in lanes if MemoryAccess.REGISTERS in lane.device.memory))


def registration_time(query: Query) -> float:
    keyed = any(_REGISTERS_WITH_KEYS in lane.device.memory for lane in query.lanes.lanes)
    return query.profile.registration if keyed and query.contiguous else 0.0


def register_buffer(transfer: Transfer, view: memoryview, lanes: Sequence[int], *, writable: bool) -> tuple[int, bytes]:
    """The address and the packed key for an RTS or an RTR; `NOT_REGISTERED` if no lane will have the buffer."""
    link = transfer.link
    assert link.config is not None
    registration, keys, peer = Registration(view, writable=writable), {}, link.config.peer
    link.engine.transfers.on_removal(transfer.expose(), registration.close)
    transfer.registration = registration
    for number in lanes:
        lane = link.lanes[number]
        if registration.add(lane.interface, index := lane.config.md_index):
            key = registration.keys[index]
            if lane.config.needs_key or (peer is PeerKind.PYUCP and key):
                keys[index] = key
            elif peer is PeerKind.OLD_LIBUCP:
                keys[index] = b""  # which it needs, and which later releases refuse
    return (registration.address, PackedKey(keys).pack()) if registration.address else NOT_REGISTERED


def parse_rkey(address: int, packed: memoryview) -> PackedKey | None:
    """The key that follows an RTS or an RTR, if that offers memory."""
    return PackedKey.parse(packed) if address and packed else None


def _bulk_lanes(config: LinkConfig, capability: Capability) -> list[int]:
    return [each for each in config.of_type(LaneType.RMA_BW) if config.lanes[each].peer_can(capability)]


# It belongs to the process, since the writer may outlast the worker. Each buffer has the tests of its writer's end.
_kept: Final[dict[object, tuple[DataIterator, list[Callable[[], bool]]]]] = {}


def keep_while_writable(data: DataIterator, link: Link, error: UcpError) -> None:
    """Keep `data` until the link's peer has ended, and let go of the buffers whose writers have ended since."""
    assert link.config is not None
    if not isinstance(error, PeerClosed):  # a worker that has closed writes nothing more
        channels = [
            lane.transport_channel for number, lane in enumerate(link.lanes) if is_unchecked(link.config, number)
        ]
        _kept[object()] = data, [channel.peer_has_ended for channel in channels]
    for key, (_, tests) in list(_kept.items()):
        if all(has_ended() for has_ended in tests):
            _kept.pop(key, None)
