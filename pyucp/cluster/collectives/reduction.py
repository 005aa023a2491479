"""This module holds the operations of `allreduce` and `reduce`, and decides what becomes of an overflow in them.

Each rank computes only a part of a large result, so an exception in the arithmetic strikes one rank alone. That rank
notes the exception and goes on with the rounds, and all ranks hear of it in a second agreement. An agreement takes
time, so the second is held only if some rank has said in the first that its arithmetic may fail.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Final

import numpy as np

import pyucp
from pyucp.cluster.collectives.operands import INTEGER, MAY_FAIL, NO_WRAP, PYTHON, SCALAR, Operand
from pyucp.cluster.messages.arrays import Array

# Each operation has one function for arrays and one for Python integers.
OPERATIONS: Final[dict[str, tuple[np.ufunc, Callable[[int, int], int]]]] = {
    "sum": (np.add, operator.add),
    "prod": (np.multiply, operator.mul),
    "min": (np.minimum, min),
    "max": (np.maximum, max),
    "and": (np.bitwise_and, operator.and_),
    "or": (np.bitwise_or, operator.or_),
    "xor": (np.bitwise_xor, operator.xor),
}

_HARMLESS: Final = frozenset({"ignore", "print", "warn"})  # These modes of `numpy.errstate` raise nothing themselves.


class Reduction:
    """This object does one rank's arithmetic in one collective. Making it checks `op` against the operand."""

    def __init__(self, op: str, given: Operand, size: int) -> None:
        if not isinstance(op, str) or op not in OPERATIONS:
            raise pyucp.InvalidParam(f"op is one of {', '.join(OPERATIONS)}, not {op!r}")
        array, flags = given.array, given.flags
        if op == "sum" and array.dtype.kind == "b":
            array = array.astype(np.int64)  # A sum of booleans is a count, as in `numpy.sum`.
        if not _serves(op, array.dtype):
            raise pyucp.InvalidParam(f"numpy has no {op} of arrays of dtype {array.dtype}")
        self._op = op
        self._ufunc = OPERATIONS[op][0]
        # This is numpy's error state at the call, if that makes an exception of an overflow.
        self._errstate: Any = None
        if op in ("sum", "prod"):
            if array.dtype.kind in "fc" and _may_raise(errstate := np.geterr()):
                self._errstate, flags = errstate, flags | MAY_FAIL
            elif array.dtype.kind in "iu" and flags & (PYTHON | SCALAR) and _may_wrap(op, array, size):
                # Each rank combines single int64s as Python integers, so those need no second agreement.
                flags |= NO_WRAP if not array.ndim and array.dtype == INTEGER else MAY_FAIL | NO_WRAP
        unchanged = array is given.array and flags == given.flags
        self.operand = given if unchanged else Operand(array, flags, given.long_integer)
        self.refuses_to_wrap = False  # This is set after the agreement, if any rank's record has `NO_WRAP`.
        self.exception: Exception | None = None  # This is the first exception that the arithmetic raised.

    def of_integers(self, integers: Iterable[int]) -> int:
        """Reduce Python integers, exactly."""
        return functools.reduce(OPERATIONS[self._op][1], integers)

    def of_rows(self, rows: Array, out: Array) -> None:
        """Reduce `rows` along its first axis, into `out`."""
        self._compute(self._ufunc.reduce, (rows,), out)

    def of_two(self, first: Array, second: Array, out: Array) -> None:
        """Combine two arrays element by element, into `out`."""
        self._compute(self._ufunc, (first, second), out)

    def _compute(self, function: Callable[..., Any], arguments: tuple[Array, ...], out: Array) -> None:
        """Apply `function`, and keep in `exception` any error that the caller asked to hear of."""
        if self._errstate is None and not self.refuses_to_wrap:
            try:
                function(*arguments, out=out)
            except (FloatingPointError, RuntimeWarning):
                # The code that is driving progress asked for this exception, and the collective's caller did not. numpy
                # raises it only after it has filled `out`.
                return
            return
        try:
            if self.refuses_to_wrap:
                self._compute_integers(function, arguments, out)
            else:
                with np.errstate(**self._errstate):
                    function(*arguments, out=out)
        except Exception as exception:
            self.exception = self.exception or exception.with_traceback(None)

    def _compute_integers(self, function: Callable[..., Any], arguments: tuple[Array, ...], out: Array) -> None:
        """Apply `function` to integers, and raise if a result has wrapped round."""
        # A result that wraps is off by a multiple of its dtype's range, which is far more than a float's rounding.
        with np.errstate(all="ignore"):
            estimate = function(*(argument.astype(float) for argument in arguments))
            function(*arguments, out=out)
            if np.any(abs(estimate - out) > 2.0 ** (8 * out.itemsize - 1)):
                raise pyucp.InvalidParam(
                    f"the {self._op} of these integers does not fit {out.dtype}; a single Python integer has no limit"
                )


def _may_raise(errstate: Any) -> bool:
    """Return whether numpy may raise at an overflow, either itself or through a warning that is an error."""
    if not _HARMLESS.issuperset(errstate.values()):
        return True
    for rule in warnings.filters:  # noqa: SIM110  # Every float sum comes here, and `any` is twice as slow.
        if rule[0] == "error" and issubclass(RuntimeWarning, rule[2]):
            return True
    return False


def _may_wrap(op: str, array: Array, size: int) -> bool:
    """Return whether the result could overflow if every rank had integers as large as these."""
    largest = max(int(array.max(initial=0)), -int(array.min(initial=0)))
    bits = 8 * array.itemsize - 1
    if op == "sum":
        return largest * size >= 1 << bits
    return largest > 1 and largest.bit_length() * size > bits


@functools.lru_cache(maxsize=256)
def _serves(op: str, dtype: np.dtype[Any]) -> bool:
    """Return whether numpy has this operation for this dtype, with a result of the same kind."""
    sample = np.zeros(0, dtype)
    try:
        return dtype.kind in "biufcmM" and OPERATIONS[op][0](sample, sample).dtype.kind == dtype.kind
    except TypeError:
        return False
