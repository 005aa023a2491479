"""One contender's turn in one round: its processes, their environment and their deadline."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping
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
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="pyucp-bench-")))
        self._log = self.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
        self._processes: list[subprocess.Popen] = []
        # Default settings for all, and no idle BLAS threads beside a spinning rank.
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(("UCX_", "PYUCP_"))}
        self._env |= {"OPENBLAS_NUM_THREADS": "1", **settings}

    def start(self, argv: list[str], **settings: str) -> None:
        process = subprocess.Popen(
            self.network.command(argv) if self.network else argv,
            cwd=CHECKOUT,
            env=self._env | settings,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        self.callback(stop, process)
        self._processes.append(process)

    def pause(self) -> None:
        """Let the processes run a little. Raises if one has failed, or time is up."""
        if any(process.poll() for process in self._processes):
            raise TrialFailed("\n".join(self._take_output()[-20:]) or "a process ended without a word")
        if time.monotonic() > self._deadline:
            for process in self._processes:
                stop(process)
            raise TrialFailed("\n".join([f"stopped after {LIMIT_SECONDS} s", *self._take_output()[-40:]]))
        time.sleep(0.02)

    def finish(self) -> list[str]:
        """Wait for every process to succeed, and return the lines that they printed."""
        while not all(process.poll() == 0 for process in self._processes):
            self.pause()
        return self._take_output()

    def figures(self) -> dict[str, float]:
        """Wait for every process to succeed, and return what they gave to `leave_figures`."""
        self.finish()
        lines = (self.folder / "figures").read_text().splitlines()
        return {key: value for line in lines for key, value in json.loads(line).items()}

    def _take_output(self) -> list[str]:
        self._log.seek(0)
        lines = self._log.read().splitlines()
        self._log.truncate(0)
        return lines


def stop(process: subprocess.Popen) -> None:
    process.terminate()  # a launcher passes this on to its ranks
    try:
        process.wait(3)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def leave_figures(folder: Path, figures: Mapping[str, float]) -> None:
    """For the processes of a trial."""
    with open(folder / "figures", "a") as file:
        file.write(json.dumps(figures) + "\n")


def cpu_of(rank: int) -> int:
    """A CPU for each of two spinning processes."""
    cpus = sorted(os.sched_getaffinity(0))
    return cpus[rank % len(cpus)]
