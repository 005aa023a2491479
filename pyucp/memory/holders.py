"""Tells whether a program can still reach the buffers that it has mapped.

A mapping holds its buffer, so the garbage collector never reports that the program has dropped the buffer. Reference
counts show it instead. A chain of views leads from pyucp's own array to the object that owns the bytes, and the chains
of several mappings of one owner join. If each object in those chains is referenced only from within them, then the
program has no way to the bytes.
"""

import array
import gc
import mmap
import sys
from collections import Counter, OrderedDict
from typing import Any

import numpy as np


class Holders:
    """The objects through which some mappings hold the bytes of one owner."""

    def __init__(self) -> None:
        # Both are keyed by `id`. Each object is in a list of its own, as `_references` needs.
        self._objects: OrderedDict[int, list[object]] = OrderedDict()
        self._own_references: Counter[int] = Counter()

    def add(self, ours: Any) -> None:
        """Add the chain under `ours`, a numpy array that pyucp has made over a buffer and never gives out."""
        sources = _sources(ours)
        while sources:
            source = sources.pop()
            self._own_references[id(source)] += 1
            if id(source) not in self._objects:
                self._objects[id(source)] = [source]
                sources += _sources(source)

    def held_by_program(self) -> bool:
        """Say whether anything outside the chains references one of their objects.

        An object that is found so stays first, so that asking again is quick however many chains there are.
        """
        alone = _references([object()])  # This is the count of an object that only its list references.
        for _ in range(len(self._objects)):
            key = next(iter(self._objects))
            if _references(self._objects[key]) != alone + self._own_references[key]:
                return True
            self._objects.move_to_end(key)
        return False


def owner_id(ours: Any) -> int | None:
    """Return the `id` of the object that owns the bytes under `ours`.

    Return None if the chain ends in an object whose bytes may be in use by other means, such as another library's
    tensor.
    """
    while sources := _sources(ours):
        ours = sources[0]
    if isinstance(ours, np.ndarray):
        return id(ours) if ours.flags.owndata else None
    owns = isinstance(ours, bytes | bytearray | array.array | mmap.mmap) or (_is_ctypes(ours) and ours._b_needsfree_)
    return id(ours) if owns else None


def _sources(view: Any) -> list[Any]:
    """Return the objects by which a view holds its bytes, once for each reference. An owner has none."""
    sources = []
    if isinstance(view, np.ndarray):
        sources = [view.base, view._mmap if isinstance(view, np.memmap) else None]  # type: ignore[attr-defined]
    # A memoryview references a managed buffer, which in turn references the exporting object.
    elif type(view).__name__ in ("memoryview", "managedbuffer"):
        sources = gc.get_referents(view)
    # A ctypes object is a part of another, or else `from_buffer` has left a memoryview in it, perhaps in a dict.
    elif _is_ctypes(view) and not view._b_needsfree_:
        sources = [view._objects if view._b_base_ is None else view._b_base_]
    elif type(view) is dict:
        sources = [each for each in view.values() if isinstance(each, memoryview)]
    return [source for source in sources if source is not None]


def _is_ctypes(candidate: object) -> bool:
    return hasattr(type(candidate), "_b_needsfree_")


def _references(box: list[object]) -> int:
    """Return the reference count of the one object in `box`.

    The object is passed in a list because interpreters differ in whether a variable adds to the count.
    """
    return sys.getrefcount(box[0])
