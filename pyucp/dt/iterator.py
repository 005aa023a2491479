"""The datatype iterator: all that a protocol knows of a buffer.

It is spelt as slicing, so a flat `memoryview` of bytes is the iterator for contiguous data, and the
common case pays for no wrapper. The class of an iterator is its datatype class in protocol selection.
"""

from typing import Protocol

from pyucp.base.errors import UcpError


class DataIterator(Protocol):
    def __len__(self) -> int:
        """The packed size in bytes."""

    def __getitem__(self, span: slice, /) -> memoryview:
        """Pack the bytes of `span`. Contiguous data gives a view, not a copy."""

    def __setitem__(self, span: slice, payload: bytes | memoryview, /) -> None:
        """Unpack `payload` into the bytes of `span`."""


class FallibleIterator:
    _failure: UcpError | None = None

    def finish(self, error: UcpError | None) -> UcpError | None:
        failure, self._failure = self._failure, None
        return error or failure


def finish(data: DataIterator, error: UcpError | None) -> UcpError | None:
    """An operation on `data` ends, with `error` so far. Gives the error that it should report.

    A write to an iterator never raises. One that can fail, as a user's `unpack` or a device's copy can, says so here.
    """
    return data.finish(error) if isinstance(data, FallibleIterator) else error
