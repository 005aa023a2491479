"""A stash is the worker's own buffer for a message whose data is coming while no receive wants it.

There are two such cases. A receive may be cancelled in the middle of its message, and must return the user's buffer.
And flow control may fetch a held-back message before its receive is posted.
"""

from typing import Final

from pyucp.base.errors import UcpError
from pyucp.dt.iterator import DataIterator
from pyucp.proto.request import OnEnd

_SMALL: Final = 65536


class Stash:
    """A buffer, and the receive that waits for it, if any.

    Whoever fills `view` calls `on_filled`. A receive may ask for the data before that or after it.
    """

    __slots__ = ("_error", "_taker", "filled", "view")

    def __init__(self, view: memoryview) -> None:
        self.view = view
        self.filled = False
        self._error: UcpError | None = None
        self._taker: tuple[DataIterator, OnEnd] | None = None

    @classmethod
    def copy_of(cls, buffer: DataIterator, length: int) -> "Stash":
        """Make a stash that starts with whatever has landed in a receive's buffer so far."""
        stash = cls(allocate(length))
        stash.view[:] = buffer[:length]
        return stash

    def forget_taker(self) -> None:
        """Drop the receive that waits for the data, because it too has been cancelled."""
        self._taker = None

    def on_filled(self, error: UcpError | None) -> None:
        """Note that the data is all here, or lost with `error`, and pass it to the receive that waits."""
        self.filled, self._error = True, error
        if self._taker is not None:
            self.empty_into(*self._taker)
            self._taker = None

    def empty_into(self, destination: DataIterator, on_end: OnEnd) -> None:
        """Copy the data as soon as it is all here, and then call `on_end`, with the error if it was lost."""
        if not self.filled:
            self._taker = destination, on_end
            return
        if self._error is None:
            destination[: len(self.view)] = self.view
        on_end(self._error)


def allocate(length: int) -> memoryview:
    """Make a writable buffer for a message of `length` bytes."""
    if length < _SMALL:
        return memoryview(bytearray(length))
    import numpy as np  # numpy leaves the pages untouched, so a claimed length costs nothing until the data comes.

    return np.empty(length, np.uint8).data
