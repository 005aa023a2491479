"""Tells whether a program can still reach a buffer that it has mapped.

A mapping holds its buffer, so the garbage collector never says that the program has let go of it. The counts of
references do: from our own array down to the object that owns the bytes, each must be held by the one above alone.
"""

import array
import gc
import sys
from typing import Any

import numpy as np


def held_by_program(ours: Any) -> bool:
    """`ours` is an array over the buffer, which the program has never seen. In any doubt the answer is True."""
    alone = _references([object()])
    box = [ours.base]
    while _references(box) == alone + 1:
        if type(box[0]) in (bytes, bytearray, array.array) or (isinstance(box[0], np.ndarray) and box[0].flags.owndata):
            return False
        if isinstance(box[0], np.ndarray):
            box = [box[0].base]
        elif type(box[0]).__name__ in ("memoryview", "managedbuffer"):  # a view holds its object by way of the latter
            box = gc.get_referents(box[0])
        else:
            break  # a file's mapping or another library's tensor, whose bytes may be in use by other means
    return True


def _references(box: list[object]) -> int:
    """The object is passed in a list because interpreters differ in whether a variable adds to the count."""
    return sys.getrefcount(box[0]) if len(box) == 1 else -1
