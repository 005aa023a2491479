"""The `am` scheme: the receiver asks with an RTR, and the data comes in frames. It works on every transport."""

from collections.abc import Iterator

from pyucp.proto.protocol import Candidate, Operation, Query
from pyucp.proto.senders import Copying, MultiFragment
from pyucp.rndv.schemes import scheme_candidate
from pyucp.rndv.sender import RndvSend
from pyucp.rndv.wire import DATA


class _SendData(MultiFragment[RndvSend]):
    operations = (Operation.RNDV_SEND,)
    header_size = DATA.size
    expected = True

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        # The copy thresholds are about eager sends; a scheme answers to the scheme setting alone.
        for candidate in super().probe(query):
            yield scheme_candidate(query, candidate.protocol, candidate.cost * query.profile.data_frames, "am")

    def header(self, rndv: RndvSend) -> tuple[int, bytes]:
        return DATA.am_id, DATA.pack(rndv.receive_id, rndv.start + rndv.offset)


class SendDataBcopy(_SendData):
    name = "rndv/am/bcopy"
    description = "fragmented copy-in copy-out"
    copying = Copying.BCOPY


class SendDataZcopy(_SendData):
    name = "rndv/am/zcopy"
    description = "zero-copy"
    copying = Copying.ZCOPY
