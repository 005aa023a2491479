"""The datatype iterator, which is all that a protocol knows of a buffer (`ucp_datatype_iter_t`).

The interface is Python's slicing, so a flat `memoryview` of bytes is itself the iterator for contiguous data, and the
common case needs no wrapper. Unlike libucp's iterator it keeps no position: the request holds the offset. The class of
an iterator is its datatype class in protocol selection.
"""

from typing import Protocol

from pyucp.base.errors import UcpError


class DataIterator(Protocol):
    """A buffer seen as a sequence of packed bytes, which can be read and written at any offset."""

    def __len__(self) -> int:
        """Return the packed size in bytes."""

    def __getitem__(self, span: slice, /) -> memoryview:
        """Pack the bytes of `span`. Contiguous data gives a view, not a copy."""

    def __setitem__(self, span: slice, payload: bytes | memoryview, /) -> None:
        """Unpack `payload` into the bytes of `span`."""


class FallibleIterator:
    """The base of the iterators whose writes can fail, as a user's `unpack` or a copy to a device can.

    A write does not raise such an error, because the receiver must go on consuming the message's fragments. The
    iterator keeps the first error until the operation ends.
    """

    _failure: UcpError | None = None

    def finish(self, error: UcpError | None) -> UcpError | None:
        """End an operation on this buffer. Return `error` if there is one, and otherwise any error of a write."""
        failure, self._failure = self._failure, None
        return error or failure


def finish(data: DataIterator, error: UcpError | None) -> UcpError | None:
    """Tell `data` that an operation on it has ended, and return the error that the operation should report.

    `error` is the operation's own error, if it has one, and takes precedence over an error that a write has left in the
    iterator.
    """
    return data.finish(error) if isinstance(data, FallibleIterator) else error
