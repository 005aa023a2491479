"""What the harness needs from a contender."""

import abc
import importlib.metadata
import importlib.util
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from benchmarks.trial import Trial
from benchmarks.workloads import BASICS, Figures

OVER_TCP = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
# Where Yama is on, libucp and Open MPI let their peers read them without being asked, and pyucp must be asked.
OVER_SHM = {"UCX_TLS": "posix,cma", "UCX_NET_DEVICES": "lo", "PYUCP_CMA_ALLOW_PTRACE": "y"}


class Contender(abc.ABC):
    name: ClassVar[str]
    workloads: ClassVar[Sequence[Any]] = BASICS
    settings: ClassVar[Mapping[str, str]] = {}  # added to the environment of its processes
    listens_everywhere: ClassVar[bool] = False  # if so, it runs in a private network or not at all

    @classmethod
    def variant(cls, name: str, **changes: object) -> type["Contender"]:
        """The same contender under another name, with other class attributes."""
        return type(cls.__name__, (cls,), {"name": name, **changes})

    @classmethod
    @abc.abstractmethod
    def missing(cls) -> str | None:
        """Why it cannot run here."""

    @classmethod
    @abc.abstractmethod
    def version(cls) -> str: ...

    @classmethod
    @abc.abstractmethod
    def measure(cls, trial: Trial, workloads: Sequence[Any]) -> Figures:
        """The figures of these, which are among its own workloads."""


class PythonContender(Contender):
    """Runs as two ranks of `benchmarks.rank`, with an instance in each. Rank 0 sends and keeps the time.

    Write each loop in the fastest ordinary way that the library allows.
    """

    needs: ClassVar[Mapping[str, str]] = {}  # importable modules, and the distribution that has each
    pinned: ClassVar[bool] = True  # a CPU for each rank; not for those that block or use threads
    warm_allocator: ClassVar[bool] = True
    rank_variable: ClassVar[str] = "BENCHMARK_RANK"

    @classmethod
    def missing(cls) -> str | None:
        absent = (package for module, package in cls.needs.items() if not importlib.util.find_spec(module))
        return next((f"{package} is not installed" for package in absent), None)

    @classmethod
    def version(cls) -> str:
        return ", ".join(map(_release, cls.needs.values())) or f"Python {platform.python_version()}"

    @classmethod
    def measure(cls, trial: Trial, workloads: Sequence[Any]) -> Figures:
        arguments = [cls.name, str(trial.folder), "quick" if trial.quick else "full"]
        cls.launch(trial, [sys.executable, "-m", "benchmarks.rank", *arguments, *(each.key for each in workloads)])
        return trial.figures()

    @classmethod
    def launch(cls, trial: Trial, argv: list[str]) -> None:
        for rank in "01":
            trial.start(argv, **{cls.rank_variable: rank})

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

    def close(self) -> None:
        """Only what the end of the process would not do."""


def _release(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:  # installed under another name
        return package
