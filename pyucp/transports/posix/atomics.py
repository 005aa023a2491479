"""Atomic operations and fences on shared memory, from the system's libatomic.

The GIL orders nothing between processes, so the fences are made on every platform, though x86 could do without.

`fences` and `HeadSwap.attempts` are iterators that make the C call each time they are advanced, as in
`for _ in fences: break`. Python runs signal handlers and switches threads only at a call or a backward jump, and
that statement has neither. So Ctrl-C cannot come between a compare-and-swap and the note of its result.
"""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Final

from pyucp.base.errors import InvalidParam, Unsupported

LIBRARY: Final = "libatomic.so.1"

_SEQ_CST: Final = 5
_INTEGERS: Final = {4: ctypes.c_uint32, 8: ctypes.c_uint64}
_FUNCTIONS: Final = {"add": "fetch_add", "and": "fetch_and", "or": "fetch_or", "xor": "fetch_xor", "swap": "exchange"}


@functools.cache
def _function(name: str, result: Any) -> Callable[..., Any]:
    """With the GIL held and no `argtypes`, which halves the cost. So 64-bit arguments must be wrapped."""
    try:
        function = ctypes.PyDLL(LIBRARY)[name]
    except (OSError, AttributeError) as error:
        raise Unsupported(f"it needs {LIBRARY}, which is libatomic1 in Debian and Ubuntu: {error}") from None
    function.restype = result
    return function


def fences() -> Iterator[None]:
    """Each step is a full memory fence. Raises `Unsupported` where there is no libatomic."""
    return itertools.starmap(_function("atomic_thread_fence", None), itertools.repeat((_SEQ_CST,)))


class HeadSwap:
    """Compare-and-swap on the first u64 of some memory. Each step of `attempts` says whether it took effect."""

    __slots__ = ("attempts", "operands")

    def __init__(self, memory: memoryview) -> None:
        cells = bytearray(16)
        expected, desired = ctypes.c_uint64.from_buffer(cells), ctypes.c_uint64.from_buffer(cells, 8)
        arguments = ctypes.byref(ctypes.c_uint64.from_buffer(memory)), ctypes.byref(expected), desired
        swap = _function("__atomic_compare_exchange_8", ctypes.c_bool)
        self.operands = memoryview(cells).cast("Q")  # the value expected, then the one to store
        self.attempts: Iterator[bool] = itertools.starmap(swap, itertools.repeat((*arguments, _SEQ_CST, _SEQ_CST)))


def apply(cell: memoryview, operation: str, value: int, compare: int = 0) -> int:
    """Add, and, or, xor, swap or cswap on an aligned cell of 4 or 8 bytes. Values wrap. Gives the old one."""
    size = len(cell)
    integer = _INTEGERS[size]
    target = integer.from_buffer(cell)
    if ctypes.addressof(target) % size:
        raise InvalidParam(f"the address of a {size}-byte atomic must be a multiple of {size}")
    if operation != "cswap":
        function = _function(f"__atomic_{_FUNCTIONS[operation]}_{size}", integer)
        return int(function(ctypes.byref(target), integer(value), _SEQ_CST))
    old = integer(compare)
    swap = _function(f"__atomic_compare_exchange_{size}", ctypes.c_bool)
    swap(ctypes.byref(target), ctypes.byref(old), integer(value), _SEQ_CST, _SEQ_CST)
    return old.value
