"""One contender's turn in one round: its processes, their environment and their deadline."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.network import PrivateNetwork

LIMIT_SECONDS = 90
CHECKOUT = Path(__file__).resolve().parent.parent


class TrialFailed(Exception):
    pass


class Trial(contextlib.ExitStack):
    """Whatever it started is gone when its block ends."""

    def __init__(self, network: PrivateNetwork | None, settings: Mapping[str, str], quick: bool) -> None:
        super().__init__()
        self.network = network
        self.quick = quick
        self._deadline = time.monotonic() + LIMIT_SECONDS
        self._log = self.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
        self._processes: list[subprocess.Popen] = []
        # Default settings for all, and no idle BLAS threads beside a spinning rank.
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(("UCX_", "PYUCP_"))}
        self._env |= {"OPENBLAS_NUM_THREADS": "1", **settings}

    def start(self, argv: list[str], pass_fds: Sequence[int] = ()) -> None:
        process = subprocess.Popen(
            self.network.command(argv) if self.network else argv,
            cwd=CHECKOUT,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=pass_fds,
        )
        self.callback(process.wait)
        self.callback(process.kill)
        self._processes.append(process)

    def pause(self) -> None:
        """Let the processes run a little. Raises if one has failed, or time is up."""
        if any(process.poll() for process in self._processes):
            raise TrialFailed("\n".join(self._take_output()[-20:]) or "a process ended without a word")
        if time.monotonic() > self._deadline:
            raise TrialFailed(f"stopped after {LIMIT_SECONDS} s")
        time.sleep(0.05)

    def finish(self) -> list[str]:
        """Wait for every process to succeed, and return the lines that they printed."""
        while not all(process.poll() == 0 for process in self._processes):
            self.pause()
        return self._take_output()

    def _take_output(self) -> list[str]:
        self._log.seek(0)
        lines = self._log.read().splitlines()
        self._log.truncate(0)
        return lines


def cpu_of(rank: int) -> int:
    """A CPU for each of two spinning processes."""
    cpus = sorted(os.sched_getaffinity(0))
    return cpus[rank % len(cpus)]
