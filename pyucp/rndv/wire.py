"""The five frames of a rendezvous (`rndv.h`).

Each side names its request by an id of its own. The RTS gives `send_id`, which the RTR and the ATS echo. The RTR gives
`receive_id`, which DATA and the ATP echo.
"""

import enum

from pyucp.base.header import Header
from pyucp.proto.am_id import AmId


class Opcode(enum.IntEnum):
    """The last field of an RTS, which says whether the message is a tagged or an active one."""

    TAG = 0
    AM = 1
    # Only pyucp workers use this one. It marks a tagged message that would have gone eagerly, had the receiver had room
    # for it. The receiver fetches such a message as soon as there is room, without waiting for a receive.
    TAG_HELD_BACK = 64


# RTS, ready to send, announces a message of `size` bytes. `word` is the tag, or an active message's id and flags.
# `link_id` is the receiver's id for the link on which it is to answer. If `address` is not 0, the receiver may read the
# sender's buffer there, and a packed rkey follows the header.
RTS = Header(AmId.RNDV_RTS, "RTS", word="Q", link_id="Q", send_id="Q", address="Q", size="Q", opcode="B")

# RTR, ready to receive, asks for `size` bytes of the message, starting at `offset`. If `address` is not 0, the sender
# may put them there, and a packed rkey follows the header. The sender may always answer with DATA frames.
RTR = Header(AmId.RNDV_RTR, "RTR", send_id="Q", receive_id="Q", address="Q", size="Q", offset="Q")

# DATA carries one fragment, after the header. `offset` counts from the start of the part that the RTR asked for.
DATA = Header(AmId.RNDV_DATA, "RNDV_DATA", receive_id="Q", offset="Q")

# ATS, ack to send, says that the receiver has read `size` bytes of the sender's buffer, or does not want them. The send
# completes when the sizes add up to its length, so an ATS that declines a message gives the whole length.
ATS = Header(AmId.RNDV_ATS, "ATS", send_id="Q", status="b", size="Q")

# Before libucp 1.12 an ATS had no size, and was about the whole message.
SHORT_ATS = Header(AmId.RNDV_ATS, "ATS", send_id="Q", status="b")

# ATP, ack to put, says that `size` bytes are in the receiver's buffer. The receive completes when the sizes add up to
# its length. As with the ATS, the short form is about the whole message.
ATP = Header(AmId.RNDV_ATP, "ATP", receive_id="Q", status="b", size="Q")
SHORT_ATP = Header(AmId.RNDV_ATP, "ATP", receive_id="Q", status="b")
