"""A wire layout, defined once for the sender, the receiver and whoever decodes a trace."""

import struct
from typing import Any

from pyucp.base.errors import ProtocolError


class Header:
    """Little-endian fields with no padding, each given as a `struct` code. Its frame has id `am_id`."""

    def __init__(self, am_id: int, name: str, /, **fields: str) -> None:
        layout = struct.Struct("<" + "".join(fields.values()))
        self.am_id = int(am_id)
        self.name = name
        self.fields = tuple(fields)
        self.size = layout.size
        self.pack = layout.pack
        self.unpack_from = layout.unpack_from

    def parse(self, frame: bytes | memoryview) -> tuple[Any, ...]:
        """The fields at the start of a peer's frame, in order."""
        try:
            return self.unpack_from(frame)
        except struct.error:
            raise ProtocolError(f"{self.name} has {len(frame)} bytes; its header needs {self.size}") from None

    def decode(self, frame: bytes | memoryview) -> dict[str, Any]:
        return dict(zip(self.fields, self.parse(frame), strict=True))
