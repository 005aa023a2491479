"""The `am` scheme, in which the sender answers an RTR with DATA frames (`rndv_am.c`).

    sender  --- RTS ----------------->  receiver
            <-- RTR ------------------  (`rtr.py`)
            --- DATA, DATA, ... ----->

The name is that of the transport's active messages, which we call frames, and not of the user's. The scheme needs no
registration, so it works on every transport and with every datatype. No acknowledgement follows: the receiver counts
the bytes, and the send completes when the lanes have finished with the last frame.
"""

from collections.abc import Iterator

from pyucp.proto.protocol import Candidate, Operation, Query
from pyucp.proto.senders import Copying, MultiFragment
from pyucp.rndv.schemes import scheme_candidate
from pyucp.rndv.sender import RndvSend
from pyucp.rndv.wire import DATA


class _SendData(MultiFragment[RndvSend]):
    """The sender's protocol that cuts the data into DATA frames. `MultiFragment` has the loop."""

    operations = (Operation.RNDV_SEND,)
    header_size = DATA.size
    expected = True

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        # The bcopy and zcopy thresholds are for eager sends, so that of `UCX_RNDV_SCHEME` replaces them.
        for candidate in super().probe(query):
            yield scheme_candidate(query, candidate.protocol, candidate.cost * query.profile.data_frames, "am")

    def header(self, rndv: RndvSend) -> tuple[int, bytes]:
        return DATA.am_id, DATA.pack(rndv.receive_id, rndv.start + rndv.offset)


class SendDataBcopy(_SendData):
    """Sends DATA frames whose payload the transport copies into its own buffer."""

    name = "rndv/am/bcopy"
    description = "fragmented copy-in copy-out"
    copying = Copying.BCOPY


class SendDataZcopy(_SendData):
    """Sends DATA frames whose payload the transport borrows from the user's buffer."""

    name = "rndv/am/zcopy"
    description = "zero-copy"
    copying = Copying.ZCOPY
