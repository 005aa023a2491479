"""The fence: it orders one-sided operations across lanes, and makes nobody wait but the operations behind it.

| Earlier operation      | Is certain to be done                 | Who must wait for that                   |
|------------------------|---------------------------------------|------------------------------------------|
| through a mapping      | as its call returns                   | nobody                                   |
| emulated put or atomic | when its answer comes (`in_order`)    | offloaded ones; frames follow it anyway  |
| any other get          | when it has its data (`out_of_order`) | all                                      |
| a device's put         | after a flush of its lane             | all                                      |
"""

from collections import deque
from collections.abc import Sequence
from functools import partial

from pyucp.base.errors import UcpError
from pyucp.base.status import INPROGRESS, NO_RESOURCE
from pyucp.proto.ledger import Ledger
from pyucp.proto.link import Link, LinkPart


class Ordering(LinkPart):
    """The one-sided operations of a link that the peer may not have applied yet, as a fence and a flush need them."""

    __slots__ = ("completions_due", "fenced", "in_order", "out_of_order", "unflushed")

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.in_order = Ledger()  # The target applies these emulated puts and atomics in the order sent.
        self.out_of_order = Ledger()  # A later operation could overtake these, unless a fence stands between.
        self.completions_due: deque[int] = deque()  # A CMPL names no operation, so it retires the oldest of these.
        self.fenced = 0  # A fence has put the tickets of `in_order` up to this one before all later operations.
        self.unflushed: set[int] = set()  # These lanes have carried puts that no fence has confirmed.

    def ledgers(self) -> Sequence[Ledger]:
        return self.in_order, self.out_of_order

    def has_unconfirmed_writes(self) -> bool:
        return bool(self.in_order.open or self.unflushed)

    def why_dropped(self) -> str | None:
        if not (self.in_order.open or self.out_of_order.open):
            return None
        return "a peer does that when a put, get or atomic falls outside its mapped memory or the access that it allows"


def fence(link: Link) -> None:
    ordering = link.part(Ordering)
    if link.pending or ordering.unflushed or ordering.in_order.open or ordering.out_of_order.open:
        link.enqueue(_Fence(link))


def may_bypass_frames(link: Link) -> bool:
    """Whether an offloaded operation may start. If not, the link advances its queue once it may."""
    ordering = link.part(Ordering)
    if ordering.in_order.open and next(iter(ordering.in_order.open)) <= ordering.fenced:
        ordering.in_order.when_retired(link.on_room)
        return False
    return True


class _Fence:
    """Stands at the head of the link's queue for as long as what follows could overtake what went before."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._waiting = False

    def advance(self) -> bool:
        link, ordering = self._link, self._link.part(Ordering)
        ledger = ordering.out_of_order
        for lane in sorted(ordering.unflushed):
            retire = partial(ledger.retire, ledger.add())
            status = link.lanes[lane].channel.flush(retire)
            if status is not INPROGRESS:
                retire()
            if status is NO_RESOURCE:
                return False
            ordering.unflushed.remove(lane)
        if ledger.open:
            if not self._waiting:
                self._waiting = True
                ledger.when_retired(link.on_room)
            return False
        ordering.fenced = next(reversed(ordering.in_order.open), 0)
        link.operations.pop(self, None)
        return True

    def abort(self, error: UcpError) -> None:
        pass
