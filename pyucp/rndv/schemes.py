"""What the rendezvous schemes share: how they enter selection, and the loop that moves data by gets or puts.

A scheme is an ordinary protocol, for the operation RNDV_RECV or RNDV_SEND. As in libucp (`ucp_proto_rndv_bulk_*`), a
bulk scheme spreads the data over rails, which are lanes used side by side, and then sends an acknowledgement.
"""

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
    """Give None if `UCX_RNDV_SCHEME` is auto or one of `names`, so that the scheme competes on cost, and else `INF`.

    A threshold of `INF` makes a scheme a last resort. It still serves where no other can, since an RTS must be
    answered.
    """
    return None if query.settings.rndv_scheme in ("auto", *names) else INF


def scheme_candidate(query: Query, protocol: SomeProtocol, cost: Cost, *names: str) -> Candidate:
    """Make the candidate of a scheme that `UCX_RNDV_SCHEME` knows by any of `names`."""
    return Candidate(protocol, cost, scheme_threshold(query, *names), SCHEME_PRIORITY)


def require_contiguous(query: Query) -> None:
    """Take a scheme out of selection unless the buffer is one run of host memory."""
    if not query.contiguous:
        raise Unfit("the buffer is not contiguous")


def bulk_rails(query: Query, capability: Capability) -> Rails:
    """Choose the rails for a get or a put among the lanes that the peer's rkey opens, or raise `Unfit`."""
    require_contiguous(query)
    lanes, settings = query.reaching(LaneType.RMA_BW, capability), query.settings
    return Rails.choose(query, lanes, settings.max_rndv_rails, min_chunk=settings.min_rndv_chunk_size)


def bulk_cost(query: Query, rails: Rails) -> Cost:
    """Give the cost of moving the data over `rails` and then sending the ATS or the ATP."""
    return access_cost(rails.device) + control_cost(query.lanes.am.device, query.profile.ack)


def select_without(transfer: Transfer, lane: int) -> bool:
    """Choose another scheme and go on with it, because the system has forbidden access to the peer through `lane`.

    A container that forbids cma is the usual cause. The link remembers, so later transfers do not try the lane again.
    """
    transfer.link.refuse_lane(lane)
    transfer.select()
    return transfer.advance()


def resume(transfer: Transfer) -> None:
    """Go on with a transfer that has waited for its gets or flushes, and queue it again if the lane has no room."""
    if not transfer.advance():
        transfer.link.answers.append(transfer)


Served = TypeVar("Served", bound=Transfer)


class Bulk(Protocol[Served]):
    """The base of the get and put schemes, in which one side moves all the data and then tells the other side."""

    def __init__(self, rails: Rails) -> None:
        self.rails = rails
        self.carrier = str(rails)

    @abc.abstractmethod
    def move(self, transfer: Served, lane: Lane, end: int) -> Status:
        """Start a get or a put of the bytes from `transfer.offset` to `end`, and give the lane's status."""

    @abc.abstractmethod
    def conclude(self, transfer: Served) -> bool:
        """Send the ATS or the ATP, or arrange to, now that every byte has been started on. Answer False if blocked."""

    def progress(self, transfer: Served) -> bool:
        """Hand the rails one piece after another, and then conclude. Answer False if a lane has no room."""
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
