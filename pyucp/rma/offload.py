"""The protocols for one-sided operations that a lane carries out itself, with no work for the target's worker.

A lane serves only memory for which the peer's rkey has an entry. So cma and tcp never do: they have no rkeys, and what
they can reach is not limited to what the peer's user has mapped. A lane that maps the peer's memory, as posix does,
finishes each access before its call returns. A device's lane may finish later, and `fence.py` must then know.
"""

import abc
from collections.abc import Iterator
from functools import partial
from typing import ClassVar, Final, TypeVar

from pyucp.base.errors import InvalidParam, Unreachable, Unsupported
from pyucp.base.linear import Linear
from pyucp.base.status import INPROGRESS, NO_RESOURCE, OK, Status
from pyucp.config.syntax import INF
from pyucp.dt.generic import Generic, PackFailed
from pyucp.proto.cost import access_cost, data_cost
from pyucp.proto.lane import LaneConfig, LaneType
from pyucp.proto.protocol import Candidate, Operation, Protocol, Query, Unfit
from pyucp.proto.rails import Rails
from pyucp.rma.fence import Ordering, may_offload
from pyucp.rma.operations import Atomic, Get, Put
from pyucp.transports.base import Capability, Channel, Completion, MemoryAccess

_PIECE: Final = 256 * 1024  # Data that is not contiguous is packed or unpacked so many bytes at a time.


def _keyed_lanes(query: Query, types: LaneType, *capabilities: Capability) -> list[int]:
    """Give the lanes of those types that the rkey opens and that have any of `capabilities`, or raise `Unfit`."""
    configs = query.lanes.lanes
    lanes = [
        lane
        for lane in query.reaching(types)
        if configs[lane].needs_key
        and MemoryAccess.UNCHECKED not in configs[lane].device.memory
        and any(map(configs[lane].can, capabilities))
    ]
    if not lanes:
        raise Unfit(f"no lane to the peer's mapped memory has {str(capabilities[0].name).lower()}")
    return lanes


def _maps(lane: LaneConfig) -> bool:
    return MemoryAccess.MAPS in lane.device.memory


Served = TypeVar("Served", bound=Put | Get | Atomic)
Moved = TypeVar("Moved", bound=Put | Get)


class Offloaded(Protocol[Served]):
    """The base of the offloaded protocols, which waits for any fence and deals with a lane's refusal."""

    mapping_lane: int | None = None  # This is the protocol's one lane, if that lane works through a mapping.
    may_go_direct: ClassVar[bool] = False  # `direct.py` may call its `put`, `get` or `apply` with no transfer.

    def __init_subclass__(cls) -> None:
        """Keep a subclass from being run by `direct.py` if it overrides a step that a direct access skips."""
        super().__init_subclass__()
        if vars(cls).keys() & {"progress", "start", "move"} and "may_go_direct" not in vars(cls):
            cls.may_go_direct = False

    def progress(self, access: Served) -> bool:
        """Start or go on with the operation, unless a fence holds it back. A lane's refusal fails the link."""
        link = access.link
        if not may_offload(link):
            return False
        try:
            return self.start(access)
        except PackFailed as failure:
            access.give_up(failure.error)
        except (InvalidParam, Unreachable, Unsupported) as refusal:
            # The link fails, as under emulation. Later operations may rely on this one, and the user need not have
            # waited for it, so an error on this request alone could go unseen.
            link.fail(InvalidParam(f"the {access._describe()} was refused: {refusal}", Status.OUT_OF_RANGE))
        return True

    @abc.abstractmethod
    def start(self, access: Served) -> bool:
        """Hand the lanes as much of the operation as they take, and answer False if some is left."""


