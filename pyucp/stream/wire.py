"""The one frame of a stream (`stream.h`), which has the receiver's id for the link and then the bytes.

The lane keeps frames in order, so there is no offset. There is no acknowledgement and no end mark either.
"""

from pyucp.base.header import Header
from pyucp.proto.am_id import AmId

STREAM_DATA = Header(AmId.STREAM_DATA, "STREAM_DATA", link_id="Q")
