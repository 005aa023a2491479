"""Where a buffer is. ctypes will say so only of writable ones, and importing numpy takes longer than most messages."""

import ctypes
from typing import Final


class _Buffer(ctypes.Structure):
    """`Py_buffer`, which is part of the stable ABI."""

    _fields_ = (("buf", ctypes.c_size_t), ("rest", ctypes.c_size_t * 10))


_get_buffer: Final = ctypes.pythonapi["PyObject_GetBuffer"]
_release_buffer: Final = ctypes.pythonapi["PyBuffer_Release"]
_release_buffer.restype = None


def address_of(view: memoryview) -> int:
    """Of a contiguous view, which the caller keeps for as long as it uses the address."""
    if view.nbytes and not view.readonly:
        return ctypes.addressof(ctypes.c_char.from_buffer(view))
    buffer = _Buffer()
    _get_buffer(ctypes.py_object(view), ctypes.byref(buffer), 0)
    _release_buffer(ctypes.byref(buffer))
    return int(buffer.buf)
