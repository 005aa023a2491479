"""What contenders are asked to do. `run` is called in both ranks, and returns the figures that this one took."""

import itertools
import statistics
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import numpy as np

if TYPE_CHECKING:
    from benchmarks.rank import Rank

KIB, MIB = 1 << 10, 1 << 20
Figures = dict[str, float]


def warm_up_messages(size: int) -> int:
    """How many go untimed. In a FIFO's first lap at a new size, each touches fresh pages of shared memory."""
    return 256 if size < MIB else 1


@attrs.frozen
class PingPong:
    """Half the median round trip, in microseconds."""

    key: str
    size: int = 8
    share: float = 1.0  # of the time that a workload usually gets

    def run(self, rank: "Rank") -> Figures:
        contender, into = rank.contender, blank(self.size)
        warm_up = 1 if rank.quick else warm_up_messages(self.size)
        if rank.leads:
            out = pattern(self.size)
            contender.ping(out, into, warm_up)
            batches = rank.lead(lambda count: contender.ping(out, into, count), self.size, self.share)
            trips = np.concatenate([np.diff(stamps) for _, _, stamps in batches])
            figures = {self.key: self.figure(float(np.median(trips)) / 2e9)}
        else:
            contender.pong(into, warm_up)
            rank.follow(lambda count: contender.pong(into, count), self.size)
            figures = {}
        check(into)
        return figures

    def figure(self, seconds_per_message: float) -> float:
        return seconds_per_message * 1e6


@attrs.frozen
class Window:
    """A window of sends, then an 8-byte acknowledgement. Messages a second if small, else 10**6 bytes a second."""

    key: str
    size: int
    window: int

    def run(self, rank: "Rank") -> Figures:
        if rank.leads:
            out = pattern(self.size)
            batches = rank.lead(lambda count: rank.contender.source(out, self.window, count), self.size * self.window)
            seconds = statistics.median(took / (count * self.window) for count, took, _ in batches)
            return {self.key: self.figure(seconds)}
        into = blank(self.size)
        rank.follow(lambda count: rank.contender.sink(into, self.window, count), self.size * self.window)
        check(into)
        return {}

    def figure(self, seconds_per_message: float) -> float:
        return (self.size / 1e6 if self.size >= MIB else 1) / seconds_per_message


