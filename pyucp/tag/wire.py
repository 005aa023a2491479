"""The frames of an eager tagged message (`eager.h`). A payload follows every header but that of the ack.

Only the sync frames name their sender, because only they need an answer. No fragment is marked as the last: a message
is whole when its bytes add up.
"""

from pyucp.base.header import Header
from pyucp.proto.am_id import AmId

EAGER_ONLY = Header(AmId.EAGER_ONLY, "EAGER_ONLY", tag="Q")

# A first fragment may hold the whole message. Later ones carry `message_id` in place of the tag.
EAGER_FIRST = Header(AmId.EAGER_FIRST, "EAGER_FIRST", tag="Q", total_length="Q", message_id="Q")
EAGER_MIDDLE = Header(AmId.EAGER_MIDDLE, "EAGER_MIDDLE", message_id="Q", offset="Q")

# `link_id` is the receiver's own id for the link on which to send the ack.
SYNC_ONLY = Header(AmId.EAGER_SYNC_ONLY, "EAGER_SYNC_ONLY", tag="Q", link_id="Q", send_id="Q")
SYNC_FIRST = Header(
    AmId.EAGER_SYNC_FIRST, "EAGER_SYNC_FIRST", tag="Q", total_length="Q", message_id="Q", link_id="Q", send_id="Q"
)
SYNC_ACK = Header(AmId.EAGER_SYNC_ACK, "EAGER_SYNC_ACK", send_id="Q", status="b")
