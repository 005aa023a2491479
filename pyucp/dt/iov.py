"""A list of buffers, taken as one sequence of bytes (`ucp_dt_make_iov`)."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from pyucp.base.errors import UcpError
from pyucp.dt.iterator import DataIterator, FallibleIterator, finish


class Iov(FallibleIterator):
    """The datatype iterator that joins the iterators of several buffers end to end."""

    def __init__(self, parts: Sequence[DataIterator]) -> None:
        self.parts = [part for part in parts if len(part)]
        self._starts = [0, *accumulate(map(len, self.parts))]  # This holds each part's offset, and then the total size.

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> memoryview:
        """Return the bytes of `span`. They are joined in a copy only if they come from more than one part."""
        pieces = [part[piece] for part, piece in self._pieces(span)]
        return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))

    def __setitem__(self, span: slice, payload: bytes | memoryview) -> None:
        rest = memoryview(payload)
        for part, piece in self._pieces(span):
            size = piece.stop - piece.start
            part[piece], rest = rest[:size], rest[size:]

    def finish(self, error: UcpError | None) -> UcpError | None:
        """End the operation on every part, and return the first error."""
        for part in self.parts:
            error = finish(part, error)
        return error

    def _pieces(self, span: slice) -> Iterator[tuple[DataIterator, slice]]:
        """Yield each part that `span` touches, with the slice of that part which it covers."""
        start, stop, _ = span.indices(len(self))
        index = bisect_right(self._starts, start) - 1
        while start < stop:
            base, end = self._starts[index], min(stop, self._starts[index + 1])
            yield self.parts[index], slice(start - base, end - base)
            start, index = end, index + 1