@attrs.frozen
class IdleEndpoints:
    """The 8-byte latency of one endpoint, before and after many others are connected and then left alone."""

    key: str = "idle_endpoints"
    count: int = 500

    def run(self, rank: "Rank") -> Figures:
        alone = PingPong("alone_us").run(rank)
        rank.contender.open_idle_endpoints(self.count // 10 if rank.quick else self.count)
        return alone | PingPong("crowded_us").run(rank)


@attrs.frozen
class DeepQueue:
    """The receiver's CPU time for a match, in microseconds, behind a queue of older entries that never match.

    Tags have a source above bit 32, as in MPI. The mask leaves that out, as MPI_ANY_SOURCE does. The newest
    entries are matched last first. For posted receives the time includes reading the messages from the socket.
    """

    queue: str  # "unexpected" or "posted"
    kinds: tuple[str, ...]  # "exact" or "masked". Unexpected messages serve both, and take seconds to queue

    DEPTHS = (100, 100_000)
    BATCH, REPEATS = 20, 9
    ANY_SOURCE = (1 << 32) - 1 | 0xFFFF << 48
    TOKEN = 1

    @property
    def key(self) -> str:
        return "_".join([self.queue, *self.kinds])

    def run(self, rank: "Rank") -> Figures:
        rank.reconnect()
        figures, queued, fresh = {}, 0, itertools.count(1 << 24)
        for depth in self.DEPTHS:
            reached = min(depth, 1000) if rank.quick else depth
            self.fill(rank, [self.tag(100 + number) for number in range(queued, reached)])
            queued = reached
            for kind in self.kinds:
                batches = [[self.tag(next(fresh)) for _ in range(self.BATCH)] for _ in range(self.REPEATS)]
                seconds = statistics.median([self.match(rank, kind, tags) for tags in batches])
                figures[f"{self.queue}_{kind}_{depth}_us"] = seconds / self.BATCH * 1e6
        return {} if rank.leads else figures

    def tag(self, number: int) -> int:
        return (number % 64) << 32 | number

    def post(self, rank: "Rank", kind: str, buffer: np.ndarray, tag: int) -> object:
        if kind == "masked":
            return rank.contender.post(buffer, tag, self.ANY_SOURCE)
        return rank.contender.post(buffer, tag)

    def fill(self, rank: "Rank", tags: list[int]) -> None:
        buffer = blank(8)
        if self.queue == "unexpected":
            self.deliver(rank, tags)
        elif not rank.leads:
            rank.kept.append([self.post(rank, self.kinds[0], buffer, tag) for tag in tags])

    def deliver(self, rank: "Rank", tags: list[int]) -> None:
        """Returns once rank 1 has them all in its queue."""
        contender, out = rank.contender, pattern(8)
        if rank.leads:
            for first in range(0, len(tags), 256):
                contender.wait_all([contender.start(out, tag) for tag in tags[first : first + 256]])
            contender.wait(contender.start(out, self.TOKEN))
        else:
            contender.wait(contender.post(out, self.TOKEN))

    def match(self, rank: "Rank", kind: str, tags: list[int]) -> float:
        contender, rows = rank.contender, [blank(8) for _ in tags]
        if self.queue == "unexpected":
            self.deliver(rank, tags)
        elif rank.leads:
            out = pattern(8)
            rank.swap()
            contender.wait_all([contender.start(out, tag) for tag in reversed(tags)])
        else:
            requests = [self.post(rank, kind, row, tag) for row, tag in zip(rows, tags, strict=True)]
            rank.swap()
        rank.swap()
        if rank.leads:
            return 0.0
        start = time.thread_time()
        if self.queue == "unexpected":
            requests = [self.post(rank, kind, row, tag) for row, tag in zip(rows, reversed(tags), strict=True)]
        contender.wait_all(requests)
        took = time.thread_time() - start
        for row in rows:
            check(row)
        return took


@attrs.frozen
class AddedMemory:
    """How far one large message raises the peak resident memory of each process above its buffer, in MiB."""

    key: str = "added_memory"
    size: int = 256 * MIB

    def run(self, rank: "Rank") -> Figures:
        size = self.size // 16 if rank.quick else self.size
        buffer, move = (pattern(size), rank.contender.source) if rank.leads else (blank(size), rank.contender.sink)
        rank.swap()
        before = memory_mib("VmRSS")
        move(buffer, 1, 1)
        added = memory_mib("VmHWM") - before
        check(buffer)
        return {"sender_MiB" if rank.leads else "receiver_MiB": added}


LATENCY = PingPong("latency_us")
RATE = Window("rate_msg_s", size=8, window=64)
BANDWIDTHS = (Window("bw_1MiB_MB_s", size=MIB, window=16), Window("bw_16MiB_MB_s", size=16 * MIB, window=4))
BASICS = (LATENCY, RATE, *BANDWIDTHS)
DEEP_QUEUES = (
    DeepQueue("unexpected", ("exact", "masked")),
    DeepQueue("posted", ("exact",)),
    DeepQueue("posted", ("masked",)),
)
SWEEP = tuple(PingPong(f"sweep_{1 << power}_us", 1 << power, share=0.06) for power in range(3, 27))

PERIOD = np.arange(1, 252, dtype=np.uint8)  # never zero, and its length divides no fragment size
_STRETCH = np.tile(PERIOD, 1024)


def blank(size: int) -> np.ndarray:
    return np.full(size, 0, np.uint8)  # unlike `zeros`, this touches every page


def pattern(size: int) -> np.ndarray:
    whole = np.empty(size, np.uint8)
    for piece in _pieces(whole):
        piece[:] = _STRETCH[: piece.size]
    return whole


def check(received: np.ndarray) -> None:
    if not all(np.array_equal(piece, _STRETCH[: piece.size]) for piece in _pieces(received)):
        sys.exit("the bytes received are not the bytes sent")


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    """Work goes piece by piece so that no large temporary hides what a transfer adds to the peak memory."""
    return [array[start : start + _STRETCH.size] for start in range(0, array.size, _STRETCH.size)]


def memory_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field + ":")) / 1024
