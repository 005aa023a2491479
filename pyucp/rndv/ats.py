"""The scheme for an empty message: there is nothing to fetch, so the receiver only says that it is done."""

from collections.abc import Iterator

from pyucp.proto.cost import control_cost
from pyucp.proto.protocol import SCHEME_PRIORITY, Candidate, Operation, Protocol, Query
from pyucp.rndv.receiver import RndvRecv


class SendAts(Protocol[RndvRecv]):
    """The receiver's protocol that answers the RTS of an empty message with an ATS."""

    name = "rndv/ats"
    description = "no data fetch"
    carrier = ""
    operations = (Operation.RNDV_RECV,)

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        yield Candidate(cls(), control_cost(query.lanes.am.device).within(0, 0), None, SCHEME_PRIORITY)

    def progress(self, rndv: RndvRecv) -> bool:
        return rndv.acknowledge()
