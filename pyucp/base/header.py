"""A wire layout, defined once for the sender, the receiver and whoever decodes a trace."""

import struct
from typing import Any

from pyucp.base.errors import ProtocolError


class Header:
    """The layout of the header that begins each frame whose id is `am_id`.

    Each field is given by its name and its `struct` code. The fields are little-endian, with no padding between them.
    `pack` and `unpack_from` are those of the `struct.Struct`, so that a message pays for no call in between.
    """

    def __init__(self, am_id: int, name: str, /, **fields: str) -> None:
        layout = struct.Struct("<" + "".join(fields.values()))
        self.am_id = int(am_id)
        self.name = name
        self.fields = tuple(fields)
        self.size = layout.size
        self.pack = layout.pack
        self.unpack_from = layout.unpack_from

    def parse(self, frame: bytes | memoryview) -> tuple[Any, ...]:
        """The fields at the start of a peer's frame, in order. A frame that is too short is a `ProtocolError`."""
        try:
            return self.unpack_from(frame)
        except struct.error:
            raise ProtocolError(f"{self.name} has {len(frame)} bytes; its header needs {self.size}") from None

    def decode(self, frame: bytes | memoryview) -> dict[str, Any]:
        """The same fields as `parse` gives, by name."""
        return dict(zip(self.fields, self.parse(frame), strict=True))
