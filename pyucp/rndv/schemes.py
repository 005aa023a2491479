"""What the schemes share in selection."""

import abc
from typing import TypeVar

from pyucp.base.errors import UcpError, Unsupported
from pyucp.base.status import NO_RESOURCE, Status
from pyucp.config.syntax import INF
from pyucp.proto.cost import Cost, access_cost, control_cost
from pyucp.proto.lane import Lane, LaneType
from pyucp.proto.protocol import SCHEME_PRIORITY, Candidate, Protocol, Query, SomeProtocol, Unfit
from pyucp.proto.rails import Rails
from pyucp.proto.transfer import Transfer
from pyucp.transports.base import Capability


def scheme_threshold(query: Query, *names: str) -> int | None:
    """`UCX_RNDV_SCHEME` forces nothing. It turns the other schemes off, and they still serve if they alone can."""
    return None if query.settings.rndv_scheme in ("auto", *names) else INF


def scheme_candidate(query: Query, protocol: SomeProtocol, cost: Cost, *names: str) -> Candidate:
    return Candidate(protocol, cost, scheme_threshold(query, *names), SCHEME_PRIORITY)


def require_contiguous(query: Query) -> None:
    if not query.contiguous:
        raise Unfit("the buffer is not contiguous")


def bulk_rails(query: Query, capability: Capability) -> Rails:
    require_contiguous(query)
    lanes, settings = query.reaching(LaneType.RMA_BW, capability), query.settings
    return Rails.choose(query, lanes, settings.max_rndv_rails, min_chunk=settings.min_rndv_chunk_size)


def bulk_cost(query: Query, rails: Rails) -> Cost:
    return access_cost(rails.device) + control_cost(query.lanes.am.device, query.profile.ack)


def select_without(transfer: Transfer, lane: int) -> bool:
    """The system forbids access on that lane. Select again without it, for this transfer and for later ones."""
    transfer.link.refuse_lane(lane)
    transfer.select()
    return transfer.advance()


def resume(transfer: Transfer) -> None:
    """Go on with a transfer that left its queue to wait for a completion."""
    if not transfer.advance():
        transfer.link.answers.append(transfer)


Served = TypeVar("Served", bound=Transfer)


class Bulk(Protocol[Served]):
    def __init__(self, rails: Rails) -> None:
        self.rails = rails
        self.carrier = str(rails)

    @abc.abstractmethod
    def move(self, transfer: Served, lane: Lane, end: int) -> Status:
        """Start on the bytes from `transfer.offset` to `end`."""

    @abc.abstractmethod
    def conclude(self, transfer: Served) -> bool:
        """Every byte is on its way. Answers as `progress` does."""

    def progress(self, transfer: Served) -> bool:
        link = transfer.link
        while transfer.offset < transfer.length:
            rail, end = self.rails.cut(transfer.offset, transfer.length)
            try:
                if self.move(transfer, link.lanes[rail.lane], end) is NO_RESOURCE:
                    return False
            except UcpError as error:
                if isinstance(error, Unsupported) and not transfer.offset:
                    return select_without(transfer, rail.lane)
                link.fail(error)
                return True
            transfer.offset = end
        return self.conclude(transfer)
