"""Who has joined, left and exited; and so whether the job has failed, and by whose fault. No I/O and no clock.

A job fails when a rank exits with a status other than 0, or exits in a way that leaves others waiting for ever.
The first process to exit is not always the cause: a rank that raises closes its connections, and its peers may
fail of that and exit while it is still printing its traceback. So ranks report when they abandon their World.
"""

import enum
import signal
from collections.abc import Callable

import attrs

from pyucp import Rejected

EXIT_TIMEOUT = 2.0
"""Seconds to wait for an exit that is expected, and that would explain or excuse an earlier one."""

TIMED_OUT = 124
"""The exit status of a job that ran out of time, as with `timeout`."""


class RankState(enum.Enum):
    OUTSIDE = enum.auto()  # has not joined, or has left in good order
    INSIDE = enum.auto()
    ABANDONED = enum.auto()  # left by an exception


@attrs.frozen
class Failure:
    """Why a job was stopped, and the launcher's exit status."""

    reason: str
    status: int


@attrs.frozen
class Exit:
    rank: int
    name: str
    returncode: int  # as `subprocess` gives it: a signal is negative
    when: float

    def failure(self) -> Failure:
        if self.returncode >= 0:
            return Failure(f"{self.name} exited with status {self.returncode}", self.returncode)
        return Failure(f"{self.name} was killed by {signal_name(-self.returncode)}", 128 - self.returncode)


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


class RankTable:
    def __init__(self, size: int, name: Callable[[int], str] = "rank {}".format) -> None:
        self.size = size
        self._name = name
        self._states = [RankState.OUTSIDE] * size
        self._joins = [0] * size
        self._worlds: list[dict[int, bytes]] = []  # a script may join again after it has closed
        self._abandoners: list[int] = []
        self._exits: dict[int, Exit] = {}  # in order of time

    @property
    def all_exited(self) -> bool:
        return len(self._exits) == self.size

    def join(self, rank: int, address: bytes) -> dict[int, bytes]:
        """Returns the addresses of the World that `rank` has entered, which fill up as the others join."""
        if not 0 <= rank < self.size:
            raise Rejected(f"the job's ranks are 0 to {self.size - 1}")
        if self._states[rank] is RankState.INSIDE:
            raise Rejected("this rank has joined already; close that World first, or pass it on")
        if self._states[rank] is RankState.ABANDONED:
            raise Rejected("this rank left its last World by an exception, so the others may still be in that one")
        if self._joins[rank] == len(self._worlds):
            self._worlds.append({})
        addresses = self._worlds[self._joins[rank]]
        addresses[rank] = address
        self._joins[rank] += 1
        self._states[rank] = RankState.INSIDE
        return addresses

    def leave(self, rank: int, *, orderly: bool) -> None:
        self._states[rank] = RankState.OUTSIDE if orderly else RankState.ABANDONED
        if not orderly:
            self._abandoners.append(rank)

    def disconnect(self, rank: int) -> None:
        """Its connection ended with no word, so its exit, which may be on its way from another machine, came first."""
        self._abandoners.append(rank)

    def state(self, rank: int) -> str:
        """What a rank that has not explained itself is doing."""
        if rank in self._exits:
            return "has exited"
        if self._states[rank] is not RankState.INSIDE:
            return "has closed its World, and still runs" if self._joins[rank] else "has not called join()"
        if len(self._worlds[self._joins[rank] - 1]) < self.size:
            return "waits in join() for the other ranks"
        return "gave no answer; it is suspended, or in compiled code that keeps the interpreter's lock"

    def exit(self, rank: int, returncode: int, now: float) -> None:
        self._exits[rank] = Exit(rank, self._name(rank), returncode, now)

    def failure(self, now: float) -> Failure | None:
        """The first cause, if the job has failed and it is time to say so."""
        for end in self._exits.values():
            if end.returncode != 0:
                return self._first_cause(end, now)
        for end in self._exits.values():
            if self._joins[end.rank] < len(self._worlds):
                waiting = min(self._worlds[-1])
                return Failure(f"{end.name} exited without joining, while rank {waiting} waits in join()", 1)
            if self._exited_without_closing(end) and now >= end.when + EXIT_TIMEOUT and (members := self._members()):
                return Failure(f"{end.name} exited without closing its World, which rank {members[0]} needs", 1)
        return None

    def _first_cause(self, end: Exit, now: float) -> Failure | None:
        failure = end.failure()
        if self._states[end.rank] is not RankState.ABANDONED:
            return failure
        first = self._exits.get(self._abandoners[0])
        if first is None:
            return failure if now >= end.when + EXIT_TIMEOUT else None
        for earlier in self._exits.values():
            if earlier is not end and self._exited_without_closing(earlier):
                reason = f"{earlier.name} exited without closing its World, and {failure.reason}"
                return Failure(reason, failure.status)
        return first.failure() if first.returncode else failure

    def _exited_without_closing(self, end: Exit) -> bool:
        return end.returncode == 0 and self._states[end.rank] is not RankState.OUTSIDE

    def _members(self) -> list[int]:
        """The ranks that are still running in a World."""
        return [
            rank for rank, state in enumerate(self._states) if state is RankState.INSIDE and rank not in self._exits
        ]
