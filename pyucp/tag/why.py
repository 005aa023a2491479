"""Explains why a posted receive has no message, for `explain` and for timeouts.

The usual causes are a tag that differs in a few bits, and an earlier receive that has taken the message.
"""

import heapq
from typing import Final, Protocol

from pyucp.drivers.brief import Queue, to_examine
from pyucp.tag.match import TAG_MASK_FULL

_MOST_NEAR: Final = 3
_MOST_BITS: Final = 8


class Tagged(Protocol):
    """A queued message, as far as an explanation needs to know it."""

    @property
    def tag(self) -> int: ...


class Taken(Tagged, Protocol):
    """A message that has gone to some receive. `wanted` is that one's tag and mask, or None for a probe."""

    @property
    def length(self) -> int: ...
    @property
    def wanted(self) -> tuple[int, int] | None: ...
    @property
    def site(self) -> str: ...


def describe_receive(tag: int, mask: int) -> str:
    return f"tag_recv of tag {tag:#x}" + ("" if mask == TAG_MASK_FULL else f" under mask {mask:#x}")


def why_unmatched(tag: int, mask: int, queued: Queue[Tagged], taken: Queue[Taken]) -> str:
    """Name the queued messages that come nearest to matching, and the receive that took a matching one, if any."""
    return f"waiting for a message; {_nearest(tag, mask, queued)}{_last_taker(tag, mask, taken)}"


def _nearest(tag: int, mask: int, queued: Queue[Tagged]) -> str:
    """Describe the queued messages whose tags differ from `tag` in the fewest bits of the mask."""
    if not queued:
        return "none is queued"
    by_tag: dict[int, Tagged] = {}
    examined = to_examine(queued)
    for message in examined:
        by_tag.setdefault(message.tag, message)
    near = heapq.nsmallest(_MOST_NEAR, by_tag, key=lambda other: ((other ^ tag) & mask).bit_count())
    near[1:] = [other for other in near[1:] if ((other ^ tag) & mask).bit_count() <= _MOST_BITS]
    told = (f"{by_tag[other]}, which differs in {_bits((other ^ tag) & mask)}" for other in near)
    among = (
        "" if len(examined) == len(queued) else f" among the {len(examined)} oldest and newest (explain() reads all)"
    )
    return f"of {len(queued)} queued the nearest{among} is {'; then '.join(told)}"


def _bits(differing: int) -> str:
    bits = [str(bit) for bit in range(64) if differing >> bit & 1]
    if len(bits) > _MOST_BITS:
        return f"{len(bits)} bits ({differing:#x})"
    return f"bit {bits[0]}" if len(bits) == 1 else f"bits {', '.join(bits)}"


def _last_taker(tag: int, mask: int, taken: Queue[Taken]) -> str:
    """Describe the last receive that took a matching message. Only a traced worker remembers those.

    A receive that asked for another tag or mask is preferred, since it is likelier to be the mistake.
    """
    fitting = [each for each in reversed(to_examine(taken)) if not (each.tag ^ tag) & mask]
    if not fitting:
        return ""
    last = next((each for each in fitting if each.wanted != (tag, mask)), fitting[0])
    taker = (
        "a tag_probe with remove," if last.wanted is None else f"an earlier {describe_receive(*last.wanted)}, posted"
    )
    return f". A message that fits, tag {last.tag:#x} ({last.length} bytes), was taken by {taker} at {last.site}"