class _PutOrGet(Offloaded[Moved]):
    """The base of the offloaded puts and gets, which spread the data over one or more rails."""

    capabilities: ClassVar[tuple[Capability, ...]]  # Contiguous data needs the first, and other data any of them.
    zcopy: ClassVar[bool]
    trips: ClassVar[int]  # The cost counts the lane's latency so many times.

    def __init__(self, rails: Rails) -> None:
        self.rails = rails
        self.carrier = str(rails)
        if _maps(rails.rails[0].config):
            self.mapping_lane = rails.rails[0].lane

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        """Offer one candidate for each number of rails, from the size at which that many have enough to share."""
        settings = query.settings
        if cls.zcopy and not query.contiguous:
            raise Unfit("the buffer is not contiguous")
        capabilities = cls.capabilities[:1] if query.contiguous else cls.capabilities
        lanes = _keyed_lanes(query, LaneType.RMA | LaneType.RMA_BW, *capabilities)
        # A copy through a mapping goes at the pace of this CPU, which no further rail can help.
        mapped = [lane for lane in lanes if _maps(query.lanes.lanes[lane])]
        count = 1 if mapped or query.datatype is Generic else settings.max_rma_rails
        limit = INF if query.contiguous else _PIECE
        for most in range(1, min(count, len(lanes)) + 1):
            rails = Rails.choose(
                query, mapped or lanes, most, limit=lambda _: limit, min_chunk=settings.min_rma_chunk_size
            )
            send = Linear(rails.device.zcopy_overhead) if cls.zcopy else query.copy
            cost = data_cost(
                rails.device, fragment=rails.fragment, multi=True, overhead=0, send=send, receive=None, trips=cls.trips
            )
            yield Candidate(cls(rails), cost.within((most - 1) * settings.min_rma_chunk_size))

    def start(self, access: Moved) -> bool:
        """Hand the rails one span after another. Each span that a lane has yet to finish holds the request."""
        link, mapped = access.link, self.mapping_lane is not None
        while access.offset < access.length:
            rail, end = self.rails.cut(access.offset, access.length)
            channel, key = link.lanes[rail.lane].channel, rail.config.key_in(access.key)
            if mapped and not access.offset and end < access.length:
                # Mapping the whole range first gets an overrun refused before any piece has moved.
                channel.map(access.address, access.length, key)
            status = self.move(access, slice(access.offset, end), channel, key)
            if status is NO_RESOURCE:
                return False
            if status is INPROGRESS:
                access.holds += 1
            access.offset = end
            if not mapped:
                self.note_unfinished(access, rail.lane)
        access.release()
        return True

    @abc.abstractmethod
    def move(self, access: Moved, span: slice, channel: Channel, key: bytes) -> Status:
        """Start the put or the get of one span of the data, and give the channel's status."""

    @abc.abstractmethod
    def note_unfinished(self, access: Moved, lane: int) -> None:
        """Record that an access on a device's lane may still be under way, so that a fence can wait for it."""


class OffloadedPut(_PutOrGet[Put]):
    """The base of the protocols that use a channel's `put`."""

    may_go_direct = True
    operations = (Operation.PUT,)
    trips = 1

    def move(self, put: Put, span: slice, channel: Channel, key: bytes) -> Status:
        return self.put(channel, put.data[span], put.address + span.start, key, put.release)

    def put(self, channel: Channel, data: memoryview, address: int, key: bytes, completion: Completion) -> Status:
        """Write contiguous bytes. A transfer and a direct access both come through this method."""
        return channel.put(data, address, key, completion)

    def note_unfinished(self, put: Put, lane: int) -> None:
        put.link.part(Ordering).unflushed.add(lane)


class PutBcopy(OffloadedPut):
    """Puts data of any datatype, packing it piece by piece if it is not contiguous."""

    name = "put/offload/bcopy"
    description = "copy-in"
    capabilities = (Capability.PUT_BCOPY, Capability.PUT_ZCOPY)
    zcopy = False


class PutZcopy(OffloadedPut):
    """Puts contiguous data straight from the user's buffer."""

    name = "put/offload/zcopy"
    description = "zero-copy"
    capabilities = (Capability.PUT_ZCOPY,)
    zcopy = True


