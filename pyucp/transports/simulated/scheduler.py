"""The virtual clock, and the choice of what happens next.

Everything that will happen waits on a track, which keeps its order. Only the head of each track competes,
in a heap by due time: the calm choice is the top, and any other costs O(log tracks) too. Choosing a later
head moves the clock to its time, which is to say that all the earlier ones were late.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from typing import Any

from pyucp.base.driver import Callback, Driver, Timer
from pyucp.transports.simulated.choices import Choices

Label = str | int
"""What an entry is, in words; for a frame, its id, whose name only the layers above know."""

Entry = tuple[float, Label, Callable[[Any], object], Any]  # due, label, function, its argument
Head = tuple[float, int, "Track"]


class Track:
    """Things that will happen to one host, in this order."""

    __slots__ = ("competing", "driver", "entries", "held", "name", "scheduler")

    def __init__(self, scheduler: "Scheduler", name: str, driver: Driver) -> None:
        self.scheduler = scheduler
        self.name = name
        self.driver = driver
        self.entries: deque[Entry] = deque()
        self.held = False
        self.competing = False  # it has a head in the scheduler's heap

    def add(self, due: float, label: Label, function: Callable[[Any], object], argument: Any = None) -> None:
        self.entries.append((due, label, function, argument))
        if not self.competing:
            self.compete()

    def put_back(self, label: Label, function: Callable[[Any], object], argument: Any) -> None:
        """What has just been taken from this track is not finished."""
        self.entries.appendleft((self.scheduler.now, label, function, argument))
        self.compete()

    def compete(self) -> None:
        if self.entries and not self.held and not self.competing:
            self.competing = True
            heappush(self.scheduler.heads, (self.entries[0][0], next(self.scheduler.serials), self))

    def hold(self, held: bool) -> None:
        self.held = held
        self.scheduler.stale |= held and self.competing
        self.compete()

    def truncate(self, length: int = 0) -> None:
        while len(self.entries) > length:
            self.entries.pop()
        self.scheduler.stale |= self.competing


class Scheduler:
    """Runs one entry or timer at a time."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.now = 0.0
        self.heads: list[Head] = []
        self.serials = itertools.count()  # first come, first served among equals
        self.stale = False  # a fault has held or cut short some track that is in the heap
        self._timers: list[tuple[float, int, Timer, Driver | None]] = []

    def call_at(self, when: float, callback: Callback, driver: Driver | None) -> Timer:
        timer = Timer(callback)
        heappush(self._timers, (when, next(self.serials), timer, driver))
        return timer

    def next_timer(self) -> float:
        timers = self._timers
        while timers and timers[0][2].callback is None:
            heappop(timers)
        return timers[0][0] if timers else math.inf

    @property
    def idle(self) -> bool:
        """Nothing will ever happen, unless the program acts."""
        if self.stale:
            self._sweep()
        return not self.heads and self.next_timer() == math.inf

    def step(self, deadline: float = math.inf) -> tuple[Driver | None, Label] | None:
        """Do one thing that is due by `deadline`, and say for whom and what. None if there is none."""
        if self.stale:
            self._sweep()
        heads = self.heads
        alarm = self.next_timer() if self._timers else math.inf
        limit = alarm if alarm < deadline else deadline
        if not heads or heads[0][0] > limit:
            return self._ring() if alarm <= deadline and alarm != math.inf else None

        index = self.choices.next_track(heads, limit)
        track = heads[index][2]
        while index:  # shift its ancestors down over it, which keeps the heap in order and frees the top
            parent = (index - 1) >> 1
            heads[index] = heads[parent]
            index = parent
        heappop(heads)
        due, label, function, argument = track.entries.popleft()
        track.competing = False
        track.compete()
        if due > self.now:
            self.now = due
        driver = track.driver
        driver.round += 1
        function(argument)
        if driver.deferred:
            driver.settle()
        return driver, label

    def _ring(self) -> tuple[Driver | None, Label]:
        when, _, timer, driver = heappop(self._timers)
        self.now = max(self.now, when)
        self.choices.on_program_ran()
        if driver is not None:
            driver.round += 1
        assert timer.callback is not None
        timer.callback()
        if driver is not None:
            driver.settle()
        return driver, "timer"

    def _sweep(self) -> None:
        self.stale = False
        for _, _, track in self.heads:
            track.competing = bool(track.entries) and not track.held
        self.heads[:] = [(track.entries[0][0], serial, track) for _, serial, track in self.heads if track.competing]
        heapify(self.heads)
