"""What pyucp costs while it moves nothing: starting up, and waiting."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pyucp
from benchmarks.contenders.base import OVER_SHM
from benchmarks.contenders.ours import Ours
from benchmarks.trial import leave_figures

# A program of its own, because this module has imported too much already.
STARTUP = """
import time, numpy
def resident(): return next(int(line.split()[1]) for line in open("/proc/self/status") if line[:5] == "VmRSS") / 1024
memory, start = resident(), time.perf_counter()
import pyucp
worker = pyucp.Context().create_worker()
print([(time.perf_counter() - start) * 1000, resident() - memory])
"""


class Startup(Ours):
    """`import pyucp`, a context and a worker, once numpy is imported."""

    name = "startup"
    settings = {}  # noqa: RUF012
    workloads = (SimpleNamespace(key="startup"),)

    @classmethod
    def measure(cls, trial, workloads):
        trial.start([sys.executable, "-c", STARTUP])
        return dict(zip(("startup_ms", "startup_MiB"), json.loads(trial.finish()[-1]), strict=True))


class IdleRanks(Ours):
    """The busiest of eight connected ranks that wait for a message which never comes."""

    name = "idle-ranks"
    settings = OVER_SHM
    workloads = (SimpleNamespace(key="idle_ranks"),)

    @classmethod
    def measure(cls, trial, workloads):
        ranks, seconds = ("2", "0.1") if trial.quick else ("8", "0.5")
        trial.start([sys.executable, "-m", "pyucp", "run", "-n", ranks, __file__, str(trial.folder), seconds])
        return trial.figures()


def idle(folder: Path, seconds: float) -> None:
    import numpy as np

    with pyucp.cluster.join() as world:
        others = [rank for rank in range(world.size) if rank != world.rank]
        pyucp.wait_all([world.send(b"", rank) for rank in others] + [world.recv(bytearray(), rank) for rank in others])
        world.barrier().wait()
        never, start = world.recv(bytearray()), time.process_time()
        try:
            never.wait(seconds)
        except TimeoutError:
            busy = np.array([(time.process_time() - start) / seconds * 100])
        never.cancel()
        busiest = world.allreduce(busy, op="max").wait()
        if world.rank == 0:
            leave_figures(folder, {"idle_cpu_percent": float(busiest[0])})


if __name__ == "__main__":
    idle(Path(sys.argv[1]), float(sys.argv[2]))
