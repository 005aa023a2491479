"""Finds the libucp processes that can write to a FIFO. Their frames do not say, but each must have mapped it."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from pyucp.transports.posix import linux
from pyucp.transports.posix.segments import file_name


class Mappers:
    def __init__(self, nonce: int) -> None:
        self._file = file_name(nonce).encode()
        self._witness: int | None = None  # the last that was found, which spares a search while it lasts

    def any_libucp(self, pyucp_pids: Collection[int | None]) -> bool:
        """A process that is not known to run pyucp is taken for libucp, which may be linked in statically."""
        try:
            for pid in self._candidates():
                maps = _read_maps(pid)
                if self._file in maps and (b"/libuct" in maps or (pid not in pyucp_pids and pid != os.getpid())):
                    self._witness = pid
                    return True
        except OSError as error:  # to be out of descriptors says nothing of the peers
            if error.errno is None:  # from a signal handler
                raise
            return True
        return False

    def _candidates(self) -> Iterator[int]:
        if self._witness is not None:
            yield self._witness
        yield from sorted((int(name) for name in os.listdir("/proc") if name.isdigit()), reverse=True)


def _read_maps(pid: int) -> bytes:
    """Empty for a process that has ended, or that is another user's and so could not open the FIFO."""
    folder = Path("/proc", str(pid))
    try:
        return (folder / "maps").read_bytes() if folder.stat().st_uid == linux.this_user() else b""
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
