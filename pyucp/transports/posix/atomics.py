"""Provides atomic operations and memory fences on shared memory, from the system's libatomic.

The GIL orders nothing between processes, so the FIFO needs real fences and a real compare-and-swap.

Both are offered as iterators that make the C call each time they are advanced. So `for _ in fences: break` is one
fence, and `for claimed in swap.attempts: break` is one compare-and-swap. That statement is the cheapest way to make the
call. It also has no Python call and no backward jump, which are the only places where the interpreter switches threads
or runs a signal handler. So nothing can come between a swap and the note of its result.
"""

import ctypes
import functools
import itertools
import platform
from collections.abc import Callable, Iterator
from typing import Any, Final

from pyucp.base.errors import InvalidParam, Unsupported

LIBRARY: Final = "libatomic.so.1"

_SEQ_CST: Final = 5
_INTEGERS: Final = {4: ctypes.c_uint32, 8: ctypes.c_uint64}
_FUNCTIONS: Final = {"add": "fetch_add", "and": "fetch_and", "or": "fetch_or", "xor": "fetch_xor", "swap": "exchange"}


@functools.cache
def _function(name: str, result: Any) -> Callable[..., Any]:
    """Look up a function of libatomic.

    It is called with the GIL held and with no `argtypes`, which halves the cost. So 64-bit arguments must be wrapped.
    """
    try:
        function = ctypes.PyDLL(LIBRARY)[name]
    except (OSError, AttributeError) as error:
        raise Unsupported(f"it needs {LIBRARY}, which is libatomic1 in Debian and Ubuntu: {error}") from None
    function.restype = result
    return function


def fences() -> Iterator[None]:
    """Give an iterator whose every step is a full memory fence. Raises `Unsupported` without libatomic."""
    return itertools.starmap(_function("atomic_thread_fence", None), itertools.repeat((_SEQ_CST,)))


def fifo_fences() -> Iterator[None]:
    """Give fences for acquire and release order, which may let a later load pass an earlier store.

    The slots and the tail of a FIFO need no more. x86-64 always keeps that order, so there a step does nothing, as in
    libucp (`ucs_memory_cpu_load_fence` and `ucs_memory_cpu_store_fence`).
    """
    return itertools.repeat(None) if platform.machine() == "x86_64" else fences()


class HeadSwap:
    """A compare-and-swap on the first u64 of some memory, which is the head of a FIFO.

    Set `operands` to the value expected and the value to store. Each step of `attempts` then tries the swap, and says
    whether it took effect. A swap that fails overwrites the expected value with the one that it found.
    """

    __slots__ = ("attempts", "operands")

    def __init__(self, memory: memoryview) -> None:
        cells = bytearray(16)
        expected, desired = ctypes.c_uint64.from_buffer(cells), ctypes.c_uint64.from_buffer(cells, 8)
        arguments = ctypes.byref(ctypes.c_uint64.from_buffer(memory)), ctypes.byref(expected), desired
        swap = _function("__atomic_compare_exchange_8", ctypes.c_bool)
        self.operands = memoryview(cells).cast("Q")
        self.attempts: Iterator[bool] = itertools.starmap(swap, itertools.repeat((*arguments, _SEQ_CST, _SEQ_CST)))


def apply(cell: memoryview, operation: str, value: int, compare: int = 0) -> int:
    """Do an atomic add, and, or, xor, swap or cswap on an aligned cell of 4 or 8 bytes, and give the old value.

    A value that does not fit the cell wraps around.
    """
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
