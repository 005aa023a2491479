"""What the harness needs from a contender."""

import abc
import importlib.util
import json
import socket
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from benchmarks.trial import Trial

UCX_OVER_TCP = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
RESULT_MARK = "figures: "


class Contender(abc.ABC):
    name: ClassVar[str]
    settings: ClassVar[Mapping[str, str]] = {}  # added to the environment of its processes
    listens_everywhere: ClassVar[bool] = False  # if so, it runs in a private network or not at all

    @classmethod
    @abc.abstractmethod
    def missing(cls) -> str | None:
        """Why it cannot run here."""

    @classmethod
    @abc.abstractmethod
    def version(cls) -> str: ...

    @classmethod
    @abc.abstractmethod
    def measure(cls, trial: Trial) -> dict[str, float]:
        """A figure for each workload, by its key."""


class PythonContender(Contender):
    """Runs as two ranks of `benchmarks.rank`, with an instance in each. Rank 0 sends and keeps the time.

    Write each loop in the fastest ordinary way that the library allows.
    """

    needs: ClassVar[tuple[str, ...]] = ()  # importable modules
    pinned: ClassVar[bool] = True  # a CPU for each rank; not for those that block or use threads

    @classmethod
    def missing(cls) -> str | None:
        return next(
            (f"{module} is not installed" for module in cls.needs if not importlib.util.find_spec(module)), None
        )

    @classmethod
    def measure(cls, trial: Trial) -> dict[str, float]:
        for rank, control in enumerate(socket.socketpair()):
            with control:
                arguments = [cls.name, str(rank), str(control.fileno()), "quick" if trial.quick else "full"]
                trial.start([sys.executable, "-m", "benchmarks.rank", *arguments], pass_fds=[control.fileno()])
        (result,) = (line for line in trial.finish() if line.startswith(RESULT_MARK))
        return json.loads(result.removeprefix(RESULT_MARK))

    @abc.abstractmethod
    def __init__(self, rank: int, swap: Callable[[Any], Any]) -> None:
        """Connect. `swap` gives a JSON value to the other rank, and returns the one that it gave."""

    @abc.abstractmethod
    def ping(self, out: np.ndarray, into: np.ndarray, count: int) -> list[int]:
        """Make `count` round trips. Returns the time in ns before the first and after each."""

    @abc.abstractmethod
    def pong(self, buffer: np.ndarray, count: int) -> None:
        """Send back each of `count` messages."""

    @abc.abstractmethod
    def source(self, buffer: np.ndarray, window: int, count: int) -> None:
        """`count` times: send a window of messages, then wait for an 8-byte acknowledgement."""

    @abc.abstractmethod
    def sink(self, buffer: np.ndarray, window: int, count: int) -> None:
        """`count` times: receive a window of messages, then acknowledge them."""

    @abc.abstractmethod
    def close(self) -> None: ...
