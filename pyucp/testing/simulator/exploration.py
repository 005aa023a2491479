"""This module runs a small program under every distinct order of delivery.

Two orders are the same if each worker is given the same things in the same order, and if the program, each time that it
runs, finds each worker at the same point. A *state* is therefore named by a hash of those histories, and the search
goes on from each state only once.

A simulation cannot be copied, so the search returns to a state by running the program again and forcing the same steps.
Each step that a run could have taken, and did not, is kept as a *branch* for a later run. Branches are taken at random,
so a search that reaches its bound has sampled all kinds of order, and not only those near its first run.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from random import Random
from typing import Any, Generic, NamedTuple, TypeVar, cast

import attrs
import numpy as np

from pyucp.base.errors import InvalidParam
from pyucp.drivers.driver import Driver
from pyucp.proto.protocol import SomeProtocol
from pyucp.testing.simulator.simulation import Simulation, checked_count
from pyucp.transports.simulated.choices import Choices, Question, Schedule
from pyucp.transports.simulated.devices import SimulatedDevice
from pyucp.transports.simulated.scheduler import Head, Track

T = TypeVar("T")


@attrs.define(eq=False)
class Outcome(Generic[T]):
    """An outcome is what the program returned, or else raised, and in how many runs.

    `Simulation(schedule=outcome.schedule)` brings it about again.
    """

    value: T | None
    error: Exception | None
    schedule: dict[int, int]
    runs: int = 1


@attrs.frozen(eq=False)
class Exploration(Generic[T]):
    """This is the result of `explore`: the distinct outcomes, of which the calm network's is the first.

    `complete` is False if `max_runs` cut the search short.
    """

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
    protocols: Sequence[type[SomeProtocol]] = (),
    unkind: bool = False,
    max_steps: int = 100_000,
) -> Exploration[T]:
    """Call `program(sim)` on a new simulation for each order of delivery, up to `max_runs` times.

    Only the order varies: there is no back-pressure or added delay. The program must depend on nothing but its
    simulation. What it raises, `Deadlock` included, is an outcome. The other arguments are `Simulation`'s.
    """
    if not callable(program):
        raise TypeError(f"a program is a function of a Simulation, not {type(program).__name__}")
    max_runs = checked_count("max_runs", max_runs)
    search = _Search()
    outcomes: dict[Hashable, Outcome[T]] = {}
    runs, branch = 0, cast(_Branch | None, _Branch([], 0, 0))
    while branch is not None and runs < max_runs:
        explorer = _Explorer(search, branch)
        schedule = cast(Schedule, explorer)
        simulation = Simulation(
            schedule=schedule, config=config, devices=devices, protocols=protocols, unkind=unkind, max_steps=max_steps
        )
        outcome = _run(program, simulation)
        explorer.check_replayed()
        runs += 1
        key = _hashable(outcome.value) if outcome.error is None else _headline(outcome.error)
        known = outcomes.setdefault((outcome.error is None, key), outcome)
        if known is not outcome:
            known.runs += 1
            # The shortest schedule is kept, since it is the easiest to follow.
            if len(outcome.schedule) < len(known.schedule):
                known.schedule, known.error = outcome.schedule, outcome.error
        branch = search.next_branch()
    return Exploration(list(outcomes.values()), runs, complete=branch is None)


def _run(program: Callable[[Simulation], T], simulation: Simulation) -> Outcome[T]:
    """Run the program once, and release its simulation."""
    try:
        return Outcome(program(simulation), None, simulation.schedule)
    except Exception as error:
        return Outcome(None, error, simulation.schedule)
    finally:
        simulation._abandon()


def _headline(error: Exception) -> str:
    """Give an error's type and first line, by which two errors count as one outcome."""
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _hashable(value: Any) -> Hashable:
    """Make a key that is equal for equal results, even if they are lists or arrays."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, Mapping):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, Exception):
        return repr(value)
    # The repr of a class such as `TagData` has a memory address in it, so its fields are compared.
    if attrs.has(kind := type(value)):
        return kind, _hashable(attrs.astuple(value, recurse=False))
    return value if isinstance(value, Hashable) else repr(value)


class _Branch(NamedTuple):
    """A branch is a run yet to be made. It follows the first `depth` states of `path`, and then goes to `state`."""

    path: list[int]
    depth: int
    state: int


class _Search:
    """A search has what the runs of one exploration share: the states visited, and the branches still open."""

    def __init__(self) -> None:
        self.random = Random(0)
        self.visited: set[int] = set()
        self.open: list[_Branch] = []

    def next_branch(self) -> _Branch | None:
        """Take a random branch whose state no run has reached since it was noted. Give None if there is none."""
        while self.open:
            index = self.random.randrange(len(self.open))
            self.open[index], self.open[-1] = self.open[-1], self.open[index]
            branch = self.open.pop()
            if branch.state not in self.visited:
                return branch
        return None


class _Explorer(Choices):
    """An explorer makes the choices of one run: first back to its branch, and then on to states not yet visited.

    A *track* is a queue of things that will happen to one host in order, such as the frames of one channel. The
    explorer chooses which track goes next, and answers every other question calmly.
    """

    def __init__(self, search: _Search, branch: _Branch) -> None:
        super().__init__()
        self._search = search
        self._forced = [*branch.path[: branch.depth], branch.state] if branch.path else []
        self._path: list[int] = []
        # A worker's history is a hash of the names of the tracks that have had a turn there, in order.
        self._histories: dict[Driver, int] = {}
        # The sum of the histories does not depend on how the steps of different workers interleave.
        self._total = 0
        # This is a hash of the totals at each time that the program ran.
        self._seen_by_program = 0
        self._diverged = False

    def decide(self, question: Question, bound: int) -> int:
        return 0

    def on_program_ran(self) -> None:
        self._seen_by_program = hash((self._seen_by_program, self._total))

    def next_track(self, heads: Sequence[Head], limit: float) -> int:
        """Choose which track goes next, among those that are due by `limit`, and give its index in `heads`."""
        if self.stopped:
            return 0
        options = {self._state_after(track): index for index, (due, _, track) in enumerate(heads) if due <= limit}
        state = self._pick(list(options))
        self._path.append(state)
        self._search.visited.add(state)
        track = heads[options[state]][2]
        self._histories[track.driver], self._total = self._extended(track)
        return self.record(options[state]) if len(heads) > 1 else 0

    def _pick(self, states: list[int]) -> int:
        """Choose the next state, and note the other unvisited ones as branches.

        The first run takes the earliest state each time, which makes its outcome that of the calm network.
        """
        search, depth = self._search, len(self._path)
        if depth < len(self._forced):
            if self._forced[depth] in states:
                return self._forced[depth]
            self._diverged = True
        fresh = [state for state in states if state not in search.visited]
        if not fresh:
            return states[0]
        chosen = search.random.choice(fresh) if self._forced else fresh[0]
        search.open += (_Branch(self._path, depth, state) for state in fresh if state != chosen)
        return chosen

    def _extended(self, track: Track) -> tuple[int, int]:
        """Give the history of the track's host, and the total, as they would be after the track's turn."""
        before = self._histories.get(track.driver, 0)
        after = hash(f"{before} {track.name}")
        return after, self._total - before + after

    def _state_after(self, track: Track) -> int:
        return hash((self._seen_by_program, self._extended(track)[1]))

    def check_replayed(self) -> None:
        """Raise if the run could not follow its forced steps, which means that the program is not repeatable."""
        if self._diverged or len(self._path) < len(self._forced):
            raise InvalidParam(
                "the program did different things under the same schedule, so it cannot be explored; "
                "it must keep no state between calls, and use no clock or random source of its own"
            )
