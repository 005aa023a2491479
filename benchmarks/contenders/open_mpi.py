"""mpi4py's buffer API on Open MPI, over Open MPI's own transports."""

import functools
import os
import shutil
import subprocess
import sys
from time import perf_counter_ns as now

from benchmarks.contenders.base import OVER_TCP, PythonContender

DATA, ACK = 7, 8


@functools.cache
def launcher() -> str | None:
    """Open MPI's mpiexec, beside the interpreter or on PATH."""
    found = shutil.which("mpiexec", path=os.path.dirname(sys.executable) + os.pathsep + os.environ.get("PATH", ""))
    return found if found and b"Open" in subprocess.run([found, "--version"], capture_output=True).stdout else None


class Mpi4py(PythonContender):
    name = "mpi4py"
    needs = {"mpi4py": "mpi4py"}  # noqa: RUF012
    settings = OVER_TCP
    listens_everywhere = True
    rank_variable = "OMPI_COMM_WORLD_RANK"
    btl = "tcp"

    @classmethod
    def missing(cls):
        return super().missing() or (None if launcher() else "Open MPI's mpiexec is not beside Python or on PATH")

    @classmethod
    def version(cls):
        said = subprocess.run([launcher(), "--version"], capture_output=True, text=True).stdout
        return f"{super().version()}, {said.splitlines()[0]}"

    @classmethod
    def launch(cls, trial, argv):
        flags = "--allow-run-as-root --oversubscribe --bind-to none -n 2 --mca pml ob1"
        flags += f" --mca btl self,{cls.btl} --mca btl_tcp_if_include lo"
        flags += " --mca mpi_yield_when_idle 0 --mca coll basic,libnbc,self --mca osc ^ucx"
        trial.start([launcher(), *flags.split(), *argv])

    def __init__(self, rank, swap):
        import mpi4py

        mpi4py.rc.thread_level = "single"
        from mpi4py import MPI

        self.world, self.wait_all, self.close = MPI.COMM_WORLD, MPI.Request.Waitall, MPI.Finalize
        self.ack = bytearray(8)

    def ping(self, out, into, count):
        send, recv, stamps = self.world.Send, self.world.Recv, [now()]
        for _ in range(count):
            send(out, 1, DATA)
            recv(into, 1, DATA)
            stamps.append(now())
        return stamps

    def pong(self, buffer, count):
        send, recv = self.world.Send, self.world.Recv
        for _ in range(count):
            recv(buffer, 0, DATA)
            send(buffer, 0, DATA)

    def source(self, buffer, window, count):
        start = self.world.Isend
        for _ in range(count):
            self.wait_all([start(buffer, 1, DATA) for _ in range(window)])
            self.world.Recv(self.ack, 1, ACK)

    def sink(self, buffer, window, count):
        post = self.world.Irecv
        for _ in range(count):
            self.wait_all([post(buffer, 0, DATA) for _ in range(window)])
            self.world.Send(self.ack, 0, ACK)
