"""UCX's own benchmark, in C, against itself or against `pyucp perftest`.

Its window slides, with no acknowledgement after each, which favours it a little. It reports a mean rate,
and does not check what it received.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.contenders.base import OVER_TCP, Contender
from benchmarks.trial import Trial, TrialFailed, cpu_of
from benchmarks.workloads import MIB, PingPong, Window

PORT = 13337  # always free, in a private network
SECONDS = 0.2
RAISED_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}

_paces: dict[tuple[str, str], float] = {}  # seconds per message, when a contender last ran a workload


@functools.cache
def newest_install() -> tuple[tuple[int, ...], Path] | None:
    """The release and the program: under a prefix that UCX_PREFIX lists or, without that, on PATH."""
    prefixes = filter(None, os.environ.get("UCX_PREFIX", "").split(os.pathsep))
    folders = [os.path.join(prefix, "bin") for prefix in prefixes] or [None]
    programs = [Path(found).absolute() for folder in folders if (found := shutil.which("ucx_perftest", path=folder))]
    return max(((release_of(program), program) for program in programs), default=None)


def release_of(program: Path) -> tuple[int, ...]:
    said = subprocess.run([program.with_name("ucx_info"), "-v"], capture_output=True, text=True, check=True).stdout
    return tuple(map(int, re.search(r"(\d+)\.(\d+)\.(\d+)", said).groups()))


class StockPerftest(Contender):
    name = "ucx_perftest"
    settings = OVER_TCP
    listens_everywhere = True
    pyucp_role = None  # or "client", which sends, or "server"

    @classmethod
    def missing(cls):
        return None if newest_install() else "no ucx_perftest in $UCX_PREFIX/bin (or, with that unset, on PATH)"

    @classmethod
    def version(cls):
        return "UCX " + ".".join(map(str, newest_install()[0]))

    @classmethod
    def measure(cls, trial, workloads):
        figures = {}
        for workload in workloads:
            # It counts iterations, not seconds, so each run sizes the next.
            pace = cls.name, workload.key
            if trial.quick or pace not in _paces:
                median, _paces[pace] = cls.run(trial, workload, 4 if workload.size >= MIB else 200)
            if not trial.quick:
                median, _paces[pace] = cls.run(trial, workload, max(int(SECONDS / _paces[pace]), 16))
            figures[workload.key] = workload.figure(median if isinstance(workload, PingPong) else _paces[pace])
        return figures

    @classmethod
    def program(cls, role: str) -> list[str]:
        release, path = newest_install()
        if role == cls.pyucp_role:
            return [sys.executable, "-m", "pyucp", "perftest", "--peer-release", f"{release[0]}.{release[1]}"]
        return [str(path)]

    @classmethod
    def run(cls, trial: Trial, workload: PingPong | Window, count: int) -> tuple[float, float]:
        """The median and the mean seconds per message."""
        trial.start([*cls.program("server"), "-p", str(PORT), "-c", str(cpu_of(1))])
        while not trial.network.listens_on(PORT):
            trial.pause()
        test = ["-t", "tag_lat"] if isinstance(workload, PingPong) else ["-t", "tag_bw", "-O", workload.window]
        flags = [*test, "-s", workload.size, "-n", count, "-w", max(count // 10, 2), "-p", PORT, "-c", cpu_of(0)]
        trial.start([*cls.program("client"), "127.0.0.1", "-f", "-v", *map(str, flags)])
        lines = trial.finish()
        for cells in (line.split(",") for line in lines):
            if cells[0].strip() == str(count):
                return float(cells[1]) / 1e6, float(cells[3]) / 1e6
        raise TrialFailed("the client printed no result:\n" + "\n".join(lines))
