"""The receiver leaves the moving to the sender, which answers with data frames (`am.py`) or a put (`put.py`)."""

from collections.abc import Iterator, Sequence

from pyucp.config.syntax import INF
from pyucp.proto.cost import control_cost
from pyucp.proto.protocol import SCHEME_PRIORITY, Candidate, Operation, Protocol, Query, SomeProtocol
from pyucp.rndv.pipeline import Staged
from pyucp.rndv.receiver import RndvRecv
from pyucp.rndv.registration import (
    NOT_REGISTERED,
    expected_rkey_config,
    is_unchecked,
    register_buffer,
    registration_time,
    writable_lanes,
)
from pyucp.rndv.schemes import scheme_threshold
from pyucp.rndv.wire import RTR


class SendRtr(Protocol[RndvRecv]):
    """Sends the RTR. There is one for each way in which the sender might answer, but the sender chooses."""

    name = "rndv/rtr"
    operations = (Operation.RNDV_RECV,)

    def __init__(self, expected_answer: SomeProtocol, lanes: Sequence[int], unchecked: bool) -> None:
        self.expected_answer = expected_answer
        self.description = expected_answer.description
        self.carrier = expected_answer.carrier
        self._lanes = lanes
        self._unchecked = unchecked

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        overhead, lanes = query.profile.rtr, writable_lanes(query)
        unchecked = any(is_unchecked(query.lanes, lane) for lane in lanes)
        rtr = control_cost(query.lanes.am.device, overhead + registration_time(query), overhead)
        for answer in query.nested(Operation.RNDV_SEND, expected_rkey_config(query)):
            if isinstance(answer.protocol, Staged):
                continue  # it saves the sender's copies, and ours would still be one for each frame
            protocol, cost = cls(answer.protocol, lanes, unchecked), (rtr + answer.cost.mirrored()).within(1)
            threshold = INF if answer.threshold == INF else scheme_threshold(query, "am", "put_zcopy")
            yield Candidate(protocol, cost, threshold, SCHEME_PRIORITY)

    def progress(self, rndv: RndvRecv) -> bool:
        address, key = NOT_REGISTERED
        if self._lanes:
            address, key = register_buffer(rndv, rndv.data[: rndv.length], self._lanes, writable=True)
            rndv.open_to_puts, rndv.irrevocable = bool(address), bool(address) and self._unchecked
        # Only a pipeline asks for less than the whole message, and never of libucp 1.13: it aborts on a second RTR.
        rts = rndv.rts
        rtr = RTR.pack(rts.send_id, rndv.expect_frames(), address, rndv.length, rts.start)
        rndv.link.send_control(RTR.am_id, rtr + key)
        return True
