"""The `am` scheme: the receiver asks with an RTR, and the data comes in frames. It works on every transport."""

from collections.abc import Iterator
from typing import Final

import attrs

from pyucp.base.syntax import INF
from pyucp.proto.cost import control_cost
from pyucp.proto.protocol import SCHEME_PRIORITY, Candidate, Operation, Protocol, Query
from pyucp.proto.senders import Copying, MultiFragment
from pyucp.rndv.fetch import Fetch
from pyucp.rndv.offer import Delivery
from pyucp.rndv.wire import DATA, RTR

_RTR_OVERHEAD: Final = 40e-9


class AskForData(Protocol):
    """Sends the RTR. There is one for each way in which the sender might answer."""

    name = "rndv/rtr"
    operations = (Operation.RNDV_RECV,)

    def __init__(self, expected_answer: Protocol) -> None:
        self.description = expected_answer.description

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        rtr = control_cost(query.lanes.am.device, _RTR_OVERHEAD, _RTR_OVERHEAD)
        for answer in query.nested(Operation.RNDV_SEND):
            cost = (rtr + answer.cost.mirrored()).within(1)
            yield Candidate(cls(answer.protocol), cost, INF if answer.threshold == INF else None, SCHEME_PRIORITY)

    def progress(self, fetch: Fetch) -> bool:
        # One RTR for the whole message: libucp 1.13 aborts on a second.
        fetch.link.send_control(
            RTR.am_id, RTR.pack(fetch.announcement.send_id, fetch.expect_frames(), 0, fetch.length, 0)
        )
        return True


class _SendData(MultiFragment):
    operations = (Operation.RNDV_SEND,)
    header_size = DATA.size
    expected = True

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        # The copy thresholds are about eager sends; a scheme answers to the scheme setting alone.
        for candidate in super().probe(query):
            yield attrs.evolve(candidate, threshold=None, priority=SCHEME_PRIORITY)

    def header(self, delivery: Delivery) -> tuple[int, bytes]:
        return DATA.am_id, DATA.pack(delivery.receive_id, delivery.offset)


class SendDataBcopy(_SendData):
    name = "rndv/am/bcopy"
    description = "fragmented copy-in copy-out"
    copying = Copying.BCOPY


class SendDataZcopy(_SendData):
    name = "rndv/am/zcopy"
    description = "zero-copy"
    copying = Copying.ZCOPY
