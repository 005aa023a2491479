"""An index of address ranges, in which adding, removing and finding one do not slow as their number grows."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class RangeIndex(Generic[T]):
    """The ranges may overlap.

    A range is filed under the least power of two that exceeds its length. The address space is cut into blocks of
    that size, so the range touches two blocks at most, and a block meets only a few ranges that do not overlap.
    A look-up costs one hash for each power of two in use.
    """

    def __init__(self) -> None:
        self._levels: dict[int, dict[int, dict[T, None]]] = {}  # by the power, and then by the block's number

    def add(self, item: T, start: int, length: int) -> None:
        power = length.bit_length()
        blocks = self._levels.setdefault(power, {})
        for number in start >> power, (start + length) >> power:
            blocks.setdefault(number, {})[item] = None

    def discard(self, item: T, start: int, length: int) -> None:
        power = length.bit_length()
        blocks = self._levels.get(power, {})
        for number in start >> power, (start + length) >> power:
            block = blocks.get(number, {})
            block.pop(item, None)
            if not block:
                blocks.pop(number, None)
        if not blocks:
            self._levels.pop(power, None)

    def near(self, address: int) -> list[T]:
        """Every item whose range holds `address` or ends at it, and perhaps a few of their neighbours."""
        found: list[T] = []
        levels = self._levels.copy()  # another thread may remove a range meanwhile
        for power in levels:
            found += levels[power].get(address >> power, ())
        return found
