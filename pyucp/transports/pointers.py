"""Finds the address of a buffer in memory.

ctypes gives the address only of a writable buffer, and importing numpy takes longer than most messages do. So for a
read-only buffer this module asks the interpreter's C API.
"""

import ctypes
from typing import Final


class _Buffer(ctypes.Structure):
    """The C API's `Py_buffer`, which is part of the stable ABI. Only its first field, the address, is needed."""

    _fields_ = (("buf", ctypes.c_size_t), ("rest", ctypes.c_size_t * 10))


_get_buffer: Final = ctypes.pythonapi["PyObject_GetBuffer"]
_release_buffer: Final = ctypes.pythonapi["PyBuffer_Release"]
_release_buffer.restype = None


def address_of(view: memoryview) -> int:
    """Return the address of a contiguous view. The caller must keep the view while it uses the address."""
    if view.nbytes and not view.readonly:
        return ctypes.addressof(ctypes.c_char.from_buffer(view))
    buffer = _Buffer()
    _get_buffer(ctypes.py_object(view), ctypes.byref(buffer), 0)
    _release_buffer(ctypes.byref(buffer))
    return int(buffer.buf)
