"""Chooses the iterator for a numpy array of any dtype, layout and subclass."""

from typing import Any

import numpy as np

from pyucp.base.errors import InvalidParam
from pyucp.dt.iterator import DataIterator
from pyucp.dt.overlap import overlaps_itself
from pyucp.dt.records import Fields, must_skip_gaps
from pyucp.dt.refusals import check_values_stand_alone, objects_refused
from pyucp.dt.strided import Strided


def iterate_array(buffer: Any, writing: bool, kind: str) -> DataIterator:
    """Return the iterator over a numpy array or scalar, or refuse it. `kind` is its name in an error message.

    `writing` is true for a receive buffer, which must be writable and must not overlap itself.
    """
    if type(buffer) is not np.ndarray:
        check_values_stand_alone(buffer)
    if buffer.dtype.hasobject:
        raise objects_refused()
    array = np.asarray(buffer)
    if writing:
        if not array.flags.c_contiguous and overlaps_itself(array):
            raise InvalidParam(
                f"cannot receive into this {kind}, whose elements overlap in memory, as those of a broadcast array do;"
                " receive into a copy of it"
            )
        if isinstance(buffer, np.generic) or not array.flags.writeable:
            raise InvalidParam(f"cannot receive into a read-only {kind}; use a bytearray or a writable array")
    if not array.nbytes:
        return memoryview(bytearray())
    if array.dtype.names is not None and must_skip_gaps(buffer, writing):
        return Fields(np.atleast_1d(array))
    if array.flags.c_contiguous:
        # The array is viewed as bytes first, because numpy exports no buffer for some dtypes, such as dates.
        return array.reshape(-1).view(np.uint8).data
    return Strided(array)


def iterate_view(view: memoryview, writing: bool) -> DataIterator:
    """Return the iterator over a memoryview that is not contiguous, or whose elements are numpy records.

    Only the exporting array knows whether the gaps in its records are padding. So a view of a whole record array is
    handled as that array, and a view of a part is refused if the gaps would have to be skipped.
    """
    exporter = view.obj
    if isinstance(exporter, np.ndarray | np.void) and view.format.startswith("T"):
        if (view.shape, view.strides) == (exporter.shape, exporter.strides):
            return iterate_array(exporter, writing, "memoryview")
        if must_skip_gaps(exporter, writing):
            raise InvalidParam(
                "this memoryview is of records that leave out some fields, and does not say which; slice the array"
            )
    if view.c_contiguous:
        return view.cast("B")
    try:
        array = np.asarray(view)
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidParam(f"cannot use this memoryview of format {view.format!r}: {error}") from None
    return iterate_array(array, writing, "memoryview")
