"""The `put_zcopy` scheme: the sender writes to the receiver's buffer, and then says that the data is there.

    RTS -->       <-- RTR(address, key)       == put ==>       ATP -->

On one lane that carries frames too, the ATP simply follows the put: that is "fenced". Otherwise every rail is flushed
first. There is one ATP however many rails there are, since libucp 1.13 ends its receive at the first.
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
        rndv.holds += status is INPROGRESS
        if not rndv.ticket and status is not NO_RESOURCE:
            rndv.ticket = rndv.link.sends.unfinished.add()
        return status

    def conclude(self, rndv: RndvSend) -> bool:
        link, lanes = rndv.link, self.rails.lanes
        while not self.fenced and rndv.flushes_posted < len(lanes):
            channel = link.lanes[lanes[rndv.flushes_posted]].channel
            status = channel.flush(partial(_on_flushed, rndv, len(lanes)))
            if status is NO_RESOURCE:
                return False
            rndv.flushes_posted += 1
            rndv.flushes_due += status is INPROGRESS
        if rndv.flushes_due:
            return True
        channel = link.lanes[lanes[0]].channel if self.fenced else link.am
        if channel.am_send(ATP.am_id, ATP.pack(rndv.receive_id, 0, rndv.length), b"", None) is NO_RESOURCE:
            return False
        link.sends.count()  # a flush that has passed already did not cover the ATP
        rndv.release()
        rndv.retire()
        return True


def _on_flushed(rndv: RndvSend, rails: int) -> None:
    rndv.flushes_due -= 1
    if not rndv.flushes_due and rndv.flushes_posted == rails:
        resume(rndv)
