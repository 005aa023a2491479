"""Data that the user's own code packs and unpacks (`ucp_dt_create_generic`)."""

import operator
from typing import Final, Protocol, runtime_checkable

from pyucp.base.errors import InvalidParam, UcpError
from pyucp.dt.iterator import FallibleIterator

# `pack` is offered at least this many bytes, unless fewer remain, so that it has room to write whole records.
_SMALLEST_PACK: Final = 8192


@runtime_checkable
class GenericBuffer(Protocol):
    """A buffer that packs and unpacks itself. Any object with these methods is one.

    A buffer that is only sent needs no `unpack`, and one that is only received into needs no `pack`. The methods are
    called from inside the stack, so they must not call pyucp. An exception that they raise ends the operation. If the
    object also has a `finish()` method, that is called once as each operation ends, however it ends.
    """

    def packed_size(self) -> int:
        """Return the number of bytes to send, or the most to receive. It is called once, as the operation is posted."""

    def pack(self, offset: int, view: memoryview) -> int:
        """Write the packed bytes from `offset` on into `view`, and return their number, which may be less than fits."""

    def unpack(self, offset: int, view: memoryview) -> object:
        """Take the packed bytes from `offset` on.

        The pieces may be cut anywhere and may come in any order. `view` is valid only during the call.
        """


class PackFailed(Exception):
    """Carries the error of a user's `pack`, or of a copy from a device, to the protocol that asked for the bytes."""

    def __init__(self, error: UcpError) -> None:
        self.error = error


class Generic(FallibleIterator):
    """The datatype iterator over a `GenericBuffer`.

    A protocol asks for exact ranges of bytes, whereas the user's `pack` may write more or fewer than one fragment
    needs. This class buffers the difference.
    """

    def __init__(self, buffer: GenericBuffer) -> None:
        self._buffer = buffer
        self._size = operator.index(buffer.packed_size())
        if self._size < 0:
            raise InvalidParam(f"{type(buffer).__name__}.packed_size() gave {self._size}")
        # These are the bytes that have been packed, starting at offset `_packed_from`. They are kept until a later
        # range is asked for, so that a fragment for which a lane had no room is not packed twice.
        self._packed = bytearray()
        self._packed_from = 0

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> memoryview:
        """Return the bytes of `span`, calling the user's `pack` for those that have not been packed yet."""
        start, stop, _ = span.indices(self._size)
        if start < self._packed_from:
            self._packed.clear()
        del self._packed[: max(0, start - self._packed_from)]
        self._packed_from = start
        try:
            while (offset := start + len(self._packed)) < stop:
                self._packed += self._pack(offset, min(max(stop - offset, _SMALLEST_PACK), self._size - offset))
        except Exception as exception:
            raise PackFailed(self._as_error("pack", exception)) from None
        return memoryview(self._packed[: stop - start])

    def __setitem__(self, span: slice, payload: bytes | memoryview) -> None:
        """Pass `payload` to the user's `unpack`.

        After a failure the rest of the message is discarded, so the sender is not affected.
        """
        if self._failure is None and len(payload):
            try:
                self._buffer.unpack(span.start or 0, memoryview(payload).toreadonly())
            except Exception as exception:
                self._failure = self._as_error("unpack", exception)

    def finish(self, error: UcpError | None) -> UcpError | None:
        """Call the user's `finish`, if there is one, and return the error that the operation should report."""
        try:
            if (finish := getattr(self._buffer, "finish", None)) is not None:
                finish()
        except Exception as exception:
            self._failure = self._failure or self._as_error("finish", exception)
        return error or self._failure

    def _pack(self, offset: int, room: int) -> memoryview:
        """Call the user's `pack` once. A count of 0 is refused, because the caller would then loop for ever."""
        view = memoryview(bytearray(room))
        count = self._buffer.pack(offset, view[:])
        if not hasattr(count, "__index__") or not 0 < count <= room:
            raise InvalidParam(
                f"{type(self._buffer).__name__}.pack() gave {count!r} at offset {offset} of {self._size};"
                f" it must give the number of bytes written, from 1 to {room}"
            )
        return view[:count]

    def _as_error(self, method: str, exception: Exception) -> UcpError:
        """Turn an exception of the user's code into a `UcpError` that has the exception as its cause."""
        if isinstance(exception, UcpError):
            return exception
        error = UcpError(f"{type(self._buffer).__name__}.{method}() raised {exception!r}")
        error.__cause__ = exception
        return error
