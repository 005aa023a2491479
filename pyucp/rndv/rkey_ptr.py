"""The `rkey_ptr` scheme: the receiver maps the sender's buffer, and copies from it as from its own memory.

RTS(address, key) -->       <-- ATS
"""

from collections.abc import Iterator

from pyucp.base.errors import UcpError, Unreachable, Unsupported
from pyucp.proto.cost import access_cost, control_cost
from pyucp.proto.lane import LaneType
from pyucp.proto.protocol import Candidate, Operation, Protocol, Query
from pyucp.rndv.bulk import select_without
from pyucp.rndv.fetch import Fetch
from pyucp.rndv.schemes import require_contiguous, scheme_candidate


class CopyFromMapping(Protocol[Fetch]):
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

    def progress(self, fetch: Fetch) -> bool:
        if fetch.offset < fetch.length:
            assert fetch.key is not None
            lane = fetch.link.lanes[self.lane]
            try:
                source = lane.channel.map(fetch.rts.address, fetch.length, lane.config.key_in(fetch.key))
            except (Unreachable, Unsupported):
                return select_without(fetch, self.lane)
            except UcpError as error:
                fetch.link.fail(error)
                return True
            fetch.data[: fetch.length] = source
            fetch.offset = fetch.length
        return fetch.acknowledge()
