"""The fence, which makes the target apply earlier one-sided operations before later ones (`ucp_worker_fence`).

A fence blocks no caller. It takes a place in the link's queue, and the operations behind it wait only as long as they
could overtake an earlier one. That depends on how the earlier one was carried out:

| Earlier operation      | It is known to be done                | Later operations that must wait for that      |
|------------------------|---------------------------------------|-----------------------------------------------|
| through a mapping      | as its call returns                   | none                                          |
| emulated put or atomic | when its answer comes (`in_order`)    | offloaded ones, since frames stay in order    |
| any other get          | when it has its data (`out_of_order`) | all                                           |
| a device's put         | after a flush of its lane             | all                                           |
"""

from collections import deque
from collections.abc import Sequence
from functools import partial

from pyucp.base.errors import UcpError
from pyucp.base.status import INPROGRESS, NO_RESOURCE
from pyucp.proto.ledger import Ledger
from pyucp.proto.link import Link, LinkPart


class Ordering(LinkPart):
    """The one-sided operations of a link that the target may not have applied yet, for a fence or a flush to wait on.

    A `Ledger` gives each such operation a numbered ticket, which stays open until the operation is known to be done.
    """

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
    """Order the link's earlier one-sided operations before its later ones. With none unfinished, there is no work."""
    ordering = link.part(Ordering)
    if link.pending or ordering.unflushed or ordering.in_order.open or ordering.out_of_order.open:
        link.enqueue(_Fence(link))


def may_offload(link: Link) -> bool:
    """Say whether an offloaded operation may start, which it may not while it could overtake fenced frames.

    If the answer is False, the link is asked to serve its queue again when those frames have been answered.
    """
    ordering = link.part(Ordering)
    if ordering.in_order.open and next(iter(ordering.in_order.open)) <= ordering.fenced:
        ordering.in_order.when_retired(link.on_room)
        return False
    return True


class _Fence:
    """A fence in a link's queue, which stays at the head for as long as a later operation could overtake."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._waiting = False

    def advance(self) -> bool:
        """Flush the lanes that have carried puts, and leave the queue once those flushes and all gets have ended."""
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
        """Do nothing, since a fence has no request to fail."""
