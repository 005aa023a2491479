"""Writes events as JSON Lines, in the format that docs/tracing.md describes.

The first line names the format and its version, each further line is one event, and a last line marks the end. An
event's class and field names are its names in the file, so renaming one would break the reading of old traces.
"""

import enum
import itertools
import json
import logging
import os
import platform
import re
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

import attrs

from pyucp.base.errors import ConfigError
from pyucp.base.version import __version__
from pyucp.tracing.trace import Event, WorkerClosed

logger = logging.getLogger("pyucp")

FORMAT: Final = "pyucp-trace"
VERSION: Final = 1
SUFFIX: Final = ".jsonl"

_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode
_field_names: Final[dict[type[Event], tuple[str, ...]]] = {}


def as_record(event: Event) -> dict[str, Any]:
    """Return an event in the form that it has in a file, with bytes in hex and enums by name."""
    kind = type(event)
    if kind not in _field_names:
        _field_names[kind] = tuple(field.name for field in attrs.fields(kind))
    record: dict[str, Any] = {"event": kind.__name__}
    for name in _field_names[kind]:
        value = getattr(event, name)
        if type(value) in (int, str, float):
            record[name] = value
        elif isinstance(value, bytes | bytearray | memoryview):
            record[name] = value.hex()
        else:
            record[name] = value.name if isinstance(value, enum.Enum) else value
    return record


def as_line(record: Mapping[str, Any]) -> bytes:
    return _encode(record).encode() + b"\n"


def first_line(source: str, **facts: object) -> bytes:
    """Return the line that opens a trace. `source` is "process", "simulation" or "capture"."""
    return as_line({"format": FORMAT, "version": VERSION, "pyucp": __version__, "source": source, **facts})


def last_line() -> bytes:
    """Return the line that ends a trace, by which a reader tells a whole file from one whose writer was killed."""
    return as_line({"end": True})


class TraceFile:
    """A new trace file in the directory that PYUCP_TRACE names.

    Each event is written to the operating system at once, with no buffering. A process that hangs and is killed is the
    one most worth tracing, and this way it loses no events.
    """

    def __init__(self, directory: str, name: str, *, simulated: bool = False) -> None:
        try:
            self.path, self._descriptor = _create(Path(directory).expanduser(), name)
        except (OSError, ValueError, RuntimeError) as error:
            raise ConfigError(f"cannot record a trace in {directory!r}: {error}") from None
        self._closer = weakref.finalize(self, os.close, self._descriptor)
        # The file stays open at exit, because other exit handlers may still close workers and so emit events.
        self._closer.atexit = False
        if simulated:
            self._write(first_line("simulation"))
        else:
            # The epoch is the Unix time at which the events' clock read zero. A reader aligns hosts by it.
            epoch = time.time() - time.perf_counter()
            self._write(first_line("process", host=platform.node(), pid=os.getpid(), epoch=epoch))

    def write(self, event: Event) -> None:
        self._write(as_line(as_record(event)))

    def write_until_closed(self, event: Event) -> None:
        """Write an event, and close the file after `WorkerClosed`. This is the listener for a file of one worker."""
        self.write(event)
        if type(event) is WorkerClosed:
            self.close()

    def close(self) -> None:
        self._write(last_line())
        self._closer()

    def _write(self, line: bytes) -> None:
        if not self._closer.alive:
            return
        try:
            while line:
                line = line[os.write(self._descriptor, line) :]
        # A full disk ends the trace, but must not end the program that is being traced.
        except OSError as error:
            logger.warning("the trace %s ends here: %s", self.path, error)
            self._closer()


def _create(directory: Path, name: str) -> tuple[Path, int]:
    """Create a file that is named for the worker and the process, and return its path and descriptor.

    An existing file is never reused, because ranks on several machines may share the directory and a process id.
    """
    directory.mkdir(parents=True, exist_ok=True)
    stem = f"{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:64]}.{os.getpid()}"
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    copies = itertools.count(2)
    path = directory / f"{stem}{SUFFIX}"
    while True:
        try:
            # Only the owner may read a trace, since it holds ids and addresses, and payloads on request.
            return path, os.open(path, flags, 0o600)
        except FileExistsError:
            path = directory / f"{stem}.{next(copies)}{SUFFIX}"
