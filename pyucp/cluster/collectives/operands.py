"""This module decides what a program may give a World as an array, and the form in which a number comes back.

Everything travels as a numpy array. The flags in a rank's call record say what the array was made from, so that a
Python number comes back as a Python number, and a numpy scalar as a numpy scalar. A Python integer has the layout of an
int64, but takes as many bytes in the record as it needs.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

import pyucp
from pyucp.cluster.messages.arrays import Array
from pyucp.dt.arrays import iterate_array
from pyucp.dt.refusals import check_values_stand_alone

# These are the flags of a call record.
PYTHON: Final = 1  # The array was made from a Python number, or from a list.
SCALAR: Final = 2  # The array was made from a numpy scalar.
MAY_FAIL: Final = 4  # This rank's arithmetic may raise an exception, so a second agreement must follow it.
NO_WRAP: Final = 8  # The array was made from a list or a number, and the result may not fit its dtype.

INTEGER: Final = np.dtype(np.int64)

_NUMBERS: Final = frozenset({bool, int, float, complex})
_DEEPEST_LIST: Final = 64  # numpy allows no more axes than this.


class Operand(NamedTuple):
    """An operand is an argument of a collective, as an array with the flags that say what it was made from."""

    array: Array
    flags: int = 0
    long_integer: bytes = b""  # This is a Python integer that is too long for the array, which then holds zero.


def operand(value: Any) -> Operand:
    """Turn whatever the program gave into an operand, or raise if it is not plain data."""
    if type(value) is np.ndarray:
        return Operand(checked(value))
    # numpy's scalars are tested before Python's, because a float64 is a float too.
    if isinstance(value, np.generic):
        return Operand(checked(value), SCALAR)
    if isinstance(value, int) and not isinstance(value, bool):
        if fits(value):
            return Operand(np.array(value, INTEGER), PYTHON)
        packed = value.to_bytes(value.bit_length() // 8 + 1, sys.byteorder, signed=True)
        return Operand(np.zeros((), INTEGER), PYTHON, packed)
    return Operand(checked(value), PYTHON if isinstance(value, bool | float | complex) or _is_list(value) else 0)


def fits(integer: int) -> bool:
    """Return whether an integer fits an int64."""
    return -(2**63) <= integer < 2**63


def parse_integer(data: bytes) -> int:
    return int.from_bytes(data, sys.byteorder, signed=True)


def in_form(result: Array, flags: int) -> Any:
    """Return `result`, or its one element if it has no axes and the flags say that the rank gave a number."""
    if result.ndim or not flags & (PYTHON | SCALAR):
        return result
    return result.item() if flags & PYTHON and result.dtype.kind in "biufc" else result[()]


def checked(value: Any) -> Array:
    """Return `value` as a plain array that can be sent. An array is not copied."""
    array = value if type(value) is np.ndarray else _converted(value)
    if array.dtype.hasobject:
        what = f"an array of dtype {array.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise pyucp.InvalidParam(f"{what} is not plain data, and a World pickles nothing; give an array of numbers")
    return array


def writable(noun: str, value: Any) -> Array:
    """Return `value` as a plain array that a collective can fill. `noun` is what an error calls the value."""
    if not isinstance(value, np.ndarray | bytearray | memoryview):
        raise TypeError(f"the {noun} must be a numpy array or None, not {type(value).__name__}")
    array = checked(value)
    # This call refuses what a receive would: an array that is read-only or overlaps itself.
    iterate_array(array, True, noun)
    return array


def _converted(value: Any) -> Array:
    """Make a plain array of `value`, unless that would lose something: a mask, a unit, a null, or a digit."""
    _check_convertible(value)
    leaves = _leaf_types(value) if _is_list(value) else {type(value)}
    try:
        array = np.asanyarray(memoryview(value) if isinstance(value, bytes) else value)
    except ValueError as error:
        raise pyucp.InvalidParam(f"numpy can make no array of this {type(value).__name__}: {error}") from None
    check_values_stand_alone(array)
    kind = array.dtype.kind
    if leaves and kind in "fO" and all(issubclass(leaf, int | np.integer | np.bool_) for leaf in leaves):
        # numpy makes floats of signed and unsigned integers together, even where one type could hold them all.
        integers = np.frompyfunc(int, 1, 1)(np.array(value, object))
        low, high = np.min(integers), np.max(integers)
        if not (fits(low) and fits(high)) and not 0 <= low <= high < 2**64:
            raise pyucp.InvalidParam("no dtype of 64 bits holds these integers, so an array of them would not be exact")
        return np.array(integers, INTEGER if fits(high) else np.uint64)
    if kind in "SU" and any(issubclass(leaf, int | float | complex | np.number) for leaf in leaves):
        raise pyucp.InvalidParam("this list mixes numbers with strings, and numpy would make strings of them all")
    return np.asarray(array)


def _check_convertible(value: Any) -> None:
    """Refuse another library's array if numpy would drop its unit, or turn its missing values into numbers."""
    if isinstance(value, np.ndarray | np.generic):
        return
    kind, dtype = type(value), getattr(value, "dtype", None)
    # The class is asked, since a table has its columns as attributes. A time's unit is a part of its numpy dtype.
    if (hasattr(kind, "units") or hasattr(kind, "unit")) and getattr(dtype, "kind", "M") not in "mM":
        check_values_stand_alone(value)
    # A pint quantity that is one number has no dtype.
    if hasattr(kind, "magnitude"):
        check_values_stand_alone(value)
    if _has_nulls(value):
        raise pyucp.InvalidParam(
            f"this {kind.__name__} has missing values, which numpy would turn into NaN; fill them or drop them first"
        )
    # An xarray array may wrap one with a unit.
    if hasattr(kind, "dims") and hasattr(kind, "data"):
        _check_convertible(value.data)


def _has_nulls(value: Any) -> bool:
    """Return whether a column or a table of Arrow, polars or pandas has a missing value that is not a stored NaN."""
    kind = type(value)
    if hasattr(kind, "itercolumns") or hasattr(kind, "iter_columns"):
        return any(map(_has_nulls, value.itercolumns() if hasattr(kind, "itercolumns") else value.iter_columns()))
    if hasattr(kind, "null_count"):
        return bool(value.null_count() if callable(value.null_count) else value.null_count)
    if hasattr(kind, "isna") and hasattr(kind, "columns"):
        return any(_has_nulls(column) for _, column in value.items())
    return hasattr(kind, "isna") and not isinstance(value.dtype, np.dtype) and bool(value.isna().any())


def _is_list(value: Any) -> bool:
    """Return whether numpy makes an array of `value` by going through its items."""
    kind = type(value)
    if kind in (list, tuple):
        return True
    if not hasattr(kind, "__len__") or not hasattr(kind, "__getitem__") or isinstance(value, str | Mapping):
        return False
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return False
    try:
        memoryview(value)
    except TypeError:
        return True
    return False


def _leaf_types(items: Sequence[Any], depth: int = 0) -> set[type]:
    """Return the types that a nested list holds. An array in it is refused if numpy would drop its mask or unit."""
    if depth > _DEEPEST_LIST:
        raise pyucp.InvalidParam("this list is nested more deeply than an array can be")
    if (types := set(map(type, items))) <= _NUMBERS:
        return types
    leaves: set[type] = set()
    for item in items:
        if _is_list(item):
            leaves |= _leaf_types(item, depth + 1)
        else:
            leaves.add(type(item))
            _check_convertible(item)
            if hasattr(item, "__array__") and not isinstance(item, np.generic):
                check_values_stand_alone(np.asanyarray(item))
    return leaves
