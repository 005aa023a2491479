"""UCX's own benchmark, in C.

Its window slides, with no acknowledgement after each, which favours it a little. It reports a mean rate,
and does not check what it received.
"""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

from benchmarks.contenders.base import UCX_OVER_TCP, Contender
from benchmarks.trial import Trial, TrialFailed, cpu_of
from benchmarks.workloads import MIB, WORKLOADS, Workload

PORT = 13337  # always free, in a private network
SECONDS = 0.6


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
    settings = UCX_OVER_TCP
    listens_everywhere = True

    @classmethod
    def missing(cls):
        return None if newest_install() else "no ucx_perftest in $UCX_PREFIX/bin (or, with that unset, on PATH)"

    @classmethod
    def version(cls):
        return "UCX " + ".".join(map(str, newest_install()[0]))

    @classmethod
    def measure(cls, trial):
        figures = {}
        for workload in WORKLOADS:
            # It counts iterations, not seconds, so a short run sizes the real one.
            count = 16 if workload.size >= MIB else 100 * workload.window
            median, mean = cls.run(trial, workload, count)
            if not trial.quick:
                median, mean = cls.run(trial, workload, max(int(SECONDS / mean), 16))
            figures[workload.key] = workload.figure(median if workload.is_ping_pong else mean)
        return figures

    @staticmethod
    def run(trial: Trial, workload: Workload, count: int) -> tuple[float, float]:
        """The median and the mean seconds per message."""
        program = [str(newest_install()[1]), "-p", str(PORT)]
        trial.start([*program, "-c", str(cpu_of(1))])
        while not trial.network.listens_on(PORT):
            trial.pause()
        flags = {
            "-t": "tag_lat" if workload.is_ping_pong else "tag_bw",
            "-s": workload.size,
            "-O": workload.window,
            "-n": count,
            "-w": max(count // 10, 2),
            "-c": cpu_of(0),
        }
        trial.start([*program, "127.0.0.1", "-f", "-v", *(str(word) for pair in flags.items() for word in pair)])
        lines = trial.finish()
        for cells in (line.split(",") for line in lines):
            if cells[0].strip() == str(count):
                return float(cells[1]) / 1e6, float(cells[3]) / 1e6
        raise TrialFailed("ucx_perftest printed no result:\n" + "\n".join(lines))
