"""What a protocol is: something that says what it would cost, and sends the next piece."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Final

import attrs

from pyucp.base.linear import Linear
from pyucp.base.settings import Settings
from pyucp.proto.cost import Cost
from pyucp.proto.lane import LinkConfig

if TYPE_CHECKING:
    from pyucp.proto.transfer import Transfer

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


@attrs.frozen
class Query:
    """The question put to every protocol: this operation, on this datatype, over these lanes."""

    operation: Operation
    datatype: type
    lanes: LinkConfig
    settings: Settings
    ask: Callable[[Query], Sequence[Candidate]]

    @property
    def contiguous(self) -> bool:
        return self.datatype is memoryview

    @property
    def copy(self) -> Linear:
        """The cost of one copy of a payload in memory."""
        return Linear(0.0, 1 / self.settings.bcopy_bw)

    def nested(self, operation: Operation) -> Sequence[Candidate]:
        """The candidates for a later step of this operation, taking the peer to be set up as we are."""
        return self.ask(attrs.evolve(self, operation=operation))


@attrs.frozen
class Candidate:
    """A protocol's offer. `threshold` is None to compete on cost; else the size from which it is forced."""

    protocol: Protocol
    cost: Cost
    threshold: int | None = None
    priority: int = 0


class Protocol(abc.ABC):
    """One way to carry out an operation. An instance is shared by every link of one configuration."""

    name: ClassVar[str]  # libucp's, as `UCX_PROTOS` matches it
    operations: ClassVar[tuple[Operation, ...]]
    description: str  # libucp's, as `UCX_PROTO_INFO` prints it
    inline_size = -1  # up to this size it sends one copied frame and is done, so `Link.send_inline` may stand in

    @classmethod
    @abc.abstractmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        """The offers for one of `operations`; none if the lanes or the datatype do not suit."""

    @abc.abstractmethod
    def progress(self, transfer: Any) -> bool:
        """Hand the link as much as it takes. False if blocked: it is then called again when that may have changed."""

    def stage(self, transfer: Transfer) -> str:
        """What a transfer that has been handed over in full still waits for."""
        return f"{self.description}; waiting for the transport to send it"
