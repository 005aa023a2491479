"""The ids of UCP's frames (`ucp_types.h`).

A transport carries one beside each frame, and the receiver picks a handler by it. UCX calls every such frame an active
message, hence "am". They are not the user's active messages, which are only the four `AM_*` frames.
"""

import enum


class AmId(enum.IntEnum):
    """The id of each kind of frame. The gaps are ids that libucp has retired."""

    WIREUP = 1
    EAGER_ONLY = 2
    EAGER_FIRST = 3
    EAGER_MIDDLE = 4
    EAGER_SYNC_ONLY = 6
    EAGER_SYNC_FIRST = 7
    EAGER_SYNC_ACK = 8
    RNDV_RTS = 9
    RNDV_ATS = 10
    RNDV_RTR = 11
    RNDV_DATA = 12
    OFFLOAD_SYNC_ACK = 14
    STREAM_DATA = 15
    RNDV_ATP = 16
    PUT = 17
    GET_REQ = 18
    GET_REP = 19
    ATOMIC_REQ = 20
    ATOMIC_REP = 21
    CMPL = 22
    AM_SINGLE = 23
    AM_FIRST = 24
    AM_MIDDLE = 25
    AM_SINGLE_REPLY = 26
    # The rest are pyucp's own, and are never sent to libucp.
    PROTOCOLS = 28
    CREDIT_REQUEST = 29
    CREDIT_GRANT = 30
    PLUG_IN = 31
