"""A descriptor that any thread, or a signal handler, can make readable."""

import socket


class Bell:
    """Rings merge, and it stays readable until it is silenced."""

    def __init__(self) -> None:
        self._ear, self._rope = socket.socketpair()  # Windows can select on nothing but sockets
        self._ear.setblocking(False)
        self._rope.setblocking(False)

    def fileno(self) -> int:
        return self._ear.fileno()

    def ring(self) -> None:
        try:
            self._rope.send(b"\0")
        except OSError:
            pass  # full, and so ringing already; or closed, and so nobody listens

    def silence(self) -> None:
        try:
            self._ear.recv(65536)
        except BlockingIOError:
            pass

    def close(self) -> None:
        self._rope.close()
        self._ear.close()
