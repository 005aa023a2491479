"""What a protocol is: a class that says what it would cost for an operation, and then sends that operation's data.

Selection puts a `Query` to every protocol that serves an `Operation`. Each answers with `Candidate`s, or raises
`Unfit`.
"""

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
    """What a protocol may be asked to do (`ucp_operation_id_t`). Each has its own protocol tables."""

    TAG_SEND = "tag_send"
    TAG_SEND_SYNC = "tag_send_sync"
    AM_SEND = "am_send"
    AM_SEND_REPLY = "am_send_reply"
    AM_SEND_EAGER = "am_send_eager"  # In this one and the next two, the user has chosen eager or rendezvous.
    AM_SEND_EAGER_REPLY = "am_send_eager_reply"
    AM_SEND_RNDV = "am_send_rndv"
    STREAM_SEND = "stream_send"
    PUT = "put"
    GET = "get"
    AMO_POST = "amo_post"
    AMO_FETCH = "amo_fetch"
    GET_REPLY = "get_reply"  # The target of an emulated get sends the data.
    RNDV_RECV = "rndv_recv"  # The receiver of a rendezvous answers an RTS.
    RNDV_SEND = "rndv_send"  # The sender of a rendezvous answers an RTR.

    @property
    def answers_peer(self) -> bool:
        """Whether the peer begins this operation, so that it must be served whatever the settings prefer."""
        return self in (Operation.GET_REPLY, Operation.RNDV_RECV, Operation.RNDV_SEND)

    @property
    def names_memory(self) -> bool:
        """Whether the user gives this operation a key to the peer's memory."""
        return self in (Operation.PUT, Operation.GET, Operation.AMO_POST, Operation.AMO_FETCH)

    @property
    def forced(self) -> bool:
        """Whether this is an active message for which the user has chosen eager or rendezvous, by `protocol=`."""
        return self in (Operation.AM_SEND_EAGER, Operation.AM_SEND_EAGER_REPLY, Operation.AM_SEND_RNDV)


class Unfit(Exception):
    """A probe raises this to say why its protocol cannot serve. `why_protocol` shows the reason."""


@attrs.frozen
class Query:
    """The question that is put to every protocol: what would this operation cost, on this datatype, over these lanes?

    `reach` describes the peer's memory that the operation names, and is None if there is no key to any. `ask` gives the
    candidates for another query, so that a protocol can include the cost of a later step.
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
        """Whether the buffer is one run of host memory."""
        return self.datatype is memoryview

    @property
    def copy(self) -> Linear:
        """The cost of one copy of a payload in memory."""
        if issubclass(self.datatype, DeviceMemory):
            return self.datatype.copy_cost
        return Linear(0.0, 1 / self.settings.bcopy_bw)

    def reaching(self, types: LaneType, capability: Capability | None = None) -> list[int]:
        """Give the lanes of those types that can do that to the peer's memory, or raise `Unfit` if there is none."""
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
        """Give the candidates for a later step of this operation, assuming that the peer is set up as we are."""
        perf_type = PerfType.LATENCY if self.perf_type is PerfType.FAST_COMPLETION else self.perf_type
        return self.ask(attrs.evolve(self, operation=operation, reach=reach, perf_type=perf_type))


@attrs.frozen
class Candidate:
    """A protocol's offer to serve an operation, with its cost at each size.

    With no `threshold` it competes on cost. With one, it is barred below that size and *forced* from there on, which
    means that it shuts out every candidate of a lower `priority`. One that competes on cost is still forced from
    `forced_size`, if it has one.
    """

    protocol: SomeProtocol
    cost: Cost
    threshold: int | None = None
    priority: int = 0
    forced_size: int | None = None

    @property
    def forced_from(self) -> int | None:
        """The size from which the candidate is forced, by either field, or None if it never is."""
        start = self.forced_size if self.threshold is None else self.threshold
        return None if start == INF else start


Served = TypeVar("Served", contravariant=True)


class Protocol(abc.ABC, Generic[Served]):
    """One way to carry out an operation (`ucp_proto_t`). `Served` is the class of the transfers that it is given.

    Selection calls `probe` on the class, which makes an instance for each offer. That instance is shared by every link
    of one configuration, so it keeps nothing of any one transfer. A class that receives frames is an `Installs` too.
    """

    name: ClassVar[str]  # `UCX_PROTOS` matches this name, which for a built-in protocol is libucp's.
    operations: ClassVar[tuple[Operation, ...]]
    # These are the headers of the frames that it sends, and of their answers.
    headers: ClassVar[tuple[Header, ...]] = ()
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
