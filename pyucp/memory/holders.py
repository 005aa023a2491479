"""Tells whether a program can still reach a buffer that it has mapped.

A mapping holds its buffer, so the garbage collector never reports that the program has dropped the buffer. Reference
counts show it instead. A chain of views leads from pyucp's own array to the object that owns the bytes. If each object
in the chain is referenced only by the one before it, then the program has no way to the bytes.
"""

import array
import gc
import sys
from typing import Any

import numpy as np


def held_by_program(ours: Any) -> bool:
    """Say whether the program may still reach the bytes under `ours`. In any doubt the answer is True.

    `ours` is a numpy array over the buffer that pyucp made and has never given to the program.
    """
    alone = _references([object()])  # This is the count of an object that only its list references.
    box = [ours.base]
    while _references(box) == alone + 1:
        if type(box[0]) in (bytes, bytearray, array.array) or (isinstance(box[0], np.ndarray) and box[0].flags.owndata):
            return False
        if isinstance(box[0], np.ndarray):
            box = [box[0].base]
        # A memoryview references a managed buffer, which in turn references the exporting object.
        elif type(box[0]).__name__ in ("memoryview", "managedbuffer"):
            box = gc.get_referents(box[0])
        else:
            # The owner is a file's mapping or another library's tensor, whose bytes may be in use by other means.
            break
    return True


def _references(box: list[object]) -> int:
    """Return the reference count of the one object in `box`, or -1 if `box` does not hold exactly one.

    The object is passed in a list because interpreters differ in whether a variable adds to the count.
    """
    return sys.getrefcount(box[0]) if len(box) == 1 else -1
