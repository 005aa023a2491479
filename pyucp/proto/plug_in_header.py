"""The headers of the frames that a plug-in protocol defines, and of the frame by which peers agree on protocols."""

import functools
import struct
import zlib

from pyucp.base.header import Header
from pyucp.proto.am_id import AmId

# Every frame of a plug-in protocol starts like this. The rest of its header follows.
PLUG_IN = Header(AmId.PLUG_IN, "PLUG_IN", code="I")

# A u32 follows for each plug-in protocol that the sender has. A reply lists those that both sides have.
PROTOCOLS = Header(AmId.PROTOCOLS, "PROTOCOLS", link_id="Q", is_reply="B")


class PlugInHeader(Header):
    """The header of a frame of your own: its name, and its little-endian fields, each given as a `struct` code.

    A transport has only 32 frame ids, so all such frames share one. `pack` puts a code before the fields, and `parse`
    skips it. The code is a checksum of the name and the fields, so nobody has to hand out numbers.
    """

    def __init__(self, name: str, /, **fields: str) -> None:
        super().__init__(AmId.PLUG_IN, name, **fields)
        self.codes = dict(fields)
        self.code = zlib.crc32(repr((name, self.codes)).encode())
        layout = "".join(fields.values())
        self.size += PLUG_IN.size
        self.pack = functools.partial(struct.Struct(f"<I{layout}").pack, self.code)
        self.unpack_from = struct.Struct(f"<{PLUG_IN.size}x{layout}").unpack_from
