"""One of the two processes of a Python contender. Rank 0 keeps the time, and tells rank 1 how much to do next.

Each workload warms up, then runs in batches for a fixed time; its figure is the median. What arrived is
then compared with what was sent.
"""

import json
import os
import signal
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.contenders import CONTENDERS
from benchmarks.contenders.base import RESULT_MARK
from benchmarks.trial import LIMIT_SECONDS, cpu_of
from benchmarks.workloads import MIB, WORKLOADS, Workload


class Rank:
    def __init__(self, name: str, rank: int, control: socket.socket, quick: bool) -> None:
        self.rank = rank
        self.control = control.makefile("rw")
        self.seconds, self.shortest_batch = (0.06, 0.0025) if quick else (0.8, 0.02)
        contender = CONTENDERS[name]
        if contender.pinned:
            os.sched_setaffinity(0, {cpu_of(rank)})
        bytearray(20 * MIB)  # freed at once; glibc then stops using mmap for each large malloc
        self.contender = contender(rank, self.swap)

    def swap(self, value: Any = None) -> Any:
        """Give a value to the other rank, and return the one that it gave. Also a barrier."""
        print(json.dumps(value), file=self.control, flush=True)
        return json.loads(self.control.readline() or sys.exit("the other rank has gone"))

    def lead(self, run: Callable[[int], Any]) -> Iterator[tuple[int, float, Any]]:
        """Yield the count, the seconds and the result of each batch after the warm-up."""
        count = 1
        while self.time_batch(run, count)[0] < self.shortest_batch:
            count *= 2
        deadline = time.perf_counter() + self.seconds
        yield count, *self.time_batch(run, count)
        while time.perf_counter() < deadline:
            yield count, *self.time_batch(run, count)
        self.swap(0)

    def time_batch(self, run: Callable[[int], Any], count: int) -> tuple[float, Any]:
        self.swap(count)
        run(1)  # untimed: both ranks are awake after it
        start = time.perf_counter()
        result = run(count)
        return time.perf_counter() - start, result

    def follow(self, run: Callable[[int], None]) -> None:
        while count := self.swap():
            run(1)
            run(count)

    def measure(self, workload: Workload) -> float:
        """As rank 0: the seconds that one message takes."""
        out, window = pattern(workload.size), workload.window
        if workload.is_ping_pong:
            into = np.zeros_like(out)
            trips = [np.diff(stamps) for _, _, stamps in self.lead(lambda n: self.contender.ping(out, into, n))]
            check(into)
            return float(np.median(np.concatenate(trips))) / 2e9
        batches = self.lead(lambda n: self.contender.source(out, window, n))
        return statistics.median(seconds / (count * window) for count, seconds, _ in batches)

    def serve(self, workload: Workload) -> None:
        """As rank 1."""
        buffer = np.full(workload.size, 0, np.uint8)  # unlike `zeros`, this touches every page
        if workload.is_ping_pong:
            self.follow(lambda n: self.contender.pong(buffer, n))
        else:
            self.follow(lambda n: self.contender.sink(buffer, workload.window, n))
        check(buffer)

    def run(self) -> None:
        if self.rank == 0:
            figures = {workload.key: workload.figure(self.measure(workload)) for workload in WORKLOADS}
            print(RESULT_MARK + json.dumps(figures), flush=True)
        else:
            for workload in WORKLOADS:
                self.serve(workload)
        self.swap()
        self.contender.close()


def pattern(size: int) -> np.ndarray:
    """Bytes that are never zero, with a period that divides no fragment size."""
    return np.resize(np.arange(1, 252, dtype=np.uint8), size)


def check(received: np.ndarray) -> None:
    if not np.array_equal(received, pattern(received.size)):
        sys.exit("the bytes received are not the bytes sent")


if __name__ == "__main__":
    signal.alarm(LIMIT_SECONDS + 10)  # a spinning rank never outlives a killed harness for long
    name, rank, control, length = sys.argv[1:]
    Rank(name, int(rank), socket.socket(fileno=int(control)), length == "quick").run()
