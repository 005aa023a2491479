"""Finds the libucp processes that can write to a FIFO. Their frames do not say, but each must have mapped it."""

import os
from collections.abc import Iterator
from pathlib import Path

from pyucp.transports.posix import linux
from pyucp.transports.posix.segments import file_name


class Mappers:
    def __init__(self, nonce: int, size: int) -> None:
        self._file = file_name(nonce).encode()
        self._size = size
        self.witness: int | None = None  # the last that was found, which spares a search while it lasts

    def any_libucp(self) -> bool:
        try:
            self.witness = next(filter(self._is_writer, self._candidates()), None)
        except OSError as error:  # to be out of descriptors says nothing of the peers
            if error.errno is None:  # from a signal handler
                raise
            return True
        return self.witness is not None

    def _candidates(self) -> Iterator[int]:
        if self.witness is not None:
            yield self.witness
        yield from sorted((int(name) for name in os.listdir("/proc") if name.isdigit()), reverse=True)

    def _is_writer(self, pid: int) -> bool:
        """A writer maps the slots without their buffers. The owner and its forked children map the whole file."""
        maps = _read_maps(pid)
        if self._file not in maps:
            return False
        spans = (line.partition(b" ")[0].split(b"-") for line in maps.splitlines() if self._file in line)
        return any(int(stop, 16) - int(start, 16) < self._size for start, stop in spans)


def _read_maps(pid: int) -> bytes:
    """Empty for a process that has ended, or that is another user's and so could not open the FIFO."""
    folder = Path("/proc", str(pid))
    try:
        return (folder / "maps").read_bytes() if folder.stat().st_uid == linux.this_user() else b""
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
