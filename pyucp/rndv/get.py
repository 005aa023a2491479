"""The `get_zcopy` scheme, in which the receiver reads the sender's buffer (`rndv_get.c`).

    sender  --- RTS(address, rkey) -->  receiver
            <========== get ==========
            <-- ATS ------------------

This is the usual scheme over cma and over RDMA. The data moves even while the sender makes no progress, but the send
completes only when the sender has handled the ATS.
"""

from collections.abc import Iterator
from functools import partial

from pyucp.base.status import INPROGRESS, Status
from pyucp.proto.lane import Lane
from pyucp.proto.protocol import Candidate, Operation, Query
from pyucp.rndv.receiver import RndvRecv
from pyucp.rndv.schemes import Bulk, bulk_cost, bulk_rails, resume, scheme_candidate
from pyucp.transports.base import Capability


class GetData(Bulk[RndvRecv]):
    """The receiver's protocol that reads the message with gets, and sends the ATS when all of them have completed."""

    name = "rndv/get/zcopy"
    description = "zero-copy read from remote"
    operations = (Operation.RNDV_RECV,)

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        rails = bulk_rails(query, Capability.GET_ZCOPY)
        yield scheme_candidate(query, cls(rails), bulk_cost(query, rails), "get_zcopy")

    def move(self, rndv: RndvRecv, lane: Lane, end: int) -> Status:
        assert rndv.key is not None
        view, address = rndv.data[rndv.offset : end], rndv.rts.address + rndv.offset
        status = lane.channel.get(view, address, lane.config.key_in(rndv.key), partial(_on_got, rndv))
        if status is INPROGRESS:
            rndv.gets_due += 1
        return status

    def conclude(self, rndv: RndvRecv) -> bool:
        """Send the ATS, unless some gets are unfinished. The last of those will resume the request."""
        return bool(rndv.gets_due) or rndv.acknowledge()


def _on_got(rndv: RndvRecv) -> None:
    """Count a get that has completed, and go on to the ATS if it was the last one of the message."""
    rndv.gets_due -= 1
    if not rndv.gets_due and rndv.offset == rndv.length:
        resume(rndv)
