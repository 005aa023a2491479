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
from typing import Any, Final, NamedTuple

from pyucp.drivers.driver import Callback, Driver, Timer
from pyucp.transports.simulated.choices import Choices

Label = str | int
"""What an entry is, in words; for a frame, its id, whose name only the layers above know."""

Entry = tuple[float, Label, Callable[[Any], object], Any]  # due, label, function, its argument
Head = tuple[float, int, "Track"]

_EMPTY: Final[deque[Entry]] = deque(maxlen=0)
"""Shared by the tracks with nothing on them, which is most: a deque takes 760 bytes, and a large run has 130,000."""

_PATIENCE: Final = 2
"""A worker's timer that has set itself again so often, while the program did nothing, is only a heartbeat."""


class _Alarm(NamedTuple):
    when: float
    serial: int
    timer: Timer
    driver: Driver | None
    epoch: int
    repeats: int  # how many timers in a row, in that epoch, have each set the next


class Track:
    """Things that will happen to one host, in this order."""

    __slots__ = ("competing", "driver", "entries", "held", "name", "scheduler")

    def __init__(self, scheduler: "Scheduler", name: str, driver: Driver) -> None:
        self.scheduler = scheduler
        self.name = name
        self.driver = driver
        self.entries = _EMPTY
        self.held = False
        self.competing = False  # it has a head in the scheduler's heap

    def add(self, due: float, label: Label, function: Callable[[Any], object], argument: Any = None) -> None:
        if self.entries is _EMPTY:
            self.entries = deque()
        self.entries.append((due, label, function, argument))
        if not self.competing:
            self.compete()

    def put_back(self, label: Label, function: Callable[[Any], object], argument: Any) -> None:
        """What has just been taken from this track is not finished."""
        if self.entries is _EMPTY:
            self.entries = deque()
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
        self.epoch = 0  # goes up when the program acts, which gives heartbeats something new to find
        self._timers: list[_Alarm] = []
        self._repeats = 0  # of a timer that is set now

    def call_at(self, when: float, callback: Callback, driver: Driver | None) -> Timer:
        timer = Timer(callback)
        heappush(self._timers, _Alarm(when, next(self.serials), timer, driver, self.epoch, self._repeats))
        return timer

    def cancel_timers(self, driver: Driver) -> None:
        for alarm in self._timers:
            if alarm.driver is driver:
                alarm.timer.cancel()

    def next_timer(self) -> float:
        timers = self._timers
        while timers and timers[0].timer.callback is None:
            heappop(timers)
        return timers[0].when if timers else math.inf

    @property
    def idle(self) -> bool:
        """Nothing but heartbeats will ever happen, unless the program acts."""
        if self.stale:
            self._sweep()
        return not self.heads and all(
            alarm.timer.callback is None or (alarm.repeats >= _PATIENCE and alarm.epoch == self.epoch)
            for alarm in self._timers
        )

    def step(self, deadline: float = math.inf) -> tuple[Driver | None, Label] | None:
        """Do one thing that is due by `deadline`, and say for whom and what. None if there is none."""
        if self.stale:
            self._sweep()
        heads = self.heads
        alarm = self.next_timer() if self._timers else math.inf
        limit = alarm if alarm < deadline else deadline
        if not heads or heads[0][0] > limit:
            if alarm > deadline or alarm == math.inf or (deadline == math.inf and self.idle):
                return None
            return self._ring()

        index = self.choices.next_track(heads, limit)
        track = heads[index][2]
        while index:  # shift its ancestors down over it, which keeps the heap in order and frees the top
            parent = (index - 1) >> 1
            heads[index] = heads[parent]
            index = parent
        heappop(heads)
        due, label, function, argument = track.entries.popleft()
        track.competing = False
        if track.entries:
            track.compete()
        else:
            track.entries = _EMPTY
        if due > self.now:
            self.now = due
        _round(track.driver, function, argument)
        return track.driver, label

    def _ring(self) -> tuple[Driver | None, Label]:
        alarm = heappop(self._timers)
        self.now = max(self.now, alarm.when)
        self.choices.on_program_ran()
        assert alarm.timer.callback is not None
        if alarm.driver is None:
            alarm.timer.callback()
        else:
            _round(alarm.driver, self._ring_for_worker, alarm)
        return alarm.driver, "timer"

    def _ring_for_worker(self, alarm: _Alarm) -> None:
        assert alarm.timer.callback is not None
        self._repeats = 1 + (alarm.repeats if alarm.epoch == self.epoch else 0)
        try:
            alarm.timer.callback()
        finally:
            self._repeats = 0

    def _sweep(self) -> None:
        self.stale = False
        for _, _, track in self.heads:
            track.competing = bool(track.entries) and not track.held
        self.heads[:] = [(track.entries[0][0], serial, track) for _, serial, track in self.heads if track.competing]
        heapify(self.heads)


def _round(driver: Driver, function: Callable[[Any], object], argument: Any) -> None:
    """A progress round of one worker, with one thing in it."""
    driver.round += 1
    driver.in_callback = True
    try:
        function(argument)
    finally:
        driver.in_callback = False
    if driver.deferred:
        driver.settle()
