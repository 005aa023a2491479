"""Runs a small program under every distinct order of delivery.

Two orders are the same if each worker is given the same things in the same order, and if the program, each
time that it runs, finds each worker at the same point. So a state is named by a hash of those histories, and
the search goes on from each state once. It takes the open branches at random, so that a search cut short by
its bound has still looked everywhere, and not only near its first run.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from random import Random
from typing import Any, Generic, NamedTuple, TypeVar, cast

import attrs
import numpy as np

from pyucp.base.errors import InvalidParam
from pyucp.drivers.driver import Driver
from pyucp.testing.simulator.simulation import Simulation, counted
from pyucp.transports.simulated.choices import Choices, Question, Schedule
from pyucp.transports.simulated.devices import SimulatedDevice
from pyucp.transports.simulated.scheduler import Head, Track

T = TypeVar("T")


@attrs.define(eq=False)
class Outcome(Generic[T]):
    """What the program returned, or else raised. `Simulation(schedule=outcome.schedule)` brings it about again."""

    value: T | None
    error: Exception | None
    schedule: dict[int, int]
    runs: int = 1


@attrs.frozen(eq=False)
class Exploration(Generic[T]):
    """The distinct outcomes, the calm network's first. `complete` is False if the bound cut the search short."""

    outcomes: list[Outcome[T]]
    runs: int
    complete: bool

    def __iter__(self) -> Iterator[Outcome[T]]:
        return iter(self.outcomes)

    def __len__(self) -> int:
        return len(self.outcomes)

    def __str__(self) -> str:
        extent = "every order was tried" if self.complete else "max_runs was reached, so there may be more"
        lines = [f"{len(self)} outcomes in {self.runs} runs; {extent}"]
        for outcome in self:
            result = repr(outcome.value) if outcome.error is None else _headline(outcome.error)
            lines.append(f"  {result}  schedule={outcome.schedule}")
        return "\n".join(lines)


def explore(
    program: Callable[[Simulation], T],
    *,
    max_runs: int = 1000,
    config: Mapping[str, str] | None = None,
    devices: Sequence[SimulatedDevice] = (SimulatedDevice(),),
    unkind: bool = False,
    max_steps: int = 100_000,
) -> Exploration[T]:
    """Call `program(sim)` on a new simulation for each order of delivery, up to `max_runs` times.

    Only the order varies: there is no back-pressure or added delay. The program must depend on nothing but its
    simulation. What it raises, `Deadlock` included, is an outcome. The other arguments are `Simulation`'s.
    """
    if not callable(program):
        raise TypeError(f"a program is a function of a Simulation, not {type(program).__name__}")
    max_runs = counted("max_runs", max_runs)
    search = _Search()
    outcomes: dict[Hashable, Outcome[T]] = {}
    runs, branch = 0, cast(_Branch | None, _Branch([], 0, 0))
    while branch is not None and runs < max_runs:
        explorer = _Explorer(search, branch)
        schedule = cast(Schedule, explorer)
        simulation = Simulation(schedule=schedule, config=config, devices=devices, unkind=unkind, max_steps=max_steps)
        outcome = _run(program, simulation)
        explorer.check_replayed()
        runs += 1
        key = _frozen(outcome.value) if outcome.error is None else _headline(outcome.error)
        known = outcomes.setdefault((outcome.error is None, key), outcome)
        if known is not outcome:
            known.runs += 1
            if len(outcome.schedule) < len(known.schedule):
                known.schedule, known.error = outcome.schedule, outcome.error
        branch = search.next_branch()
    return Exploration(list(outcomes.values()), runs, complete=branch is None)


def _run(program: Callable[[Simulation], T], simulation: Simulation) -> Outcome[T]:
    try:
        return Outcome(program(simulation), None, simulation.schedule)
    except Exception as error:
        return Outcome(None, error, simulation.schedule)
    finally:
        simulation._abandon()


def _headline(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _frozen(value: Any) -> Hashable:
    """A key that is equal for equal results, though they be lists or arrays."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, Exception):
        return repr(value)
    if attrs.has(kind := type(value)):  # such as a `TagData`, whose repr has an address in it
        return kind, _frozen(attrs.astuple(value, recurse=False))
    return value if isinstance(value, Hashable) else repr(value)


class _Branch(NamedTuple):
    """Go through the first `depth` states of an earlier run's `trail`, and then to `state`."""

    trail: list[int]
    depth: int
    state: int


class _Search:
    def __init__(self) -> None:
        self.random = Random(0)
        self.visited: set[int] = set()
        self.open: list[_Branch] = []

    def next_branch(self) -> _Branch | None:
        while self.open:
            index = self.random.randrange(len(self.open))
            self.open[index], self.open[-1] = self.open[-1], self.open[index]
            branch = self.open.pop()
            if branch.state not in self.visited:
                return branch
        return None


class _Explorer(Choices):
    """The choices of one run: back to its branch, and then on to states that no run has seen."""

    def __init__(self, search: _Search, branch: _Branch) -> None:
        super().__init__()
        self._search = search
        self._forced = [*branch.trail[: branch.depth], branch.state] if branch.trail else []
        self._trail: list[int] = []
        self._histories: dict[Driver, int] = {}
        self._total = 0  # the sum of the histories, which does not depend on how they interleave
        self._seen_by_program = 0
        self._strayed = False

    def decide(self, question: Question, bound: int) -> int:
        return 0

    def on_program_ran(self) -> None:
        self._seen_by_program = hash((self._seen_by_program, self._total))

    def next_track(self, heads: Sequence[Head], limit: float) -> int:
        if self.stopped:
            return 0
        options = {self._state_after(track): index for index, (due, _, track) in enumerate(heads) if due <= limit}
        state = self._pick(list(options))
        self._trail.append(state)
        self._search.visited.add(state)
        track = heads[options[state]][2]
        self._histories[track.driver], self._total = self._extended(track)
        return self.record(options[state]) if len(heads) > 1 else 0

    def _pick(self, states: list[int]) -> int:
        search, depth = self._search, len(self._trail)
        if depth < len(self._forced):
            if self._forced[depth] in states:
                return self._forced[depth]
            self._strayed = True
        fresh = [state for state in states if state not in search.visited]
        if not fresh:
            return states[0]
        chosen = search.random.choice(fresh) if self._forced else fresh[0]
        search.open += (_Branch(self._trail, depth, state) for state in fresh if state != chosen)
        return chosen

    def _extended(self, track: Track) -> tuple[int, int]:
        """The history of the track's host, and the total, once it has had its turn."""
        before = self._histories.get(track.driver, 0)
        after = hash(f"{before} {track.name}")
        return after, self._total - before + after

    def _state_after(self, track: Track) -> int:
        return hash((self._seen_by_program, self._extended(track)[1]))

    def check_replayed(self) -> None:
        if self._strayed or len(self._trail) < len(self._forced):
            raise InvalidParam(
                "the program did different things under the same schedule, so it cannot be explored; "
                "it must keep no state between calls, and use no clock or random source of its own"
            )
