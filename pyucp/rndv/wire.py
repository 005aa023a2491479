"""The frames of a rendezvous (`rndv.h`). An id is always one that the frame's receiver gave out, or is to echo."""

import enum

from pyucp.base.header import Header
from pyucp.proto.am_id import AmId


class Opcode(enum.IntEnum):
    """Which family an RTS belongs to."""

    TAG = 0
    AM = 1
    TAG_HELD_BACK = 64  # Between pyucp workers: an eager message, to be fetched as soon as there is room for it.


# Ready to send. `word` is the family's own: a tag, or an active message's id and flags. A packed key follows
# if `address` is not 0.
RTS = Header(AmId.RNDV_RTS, "RTS", word="Q", link_id="Q", send_id="Q", address="Q", size="Q", opcode="B")

# Ready to receive `size` bytes from `offset`. Address 0 asks for DATA frames; otherwise a packed key follows.
RTR = Header(AmId.RNDV_RTR, "RTR", send_id="Q", receive_id="Q", address="Q", size="Q", offset="Q")

# Payload follows. `offset` counts from the start of the part that the RTR asked for.
DATA = Header(AmId.RNDV_DATA, "RNDV_DATA", receive_id="Q", offset="Q")

# Ack to send: the receiver is done with `size` bytes. libucp sums the sizes, so a refusal gives the whole size.
ATS = Header(AmId.RNDV_ATS, "ATS", send_id="Q", status="b", size="Q")

# Before 1.12 an ATS had no size, and was about the whole message.
SHORT_ATS = Header(AmId.RNDV_ATS, "ATS", send_id="Q", status="b")

# Ack to put: `size` bytes are in the receiver's buffer. The sizes add up, as those of an ATS do.
ATP = Header(AmId.RNDV_ATP, "ATP", receive_id="Q", status="b", size="Q")
SHORT_ATP = Header(AmId.RNDV_ATP, "ATP", receive_id="Q", status="b")
