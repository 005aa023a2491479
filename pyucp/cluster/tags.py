"""How a World's messages are laid out in UCP's 64-bit tag.

     63      56 55            32 31                                    0
    |  purpose |  source rank   | array? |  tag                         |    a message
    |  purpose |  source rank   |  the collective's number              |    part of a collective

UCP tells a receiver nothing of the sender, so the source travels in the tag, and a wildcard is a hole in the mask.
Every mask covers the purpose. So no World receive takes a collective's message, nor one that a program sent on
`World.endpoint` with a small tag of its own.
"""

from typing import Final

ANY: Final = -(2**31)
"""As a source or a tag, matches any. It is not -1, so that `rank - 1` on rank 0 is an error and not a wildcard."""

MAX_SIZE: Final = 1 << 24
MAX_TAG: Final = (1 << 31) - 1
ARRAY: Final = 1 << 31  # the message starts with a dtype and a shape. No mask covers this bit

MESSAGE: Final = 0xF0 << 56
COLLECTIVE: Final = 0xF1 << 56

_PURPOSE_MASK: Final = 0xFF << 56
_SOURCE_MASK: Final = (MAX_SIZE - 1) << 32


def pack(purpose: int, source: int, number: int) -> int:
    return purpose | source << 32 | number & 0xFFFF_FFFF


def unpack(wire_tag: int) -> tuple[int, int]:
    """A message's source and tag."""
    return (wire_tag & _SOURCE_MASK) >> 32, wire_tag & MAX_TAG


def pattern(source: int, tag: int) -> tuple[int, int]:
    """The UCP tag and mask that match the messages with this source and tag, either of which may be `ANY`."""
    wire_tag, mask = MESSAGE, _PURPOSE_MASK
    if source != ANY:
        wire_tag, mask = wire_tag | source << 32, mask | _SOURCE_MASK
    if tag != ANY:
        wire_tag, mask = wire_tag | tag, mask | MAX_TAG
    return wire_tag, mask
