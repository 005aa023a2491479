"""The `get_zcopy` scheme: the receiver reads the sender's buffer, and the sender does nothing.

RTS(address, key) -->       <== get ==       <-- ATS
"""

from collections.abc import Iterator
from functools import partial

from pyucp.base.status import INPROGRESS, Status
from pyucp.proto.lane import Lane
from pyucp.proto.protocol import Candidate, Operation, Query
from pyucp.rndv.bulk import Bulk, bulk_cost, bulk_rails, resume
from pyucp.rndv.fetch import Fetch
from pyucp.rndv.schemes import scheme_candidate
from pyucp.transports.base import Capability


class GetData(Bulk[Fetch]):
    name = "rndv/get/zcopy"
    description = "zero-copy read from remote"
    operations = (Operation.RNDV_RECV,)

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        rails = bulk_rails(query, Capability.GET_ZCOPY)
        yield scheme_candidate(query, cls(rails), bulk_cost(query, rails), "get_zcopy")

    def move(self, fetch: Fetch, lane: Lane, end: int) -> Status:
        assert fetch.key is not None
        view, address = fetch.data[fetch.offset : end], fetch.rts.address + fetch.offset
        status = lane.channel.get(view, address, lane.config.key_in(fetch.key), partial(_on_got, fetch))
        fetch.reading += status is INPROGRESS
        return status

    def conclude(self, fetch: Fetch) -> bool:
        return bool(fetch.reading) or fetch.acknowledge()


def _on_got(fetch: Fetch) -> None:
    fetch.reading -= 1
    if not fetch.reading and fetch.offset == fetch.length:
        resume(fetch)
