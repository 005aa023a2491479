"""The wireup message (`wireup.h`). A worker address follows it, perhaps one with no devices."""

import enum
from typing import Final

from pyucp.base.header import Header
from pyucp.proto.am_id import AmId

# `conn_sn` numbers the endpoints that one worker's user has made to the other. `destination_id` is 0 while unknown.
WIREUP = Header(AmId.WIREUP, "WIREUP", kind="B", error_mode="B", conn_sn="H", source_id="Q", destination_id="Q")

CONN_SN_COUNT: Final = 2**16  # after which the count wraps
NO_CONN_SN: Final = 0xFFFF  # sent for a link that has no number. Only a REQUEST with no destination is matched by it


class Kind(enum.IntEnum):
    PRE_REQUEST = 0
    REQUEST = 1  # asks for the peer's link id, and offers channels to pair with
    REPLY = 2
    ACK = 3  # the requester has paired its channels
    EP_CHECK = 4  # keepalive: answered only if the link has gone
    EP_REMOVED = 5
    REPLY_RECONFIG = 6  # a REPLY that wants an ACK
    EP_UNUSED = 64  # between pyucp peers only: this side has no more use for the link; see `release.py`


class ErrorMode(enum.IntEnum):
    """What the peer is told. libucp needs both sides to agree; pyucp reports a lost peer in either."""

    NONE = 0
    PEER = 1
    FAILOVER = 2
