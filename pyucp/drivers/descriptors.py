"""The descriptors of one driver, as bare numbers, so that they can be found after a fork or a collection."""

import os
import stat


class Descriptors:
    """It refers to nothing of the worker's, and so may outlive the worker without keeping it alive."""

    def __init__(self) -> None:
        self.watched: dict[int, int] = {}  # the events, by descriptor
        self._unwatched: dict[int, int] = {}  # the inode, by descriptor

    def note_unwatched(self, fd: int) -> None:
        """Most sockets are closed next. That of a paused origin stays open, which only its inode can show later."""
        if inode := _inode_of_socket(fd):
            self._unwatched[fd] = inode

    def still_open(self) -> set[int]:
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
