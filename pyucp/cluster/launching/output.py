"""Forwards what ranks print, in whole lines that each start with the rank."""

import os
import threading
import time
from collections.abc import Callable
from typing import IO

MAX_LINE = 16 * 1024 * 1024
"""A longer line is broken, so that a rank cannot fill the launcher's memory."""

SILENCE = 1.0
"""Seconds after which a pipe that outlives its rank is given up: a process that escaped holds it open."""

STDOUT, STDERR = 1, 2


class Forwarder:
    """Copies one pipe to one of the launcher's descriptors, as bytes. A thread, since Windows cannot select a pipe."""

    _writing = threading.Lock()  # one for all: standard output and standard error are often the same file

    def __init__(self, pipe: IO[bytes], label: str, descriptor: int, on_error: Callable[[OSError], object]) -> None:
        self._pipe = pipe
        self._label = label.encode()
        self._descriptor = descriptor
        self._on_error = on_error
        self._reading_since: float | None = None
        self._thread = threading.Thread(target=self._forward, name=f"output {label}", daemon=True)
        self._thread.start()

    def drained(self, since: float, timeout: float) -> bool:
        """Whether all that was written before the time `since` has been forwarded, waiting a little for that."""
        self._thread.join(timeout)
        reading_since = self._reading_since
        silent = reading_since is not None and time.monotonic() > max(since, reading_since) + SILENCE
        return silent or not self._thread.is_alive()

    def _forward(self) -> None:
        with self._pipe:
            while line := self._read_line():
                try:
                    self._write(self._label + line.removesuffix(b"\n") + b"\n")
                except OSError as error:
                    self._on_error(error)  # and read on, so that the rank is not blocked while it is stopped

    def _read_line(self) -> bytes:
        self._reading_since = time.monotonic()
        line = self._pipe.readline(MAX_LINE)
        self._reading_since = None
        return line

    def _write(self, line: bytes) -> None:
        # Not through sys.stdout: Python aborts at exit if a thread is stuck there, behind a pager for instance.
        rest = memoryview(line)
        with self._writing:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
