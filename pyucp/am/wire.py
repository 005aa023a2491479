"""The frames of an active message (`ucp_am.h`). The user's header comes after the data, and ids after that.

    AM_SINGLE         word, data, user header
    AM_SINGLE_REPLY   word, data, user header, link id
    AM_FIRST          word, data, user header, message id, link id, total length
    AM_MIDDLE         offset, data, message id, link id
    RTS               the word as its first field, ..., key, user header

The word is 8 bytes: the handler's id, the flags, and the length of the user's header. The total length and the offsets
count data only. A link id is the receiver's own id for the link.
"""

from typing import Final

from pyucp.base.header import Header
from pyucp.proto.am_id import AmId

_WORD: Final = {"am_id": "H", "flags": "H", "header_length": "I"}

SINGLE = Header(AmId.AM_SINGLE, "AM_SINGLE", **_WORD)
SINGLE_REPLY = Header(AmId.AM_SINGLE_REPLY, "AM_SINGLE_REPLY", **_WORD)
SINGLE_REPLY_FOOTER = Header(AmId.AM_SINGLE_REPLY, "the footer of AM_SINGLE_REPLY", link_id="Q")
FIRST = Header(AmId.AM_FIRST, "AM_FIRST", **_WORD)
FIRST_FOOTER = Header(AmId.AM_FIRST, "the footer of AM_FIRST", message_id="Q", link_id="Q", total_length="Q")
MIDDLE = Header(AmId.AM_MIDDLE, "AM_MIDDLE", offset="Q")
MIDDLE_FOOTER = Header(AmId.AM_MIDDLE, "the footer of AM_MIDDLE", message_id="Q", link_id="Q")

REPLY_FLAG: Final = 1  # The sender wants the handler to be given an endpoint to reply on.
MAX_AM_ID: Final = 0xFFFF

HEADER_MARGIN: Final = 52
"""A user's header must leave this many bytes of a frame free. libucp reserves them for an RTS with an empty rkey."""
