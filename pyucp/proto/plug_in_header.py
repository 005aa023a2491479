"""The headers of the frames that a plug-in protocol defines, and of the frame by which peers agree on protocols."""

import functools
import re
import struct
import zlib
from collections.abc import Iterable
from typing import Final

from pyucp.base.errors import InvalidParam
from pyucp.base.header import Header
from pyucp.proto.am_id import AmId
from pyucp.proto.protocol import SomeProtocol
from pyucp.transports.base import MAX_HEADER_SIZE

# Every frame of a plug-in protocol starts like this. The rest of its header follows.
PLUG_IN = Header(AmId.PLUG_IN, "PLUG_IN", code="I")

# A u32 follows for each plug-in protocol that the sender has. A reply lists those that both sides have.
PROTOCOLS = Header(AmId.PROTOCOLS, "PROTOCOLS", link_id="Q", is_reply="B")

_NAME: Final = re.compile(r"[A-Z][A-Z0-9_]{0,31}")
_ONE_VALUE: Final = re.compile(r"[bBhHiIqQ?efd]|[1-9][0-9]?s")
# Traces and fault triggers already give these names a meaning.
_TAKEN: Final = frozenset({*AmId.__members__, "RTS", "RTR", "ATS", "ATP", "FRAGMENT", "ANY"})


class PlugInHeader(Header):
    """The header of a frame of your own: its name, and its little-endian fields, each given as a `struct` code.

    A transport has only 32 frame ids, so all such frames share one. `pack` puts a code before the fields, and `parse`
    skips it. The code is a checksum of the name and the fields, so nobody has to hand out numbers.
    """

    def __init__(self, name: str, /, **fields: str) -> None:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InvalidParam(f"a frame's name is up to 32 capitals, digits and underscores, not {name!r}")
        if name in _TAKEN:
            raise InvalidParam(f"a frame of your own needs a name of its own; {name} is pyucp's")
        for field, code in fields.items():
            if not isinstance(code, str) or not _ONE_VALUE.fullmatch(code):
                raise InvalidParam(f"{field} of {name} needs the struct code of one value, such as 'Q', not {code!r}")
        super().__init__(AmId.PLUG_IN, name, **fields)
        self.size += PLUG_IN.size
        if self.size > MAX_HEADER_SIZE:
            raise InvalidParam(f"{name} has {self.size} bytes with its code, and a header may have {MAX_HEADER_SIZE}")
        self.layout = " ".join(f"{field}:{code}" for field, code in fields.items())  # A trace records this.
        self.code = zlib.crc32(f"{name} {self.layout}".encode())
        codes = "".join(fields.values())
        self.pack = functools.partial(struct.Struct(f"<I{codes}").pack, self.code)
        self.unpack_from = struct.Struct(f"<{PLUG_IN.size}x{codes}").unpack_from


def own_headers(protocol: type[SomeProtocol]) -> list[PlugInHeader]:
    """List the headers that a protocol has defined, and leave out the built-in ones that it also uses."""
    return [header for header in protocol.headers if isinstance(header, PlugInHeader)]


def headers_by_code(protocols: Iterable[type[SomeProtocol]]) -> dict[int, PlugInHeader]:
    """Give the headers that one worker's plug-ins define, and refuse two that could not be told apart.

    Several protocols may share one `PlugInHeader` object, as the built-in eager protocols share EAGER_ONLY.
    """
    by_code: dict[int, PlugInHeader] = {}
    owners: dict[Header, str] = {}
    for protocol in protocols:
        if not isinstance(protocol.headers, tuple) or not all(isinstance(each, Header) for each in protocol.headers):
            raise TypeError(f"headers of {protocol.name} must be a tuple of PlugInHeader, not {protocol.headers!r}")
        for header in own_headers(protocol):
            for other in by_code.values():
                if other is not header and (other.name == header.name or other.code == header.code):
                    raise InvalidParam(
                        f"the frame {header.name} of {protocol.name} collides with {other.name} of {owners[other]};"
                        " rename one, or let both protocols share one PlugInHeader"
                    )
            by_code[header.code], owners[header] = header, protocol.name
    return by_code
