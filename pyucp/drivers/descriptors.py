"""The descriptors of one driver, as bare numbers, so that they can be found after a fork or a collection."""

import os
import stat


class Descriptors:
    """The descriptors that a driver watches or has watched.

    This refers to nothing of the worker's, so a finalizer may hold it without keeping the worker alive.
    """

    def __init__(self) -> None:
        self.watched: dict[int, int] = {}  # This maps each watched descriptor to its events.
        self._unwatched: dict[int, int] = {}  # This maps each socket that is no longer watched to its inode.

    def note_unwatched(self, fd: int) -> None:
        """Remember a socket whose watch has ended.

        Most such sockets are closed next, but that of a paused sender stays open. Since numbers are used again, only
        the inode can show later whether the descriptor is still the same socket.
        """
        if inode := _inode_of_socket(fd):
            self._unwatched[fd] = inode

    def still_open(self) -> set[int]:
        """The descriptors that are open and still belong to the worker."""
        return {*self.watched, *(fd for fd, inode in self._unwatched.items() if _inode_of_socket(fd) == inode)}

    def clear(self) -> None:
        self.watched.clear()
        self._unwatched.clear()


def _inode_of_socket(fd: int) -> int | None:
    try:
        status = os.fstat(fd)
    except OSError:
        return None
    return status.st_ino if stat.S_ISSOCK(status.st_mode) else None
