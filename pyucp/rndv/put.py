"""The `put_zcopy` scheme, in which the sender writes to the receiver's buffer (`rndv_put.c`).

    sender  --- RTS ----------------->  receiver
            <-- RTR(address, rkey) ---  (`rtr.py`)
            =========== put =========>
            --- ATP ----------------->

This is the usual scheme over tcp. The ATP completes the receive, so it must not overtake the data. If there is one rail
and that rail carries frames too, as with tcp, the ATP simply follows the put on it, which libucp calls "fenced".
Otherwise every rail is flushed first. There is one ATP however many rails there are, since libucp 1.13 ends its receive
at the first.
"""

from collections.abc import Iterator
from functools import partial

from pyucp.base.status import INPROGRESS, NO_RESOURCE, Status
from pyucp.proto.lane import Lane
from pyucp.proto.protocol import Candidate, Operation, Query
from pyucp.proto.rails import Rails
from pyucp.rndv.schemes import Bulk, bulk_cost, bulk_rails, resume, scheme_candidate
from pyucp.rndv.sender import RndvSend
from pyucp.rndv.wire import ATP
from pyucp.transports.base import Capability


class PutData(Bulk[RndvSend]):
    """The sender's protocol that answers an RTR with puts and an ATP.

    The request ends when the ATP has been handed over and the lanes have finished with the buffer. No answer is due.
    """

    name = "rndv/put/zcopy"
    operations = (Operation.RNDV_SEND,)

    def __init__(self, rails: Rails) -> None:
        super().__init__(rails)
        self.fenced = len(rails.rails) == 1 and rails.rails[0].config.can(Capability.AM_BCOPY)
        self.description = f"zero-copy {'fenced' if self.fenced else 'flushed'} write to remote"

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        rails = bulk_rails(query, Capability.PUT_ZCOPY)
        yield scheme_candidate(query, cls(rails), bulk_cost(query, rails), "put_zcopy")

    def move(self, rndv: RndvSend, lane: Lane, end: int) -> Status:
        assert rndv.key is not None
        payload, address = rndv.data[rndv.offset : end], rndv.address + rndv.offset
        status = lane.channel.put(payload, address, lane.config.key_in(rndv.key), rndv.release)
        if status is INPROGRESS:
            rndv.holds += 1  # The lane has borrowed the buffer, and calls `release` when it has finished with it.
        if not rndv.ticket and status is not NO_RESOURCE:
            rndv.ticket = rndv.link.sends.unfinished.add()
        return status

    def conclude(self, rndv: RndvSend) -> bool:
        """Flush the rails unless the put is fenced, and send the ATP once those flushes have completed."""
        link, lanes = rndv.link, self.rails.lanes
        while not self.fenced and rndv.flushes_posted < len(lanes):
            channel = link.lanes[lanes[rndv.flushes_posted]].channel
            status = channel.flush(partial(_on_flushed, rndv, len(lanes)))
            if status is NO_RESOURCE:
                return False
            rndv.flushes_posted += 1
            if status is INPROGRESS:
                rndv.flushes_due += 1
        if rndv.flushes_due:
            return True  # The request leaves its queue, and `_on_flushed` resumes it.
        channel = link.lanes[lanes[0]].channel if self.fenced else link.am
        if channel.am_send(ATP.am_id, ATP.pack(rndv.receive_id, 0, rndv.length), b"", None) is NO_RESOURCE:
            return False
        link.sends.count()  # An earlier flush of the link has not covered the ATP.
        rndv.release()
        rndv.retire()
        return True


def _on_flushed(rndv: RndvSend, rails: int) -> None:
    """Count a rail's flush that has completed, and go on to the ATP if it was the last one."""
    rndv.flushes_due -= 1
    if not rndv.flushes_due and rndv.flushes_posted == rails:
        resume(rndv)
