"""The fence: it orders one-sided operations across lanes, and makes nobody wait but the operations behind it.

| Earlier operation      | Is certain to be done                 | Who must wait for that                   |
|------------------------|---------------------------------------|------------------------------------------|
| through a mapping      | as its call returns                   | nobody                                   |
| emulated put or atomic | when its answer comes (`in_order`)    | offloaded ones; frames follow it anyway  |
| any other get          | when it has its data (`out_of_order`) | all                                      |
| a device's put         | after a flush of its lane             | all                                      |
"""

from functools import partial

from pyucp.base.errors import UcpError
from pyucp.base.status import INPROGRESS, NO_RESOURCE
from pyucp.proto.link import Link


def fence(link: Link) -> None:
    if link.pending or link.unflushed or link.in_order.open or link.out_of_order.open:
        link.enqueue(_Fence(link))


def may_bypass_frames(link: Link) -> bool:
    """Whether an offloaded operation may start. If not, the link advances its queue once it may."""
    if link.in_order.open and next(iter(link.in_order.open)) <= link.fenced:
        link.in_order.when_settled(link.on_room)
        return False
    return True


class _Fence:
    """Stands at the head of the link's queue for as long as what follows could overtake what went before."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._waiting = False

    def advance(self) -> bool:
        link, ledger = self._link, self._link.out_of_order
        for lane in sorted(link.unflushed):
            settle = partial(ledger.settle, ledger.add())
            status = link.lanes[lane].channel.flush(settle)
            if status is not INPROGRESS:
                settle()
            if status is NO_RESOURCE:
                return False
            link.unflushed.remove(lane)
        if ledger.open:
            if not self._waiting:
                self._waiting = True
                ledger.when_settled(link.on_room)
            return False
        link.fenced = next(reversed(link.in_order.open), 0)
        link.operations.pop(self, None)
        return True

    def abort(self, error: UcpError) -> None:
        pass
