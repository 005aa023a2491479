"""The `rkey_ptr` scheme, in which the receiver maps the sender's buffer and copies from it (`rndv_rkey_ptr.c`).

    sender  --- RTS(address, rkey) -->  receiver
                                        maps the buffer, and copies
            <-- ATS ------------------

It needs a lane that can both register any memory and map it. Of the real transports only `self` can, since posix maps
only memory that it has allocated.
"""

from collections.abc import Iterator

from pyucp.base.errors import UcpError, Unreachable, Unsupported
from pyucp.proto.cost import access_cost, control_cost
from pyucp.proto.lane import LaneType
from pyucp.proto.protocol import Candidate, Operation, Protocol, Query
from pyucp.rndv.receiver import RndvRecv
from pyucp.rndv.schemes import require_contiguous, scheme_candidate, select_without


class CopyFromMapping(Protocol[RndvRecv]):
    """The receiver's protocol that copies the whole message from a mapping, and sends the ATS."""

    name = "rndv/rkey_ptr"
    description = "copy from mapped remote memory"
    operations = (Operation.RNDV_RECV,)

    def __init__(self, lane: int, carrier: str) -> None:
        self.lane = lane
        self.carrier = carrier

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        require_contiguous(query)
        lane = query.reaching(LaneType.RKEY_PTR)[0]
        device = query.lanes.lanes[lane].device
        cost = access_cost(device, query.profile.mapping) + control_cost(query.lanes.am.device)
        yield scheme_candidate(query, cls(lane, str(device)), cost, "rkey_ptr")

    def progress(self, rndv: RndvRecv) -> bool:
        """Map and copy the message, and send the ATS. If the buffer cannot be mapped, choose another scheme."""
        if rndv.offset < rndv.length:  # Otherwise an earlier call has made the copy, and found no room for the ATS.
            assert rndv.key is not None
            lane = rndv.link.lanes[self.lane]
            try:
                source = lane.channel.map(rndv.rts.address, rndv.length, lane.config.key_in(rndv.key))
            except (Unreachable, Unsupported):
                return select_without(rndv, self.lane)
            except UcpError as error:
                rndv.link.fail(error)
                return True
            rndv.data[: rndv.length] = source
            rndv.offset = rndv.length
        return rndv.acknowledge()
