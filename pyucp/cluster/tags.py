"""How a World's messages are laid out in UCP's 64-bit tag.

     63      56 55            32 31                     0
    |  purpose |  source rank   |  tag, or meeting count |

UCP tells a receiver nothing of the sender, so the source travels in the tag, and a wildcard is a hole in the mask.
Every mask covers the purpose. So no World receive takes a barrier's message, nor one that a program sent on
`World.endpoint` with a small tag of its own.
"""

import enum

MAX_SIZE = 1 << 24
MAX_TAG = (1 << 31) - 1

PURPOSE_MASK = 0xFF << 56
SOURCE_MASK = (MAX_SIZE - 1) << 32
NUMBER_MASK = (1 << 32) - 1


class Purpose(enum.IntEnum):
    MESSAGE = 0xF0 << 56
    MEETING = 0xF1 << 56


def pack(purpose: Purpose, source: int, number: int) -> int:
    return purpose | source << 32 | number & NUMBER_MASK


def unpack(wire_tag: int) -> tuple[int, int]:
    """The source and the number."""
    return (wire_tag & SOURCE_MASK) >> 32, wire_tag & NUMBER_MASK
