"""This module forwards what ranks print, in whole lines that each start with the rank's number."""

import os
import threading
import time
from collections.abc import Callable
from typing import IO

MAX_LINE = 16 * 1024 * 1024
"""A longer line is broken, so that a rank cannot fill the launcher's memory."""

SILENCE = 1.0
"""A pipe is given up after this many idle seconds once the ranks have ended. A surviving child holds it open."""

STDOUT, STDERR = 1, 2


class Forwarder:
    """A forwarder copies one of a rank's pipes to one of the launcher's descriptors, as bytes.

    Each has a thread, because Windows cannot select on a pipe.
    """

    # All forwarders share one lock, because standard output and standard error are often the same file.
    _writing = threading.Lock()

    def __init__(self, pipe: IO[bytes], label: str, descriptor: int, on_error: Callable[[OSError], object]) -> None:
        self._pipe = pipe
        self._label = label.encode()
        self._descriptor = descriptor
        self._on_error = on_error
        self._reading_since: float | None = None  # This is when the current read began, or None between reads.
        self._thread = threading.Thread(target=self._forward, name=f"output {label}", daemon=True)
        self._thread.start()

    def drained(self, since: float, timeout: float) -> bool:
        """Return whether all that was written before the time `since` is forwarded. Wait `timeout` at most."""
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
                    # Reading goes on, so that a full pipe does not block the rank while it is being stopped.
                    self._on_error(error)

    def _read_line(self) -> bytes:
        self._reading_since = time.monotonic()
        line = self._pipe.readline(MAX_LINE)
        self._reading_since = None
        return line

    def _write(self, line: bytes) -> None:
        # `sys.stdout` is avoided, because Python aborts at exit if a thread is stuck in it, as it may be behind a
        # pager.
        rest = memoryview(line)
        with self._writing:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
