"""The frames of flow control. Only pyucp workers exchange them. A link id is the one that the frame's receiver gave."""

import enum

from pyucp.base.errors import ProtocolError
from pyucp.base.header import Header
from pyucp.proto.am_id import AmId


class Family(enum.IntEnum):
    """Each family has credit of its own, so that unread data of one kind does not use up the room of another."""

    TAG = 0
    AM = 1
    STREAM = 2


# `wanted` is the cost of the send that is blocked, or 0 if the sender is only running low. If `rts` is 1, the sender
# can also use credit that is good only for RTS frames.
CREDIT_REQUEST = Header(AmId.CREDIT_REQUEST, "CREDIT_REQUEST", link_id="Q", family="B", wanted="Q", rts="B")

# The sender may spend `size` bytes, counted from its request. If `eager` is 0, it may spend them only on RTS frames.
# A size of 0 changes nothing. It says that the receiver's program is still taking what was sent before.
CREDIT_GRANT = Header(AmId.CREDIT_GRANT, "CREDIT_GRANT", link_id="Q", family="B", size="Q", eager="B")


def checked_family(code: int) -> Family:
    try:
        return Family(code)
    except ValueError:
        raise ProtocolError(f"a credit frame names family {code}, which does not exist") from None
