"""What get and put share: one side moves the data by itself, over one or more rails, and then says so."""

import abc
from typing import TypeVar

from pyucp.base.errors import UcpError, Unsupported
from pyucp.base.status import NO_RESOURCE, Status
from pyucp.proto.cost import Cost, access_cost, control_cost
from pyucp.proto.lane import Lane, LaneType
from pyucp.proto.protocol import Protocol, Query
from pyucp.proto.rails import Rails
from pyucp.proto.transfer import Transfer
from pyucp.rndv.schemes import require_contiguous
from pyucp.transports.base import Capability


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