class OffloadedGet(_PutOrGet[Get]):
    """The base of the protocols that use a channel's `get`."""

    may_go_direct = True
    operations = (Operation.GET,)
    trips = 2

    def move(self, get: Get, span: slice, channel: Channel, key: bytes) -> Status:
        """Read a span straight into a contiguous buffer, or else into a temporary one from which it is unpacked."""
        address = get.address + span.start
        if isinstance(get.data, memoryview):
            return self.get(channel, get.data[span], address, key, get.release)
        piece = memoryview(bytearray(span.stop - span.start))
        status = self.get(channel, piece, address, key, partial(_unpack, get, span, piece))
        if status is OK:
            get.data[span] = piece
        return status

    def get(self, channel: Channel, view: memoryview, address: int, key: bytes, completion: Completion) -> Status:
        """Read contiguous bytes. A transfer and a direct access both come through this method."""
        return channel.get(view, address, key, completion)

    def note_unfinished(self, get: Get, lane: int) -> None:
        get.ticket = get.ticket or get.link.part(Ordering).out_of_order.add()


def _unpack(get: Get, span: slice, piece: memoryview) -> None:
    """Unpack a piece whose get has completed, and release its hold on the request."""
    get.data[span] = piece
    get.release()


class GetBcopy(OffloadedGet):
    """Gets data of any datatype, unpacking it piece by piece if it is not contiguous."""

    name = "get/bcopy"
    description = "copy-out"
    capabilities = (Capability.GET_BCOPY, Capability.GET_ZCOPY)
    zcopy = False


class GetZcopy(OffloadedGet):
    """Gets contiguous data straight into the user's buffer."""

    name = "get/zcopy"
    description = "zero-copy"
    capabilities = (Capability.GET_ZCOPY,)
    zcopy = True


class OffloadedAtomic(Offloaded[Atomic]):
    """The base of the protocols that apply an atomic with the CPU's own instruction, on a mapping.

    The target's emulation uses the same instructions, so the two are atomic with respect to each other.
    """

    size: ClassVar[int]
    may_go_direct = True

    def __init__(self, lane: int, config: LaneConfig) -> None:
        self._lane = self.mapping_lane = lane
        self._config = config
        self.carrier = str(config.device)

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        capability = Capability.ATOMIC32 if cls.size == 4 else Capability.ATOMIC64
        for lane in _keyed_lanes(query, LaneType.AMO, capability):
            if _maps(config := query.lanes.lanes[lane]):
                yield Candidate(cls(lane, config), access_cost(config.device).within(cls.size, cls.size))

    def start(self, atomic: Atomic) -> bool:
        channel, key = atomic.link.lanes[self._lane].channel, self._config.key_in(atomic.key)
        atomic.on_old_value(self.apply(channel, atomic.op, atomic.value, atomic.compare, atomic.address, key))
        return True

    def apply(self, channel: Channel, op: str, value: int, compare: int, address: int, key: bytes) -> int:
        """Apply the operation, and give the old value. A transfer and a direct access both come through this method."""
        return channel.atomic(op, self.size, value, compare, address, key)


class PostAtomic32(OffloadedAtomic):
    """Applies a 4-byte atomic that fetches nothing."""

    name = "amo32/post"
    description = "atomic post"
    operations = (Operation.AMO_POST,)
    size = 4


class PostAtomic64(PostAtomic32):
    """Applies an 8-byte atomic that fetches nothing."""

    name = "amo64/post"
    size = 8


class FetchAtomic32(OffloadedAtomic):
    """Applies a 4-byte atomic that fetches the old value."""

    name = "amo32/fetch"
    description = "atomic fetch"
    operations = (Operation.AMO_FETCH,)
    size = 4


class FetchAtomic64(FetchAtomic32):
    """Applies an 8-byte atomic that fetches the old value."""

    name = "amo64/fetch"
    size = 8
