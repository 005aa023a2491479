"""Data that the user's own code packs and unpacks (`ucp_dt_create_generic`)."""

import operator
from typing import Final, Protocol, runtime_checkable

from pyucp.base.errors import InvalidParam, UcpError
from pyucp.dt.iterator import FallibleIterator

_SMALLEST_PACK: Final = 8192  # so that a packer which writes whole records is never left too little room for one


@runtime_checkable
class GenericBuffer(Protocol):
    """Any object with these methods is a buffer. One that is only sent, or only received into, may lack one.

    They are called from inside the stack, so they must not call pyucp. What they raise ends the operation.
    If there is a `finish()` method too, it is called once as each operation ends, however it ends.
    """

    def packed_size(self) -> int:
        """The bytes to send, or the most that can be received. Asked once, when the operation is posted."""

    def pack(self, offset: int, view: memoryview) -> int:
        """Write the packed bytes from `offset` on into `view`, and say how many. It need not be filled."""

    def unpack(self, offset: int, view: memoryview) -> object:
        """Take the packed bytes from `offset` on. They may be cut anywhere and come in any order; `view` is lent."""


class PackFailed(Exception):
    """Carries the error of a user's `pack` out to the protocol that asked for the bytes."""

    def __init__(self, error: UcpError) -> None:
        self.error = error


class Generic(FallibleIterator):
    def __init__(self, buffer: GenericBuffer) -> None:
        self._buffer = buffer
        self._size = operator.index(buffer.packed_size())
        if self._size < 0:
            raise InvalidParam(f"{type(buffer).__name__}.packed_size() gave {self._size}")
        self._packed = bytearray()  # kept, so that a fragment which a lane refuses is not packed twice
        self._packed_from = 0

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> memoryview:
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
        """After a failure the rest of the message is consumed unseen, so the sender is not affected."""
        if self._failure is None and len(payload):
            try:
                self._buffer.unpack(span.start or 0, memoryview(payload).toreadonly())
            except Exception as exception:
                self._failure = self._as_error("unpack", exception)

    def finish(self, error: UcpError | None) -> UcpError | None:
        """The operation ends, with `error` so far. Gives the error that it should report."""
        try:
            if (finish := getattr(self._buffer, "finish", None)) is not None:
                finish()
        except Exception as exception:
            self._failure = self._failure or self._as_error("finish", exception)
        return error or self._failure

    def _pack(self, offset: int, room: int) -> memoryview:
        view = memoryview(bytearray(room))
        count = self._buffer.pack(offset, view[:])
        if not hasattr(count, "__index__") or not 0 < count <= room:
            raise InvalidParam(
                f"{type(self._buffer).__name__}.pack() gave {count!r} at offset {offset} of {self._size};"
                f" it must give the number of bytes written, from 1 to {room}"
            )
        return view[:count]

    def _as_error(self, method: str, exception: Exception) -> UcpError:
        if isinstance(exception, UcpError):
            return exception
        error = UcpError(f"{type(self._buffer).__name__}.{method}() raised {exception!r}")
        error.__cause__ = exception
        return error
