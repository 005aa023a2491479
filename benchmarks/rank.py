"""One of the two processes of a Python contender. Rank 0 keeps the time, and tells rank 1 how much to do next.

Each workload warms up, then runs in batches for a fixed time. What arrived is then compared with what was sent.
"""

import faulthandler
import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.trial import LIMIT_SECONDS, cpu_of, leave_figures
from benchmarks.workloads import MIB

DWARFS_WAKING = 32 * MIB  # so many bytes take long enough to hide that the other rank was asleep


class Control:
    """The socket on which the ranks keep in step."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        # The other rank may be a line ahead. A text file would lose that line, since a write discards its read-ahead.
        self.unread = b""

    @classmethod
    def meet(cls, path: Path, rank: int) -> "Control":
        sock = socket.socket(socket.AF_UNIX)
        if rank == 0:
            while sock.connect_ex(str(path)):
                time.sleep(0.005)
            return cls(sock)
        with sock:
            sock.bind(str(path))
            sock.listen()
            return cls(sock.accept()[0])

    def swap(self, value: Any = None, meanwhile: Callable[[], object] | None = None) -> Any:
        """Give a value to the other rank, and return the one that it gave. Also a barrier."""
        self.sock.sendall(json.dumps(value).encode() + b"\n")
        while b"\n" not in self.unread:
            while meanwhile and not select.select([self.sock], [], [], 0)[0]:
                meanwhile()
            self.unread += self.sock.recv(65536) or sys.exit("the other rank has gone")
        line, _, self.unread = self.unread.partition(b"\n")
        return json.loads(line)


class Rank:
    def __init__(self, name: str, number: int, folder: Path, quick: bool) -> None:
        self.number, self.leads, self.quick = number, number == 0, quick
        self.seconds = 0.02 if quick else 0.2
        self.kind = CONTENDERS[name]
        self.kept: list[object] = []  # what a workload needs to stay alive
        self.swap = Control.meet(folder / "control", number).swap
        if self.kind.pinned:
            os.sched_setaffinity(0, {cpu_of(number)})
        if self.kind.warm_allocator:
            bytearray(20 * MIB)  # freed at once; glibc then stops using mmap for each large malloc
        self.connect()

    def connect(self) -> None:
        self.contender = self.kind(self.number, self.swap)
        self.swap()

    def reconnect(self) -> None:
        """Start again with empty queues."""
        self.swap()
        self.contender.close()
        self.kept.clear()
        self.connect()

    def lead(self, run: Callable[[int], Any], volume: int, share: float = 1.0) -> Iterator[tuple[int, float, Any]]:
        """Yield the count, the seconds and the result of each batch. `volume` is the bytes that `run(1)` sends.

        A batch that was too short is dropped, and the next is longer, so one slow start cannot fix the count.
        """
        seconds, count, batches = self.seconds * share, 1, 0
        self.time_batch(run, count, volume)
        deadline = time.perf_counter() + seconds
        while batches < (1 if self.quick else 3) or time.perf_counter() < deadline:
            took, result = self.time_batch(run, count, volume)
            if took < seconds / 25:
                count *= 2
            else:
                yield count, took, result
                batches += 1
        self.swap(0)

    def time_batch(self, run: Callable[[int], Any], count: int, volume: int) -> tuple[float, Any]:
        self.swap(count)
        if volume < DWARFS_WAKING:
            run(1)  # untimed: both ranks are awake after it
        start = time.perf_counter()
        result = run(count)
        return time.perf_counter() - start, result

    def follow(self, run: Callable[[int], None], volume: int) -> None:
        while count := self.swap():
            if volume < DWARFS_WAKING:
                run(1)
            run(count)


def main(name: str, folder: str, length: str, *keys: str) -> None:
    signal.alarm(LIMIT_SECONDS + 10)  # a spinning rank never outlives a killed harness for long
    faulthandler.register(signal.SIGTERM, chain=True)  # a trial that is stopped shows where each rank was
    kind = CONTENDERS[name]
    rank = Rank(name, int(os.environ[kind.rank_variable]), Path(folder), length == "quick")
    for workload in kind.workloads:
        if workload.key in keys:
            leave_figures(Path(folder), workload.run(rank))
    rank.swap()
    rank.contender.close()
    os._exit(0)  # some rivals take seconds to unwind their queues and threads


if __name__ == "__main__":
    main(*sys.argv[1:])
