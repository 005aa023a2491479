"""What a protocol is: something that says what it would cost, and sends the next piece."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Final, Generic, Never, TypeVar

import attrs

from pyucp.base.header import Header
from pyucp.base.linear import Linear
from pyucp.config.settings import Settings
from pyucp.config.syntax import INF
from pyucp.dt.memory_types import DeviceMemory
from pyucp.proto.cost import Cost, PerfType
from pyucp.proto.lane import LaneType, LinkConfig, RkeyConfig
from pyucp.proto.profile import CostProfile, cost_profile
from pyucp.transports.base import Capability

# Among protocols that a threshold setting forces at some size, the highest priority wins.
BCOPY_PRIORITY: Final = 20
ZCOPY_PRIORITY: Final = 30
RENDEZVOUS_PRIORITY: Final = 60
SCHEME_PRIORITY: Final = 80


class Operation(enum.StrEnum):
    TAG_SEND = "tag_send"
    TAG_SEND_SYNC = "tag_send_sync"
    AM_SEND = "am_send"
    AM_SEND_REPLY = "am_send_reply"
    AM_SEND_EAGER = "am_send_eager"  # these three: the sender has chosen the kind of protocol
    AM_SEND_EAGER_REPLY = "am_send_eager_reply"
    AM_SEND_RNDV = "am_send_rndv"
    STREAM_SEND = "stream_send"
    PUT = "put"
    GET = "get"
    AMO_POST = "amo_post"
    AMO_FETCH = "amo_fetch"
    GET_REPLY = "get_reply"
    RNDV_RECV = "rndv_recv"
    RNDV_SEND = "rndv_send"

    @property
    def answers_peer(self) -> bool:
        """The peer has begun this one, so it must be served whatever the settings prefer."""
        return self in (Operation.GET_REPLY, Operation.RNDV_RECV, Operation.RNDV_SEND)

    @property
    def names_memory(self) -> bool:
        """The user gives it a key to the peer's memory."""
        return self in (Operation.PUT, Operation.GET, Operation.AMO_POST, Operation.AMO_FETCH)

    @property
    def forced(self) -> bool:
        """Another operation, with fewer protocols to choose from."""
        return self in (Operation.AM_SEND_EAGER, Operation.AM_SEND_EAGER_REPLY, Operation.AM_SEND_RNDV)


class Unfit(Exception):
    """Raised by a probe, to say why its protocol cannot serve."""


@attrs.frozen
class Query:
    """The question put to every protocol: this operation, on this datatype, over these lanes.

    `reach` describes the peer's memory that the operation names; None if it has no key to any.
    """

    operation: Operation
    datatype: type
    lanes: LinkConfig
    settings: Settings
    ask: Callable[[Query], Sequence[Candidate]]
    reach: RkeyConfig | None = None
    perf_type: PerfType = PerfType.LATENCY

    @property
    def profile(self) -> CostProfile:
        return cost_profile(self.settings, self.lanes.am.device)

    @property
    def contiguous(self) -> bool:
        return self.datatype is memoryview

    @property
    def copy(self) -> Linear:
        """The cost of one copy of a payload in memory."""
        if issubclass(self.datatype, DeviceMemory):
            return self.datatype.copy_cost
        return Linear(0.0, 1 / self.settings.bcopy_bw)

    def reaching(self, types: LaneType, capability: Capability | None = None) -> list[int]:
        """The numbers of the lanes of those types that can do that to the peer's memory. Raises `Unfit` for none."""
        lanes, what = self.lanes.lanes, str(types.name).lower()
        able = [lane for lane in self.lanes.of_type(types) if capability is None or lanes[lane].can(capability)]
        if not able:
            with_it = "" if capability is None else f" with {str(capability.name).lower()}"
            raise Unfit(f"the endpoint has no {what} lane{with_it}")
        opened = [lane for lane in able if self.reach is not None and lane in self.reach.lanes]
        if not opened:
            raise Unfit(f"the peer's memory is not open to any {what} lane")
        return opened

    def nested(self, operation: Operation, reach: RkeyConfig | None = None) -> Sequence[Candidate]:
        """The candidates for a later step of this operation, taking the peer to be set up as we are."""
        perf_type = PerfType.LATENCY if self.perf_type is PerfType.FAST_COMPLETION else self.perf_type
        return self.ask(attrs.evolve(self, operation=operation, reach=reach, perf_type=perf_type))


@attrs.frozen
class Candidate:
    """A protocol's offer. `threshold` is None to compete on cost; else the size from which it is forced.

    One that competes on cost is forced all the same from `ceiling`, if it has one.
    """

    protocol: SomeProtocol
    cost: Cost
    threshold: int | None = None
    priority: int = 0
    ceiling: int | None = None

    @property
    def forced_from(self) -> int | None:
        start = self.ceiling if self.threshold is None else self.threshold
        return None if start == INF else start


Served = TypeVar("Served", contravariant=True)


class Protocol(abc.ABC, Generic[Served]):
    """One way to carry out an operation (`ucp_proto_t`). `Served` is the class of the transfers that it is given.

    Selection calls `probe` on the class, which makes an instance for each offer. That instance is shared by every link
    of one configuration, so it keeps nothing of any one transfer. A class that receives frames is an `Installs` too.
    """

    name: ClassVar[str]  # `UCX_PROTOS` matches this name, which for a built-in protocol is libucp's.
    operations: ClassVar[tuple[Operation, ...]]
    headers: ClassVar[tuple[Header, ...]] = ()  # These are of the frames that it sends or is answered by.
    eager: ClassVar[bool] = True  # It sends a message's data unasked, where a rendezvous only announces it.
    description: str  # `UCX_PROTO_INFO` and `explain` print this.
    carrier: str | None = None  # This names the lanes that move the data, or is None for the `am` lane.

    @classmethod
    @abc.abstractmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        """Give the offers for one of `operations`, or raise `Unfit` if the lanes or the datatype do not suit."""

    @abc.abstractmethod
    def progress(self, transfer: Served) -> bool:
        """Hand the link as much as it takes. Answer False if blocked, to be called again when that may have changed."""

    def stage(self, transfer: Served) -> str:
        """Say what a transfer that has been handed over in full still waits for."""
        return f"{self.description}; waiting for the transport to send it"


SomeProtocol = Protocol[Never]
"""A protocol of any kind, for code that lists or compares protocols and runs none."""
