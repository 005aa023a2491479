"""The header of a wireup message (`wireup.h`). The sender's worker address follows it, perhaps with no devices."""

import enum
from typing import Final

from pyucp.base.header import Header
from pyucp.proto.am_id import AmId

# `conn_sn` numbers the endpoints that one worker's user has made to the other; see `matching.py`. The two ids are the
# sender's and the receiver's for the link. `destination_id` is 0 until the sender has learnt it.
WIREUP = Header(AmId.WIREUP, "WIREUP", kind="B", error_mode="B", conn_sn="H", source_id="Q", destination_id="Q")

CONN_SN_COUNT: Final = 2**16  # `conn_sn` wraps after so many endpoints.

# A link that has no number sends this `conn_sn`. It cannot be mistaken for a real one, because the receiver looks up a
# `conn_sn` only in a REQUEST that has no destination, and such a link sends none.
NO_CONN_SN: Final = 0xFFFF

ENDPOINT_CLOSED: Final = 1  # As the client id in an EP_UNUSED, this says that the sender has closed its endpoint.


class Kind(enum.IntEnum):
    """The type of a wireup message."""

    PRE_REQUEST = 0  # A server asks its client to send a REQUEST.
    REQUEST = 1  # The sender asks for the peer's link id, and offers channels to pair with.
    REPLY = 2  # The sender gives its link id, and the channels that it has paired.
    ACK = 3  # The sender of the REQUEST has paired its channels too.
    EP_CHECK = 4  # This is a keepalive, which is answered only if the link has gone.
    EP_REMOVED = 5  # The sender's end of the link has gone.
    REPLY_RECONFIG = 6  # This is a REPLY that always wants an ACK. Only libucp sends it.
    EP_UNUSED = 64  # The sender has no more use for the link. Only pyucp peers send it; see `release.py`.


class ErrorMode(enum.IntEnum):
    """An endpoint's error handling mode (`ucp_err_handling_mode_t`), as it is told to the peer.

    libucp needs both sides of a link to have the same mode. pyucp reports a lost peer in every mode.
    """

    NONE = 0
    PEER = 1
    FAILOVER = 2
