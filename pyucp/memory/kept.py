"""The regions that stay mapped after their `Memory` has gone, because the program may still hold their buffers."""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import attrs

from pyucp.memory.holders import Holders, owner_id

if TYPE_CHECKING:
    from pyucp.memory.regions import MappedRegion

# Two regions map the same buffer in the same way if they have one owner's id, address, length and access.
_Identity: TypeAlias = tuple[int | None, int, int, str]


@attrs.define
class _Group:
    """The kept regions over the bytes of one owner. Each holds that owner, so they can only be judged together."""

    holders: Holders = attrs.field(factory=Holders)
    regions: set["MappedRegion"] = attrs.field(factory=set)
    reused: set["MappedRegion"] = attrs.field(factory=set)  # These have a `Memory` again.

    def is_in_use(self) -> bool:
        return bool(self.reused) or self.holders.held_by_program()


class KeptRegions:
    """Finds out which kept regions the program has stopped using. The `RegionTable`'s lock guards it.

    Nothing announces that a buffer has been dropped. So `on_collection` is called after each run of the garbage
    collector, with whether the run was a full one, for as long as this object lives.
    """

    def __init__(self, on_collection: Callable[[bool], object]) -> None:
        self._groups: OrderedDict[int, _Group] = OrderedDict()  # The group that was checked longest ago is first.
        self._idle: dict[_Identity, list[MappedRegion]] = {}  # These regions have no `Memory`.
        listener = weakref.WeakMethod(on_collection)

        def on_phase(phase: str, facts: dict[str, int]) -> None:
            if phase == "stop" and (method := listener()) is not None:
                method(facts["generation"] == 2)

        gc.callbacks.append(on_phase)
        weakref.finalize(self, gc.callbacks.remove, on_phase).atexit = False

    def __len__(self) -> int:
        return len(self._groups)

    def keep(self, region: "MappedRegion") -> list["MappedRegion"]:
        """Take a region whose `Memory` has gone. Return the regions over its owner if the program holds none."""
        assert isinstance(region.view, memoryview)
        identity = _identity(region)
        self._idle.setdefault(identity, []).append(region)
        if (owner := identity[0]) is None:
            return []
        group = self._groups.setdefault(owner, _Group())
        group.reused.discard(region)
        if region not in group.regions:
            group.regions.add(region)
            group.holders.add(region.view.obj)
        return self._check(owner)

    def reuse(self, new: "MappedRegion") -> "MappedRegion | None":
        """Return a kept region that maps the same buffer as `new`, in the same way, or None if there is none."""
        identity = _identity(new)
        if identity not in self._idle:
            return None
        region = self._idle[identity].pop()
        if not self._idle[identity]:
            del self._idle[identity]
        if identity[0] is not None:
            self._groups[identity[0]].reused.add(region)
        return region

    def unused(self, checks: int) -> list["MappedRegion"]:
        """Check up to this many owners, and give up the regions over those that the program has dropped."""
        return [region for _ in range(min(checks, len(self))) for region in self._check(next(iter(self._groups)))]

    def _check(self, owner: int) -> list["MappedRegion"]:
        self._groups.move_to_end(owner)
        if self._groups[owner].is_in_use():
            return []
        regions = list(self._groups.pop(owner).regions)
        for region in regions:
            self._idle.pop((owner, region.address, len(region.view), region.access), None)
        return regions


def _identity(region: "MappedRegion") -> _Identity:
    assert isinstance(region.view, memoryview)
    return owner_id(region.view.obj), region.address, len(region.view), region.access
