"""The one frame of a stream (`stream.h`). Order is the lane's; there is no offset, answer or end mark."""

from pyucp.base.header import Header
from pyucp.proto.am_id import AmId

STREAM_DATA = Header(AmId.STREAM_DATA, "STREAM_DATA", link_id="Q")
