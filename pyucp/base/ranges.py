"""An index of address ranges, in which adding, removing and finding one do not slow as their number grows."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class RangeIndex(Generic[T]):
    """Finds items by an address in the range that each covers. The ranges may overlap.

    A range is filed under the least power of two that exceeds its length. The address space is cut into blocks of
    that size, so the range touches two blocks at most, and a block meets only a few ranges that do not overlap.
    A look-up costs one hash for each power of two in use.
    """

    def __init__(self) -> None:
        # The keys are the power, and then the block's number. The innermost dict is a set that keeps its order.
        self._levels: dict[int, dict[int, dict[T, None]]] = {}

    def add(self, item: T, start: int, length: int) -> None:
        power = length.bit_length()
        blocks = self._levels.setdefault(power, {})
        for number in start >> power, (start + length) >> power:
            blocks.setdefault(number, {})[item] = None

    def discard(self, item: T, start: int, length: int) -> None:
        """Remove an item, if it is there. `start` and `length` must be those with which it was added."""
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
        levels = self._levels.copy()  # Another thread may remove a range meanwhile.
        for power in levels:
            found += levels[power].get(address >> power, ())
        return found
