"""A descriptor that any thread, or a signal handler, can make readable (`ucs_async_pipe_t`)."""

import socket


class WakeupPipe:
    """A pipe that is readable from the first `push` until the next `drain`, however many pushes there are."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()  # Windows can select on nothing but sockets.
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def push(self) -> None:
        """Make the descriptor readable."""
        try:
            self._writer.send(b"\0")
        except OSError:
            pass  # A full pipe is readable already, and nobody sleeps on a closed one.

    def drain(self) -> None:
        """Undo all the pushes so far."""
        try:
            self._reader.recv(65536)
        except BlockingIOError:
            pass

    def close(self) -> None:
        self._writer.close()
        self._reader.close()
