"""This module makes a failing program short and plain, by running smaller ones.

Hypothesis shrinks the choices that made a program, and seldom finds the handful of choices that make up one whole step.
Here the steps are known, so a program of fifty becomes one of three or four in a few hundred runs.
"""

import itertools
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Final

import attrs

from pyucp.base.errors import InvalidParam
from pyucp.tag.match import TAG_MASK_FULL
from pyucp.testing.matching.checker import BackendFactory, MatchingError, check_program
from pyucp.testing.matching.contract import BackendError
from pyucp.testing.steps import Cancel, Probe, Recv, RecvMessage, Send, Step

_TIME_LIMIT: Final = 60.0
"""Shrinking stops after this many seconds, since a real backend may spend its whole timeout on each run that fails."""

# Pairs of steps are deleted only from a program of up to this many steps. A longer one has too many pairs to try.
_MOST_PAIRED: Final = 16


@attrs.frozen
class Failure:
    """A failure is a program, the seed under which it failed, and the error."""

    program: list[Step]
    seed: int
    error: MatchingError | BackendError


def failure_of(program: Sequence[Step], backend: BackendFactory, seed: int) -> Failure | None:
    """Run a program, and give its failure, cut off at the step that failed. Give None if it passes or is not valid."""
    try:
        check_program(program, backend, seed=seed)
    except (MatchingError, BackendError) as error:
        return Failure(error.program, seed, error)
    except InvalidParam:  # For example, a `RecvMessage` names a probe that finds nothing in this program.
        pass
    return None


def shrink(failure: Failure, backend: BackendFactory, sizes: Sequence[int], seeds: Sequence[int]) -> Failure:
    """Replace a failure by a simpler one of the same kind, again and again, until no candidate fails.

    Each candidate is tried under all of `seeds`, since a shorter program may need another seed to fail.
    """
    deadline = time.monotonic() + _TIME_LIMIT
    while True:
        for program, seed in ((each, seed) for each in _candidates(failure.program, sizes) for seed in seeds):
            if time.monotonic() > deadline:
                return failure
            found = failure_of(program, backend, seed)
            if found is not None and type(found.error) is type(failure.error):
                failure = found
                break
        else:
            return failure


def _candidates(program: list[Step], sizes: Sequence[int]) -> Iterator[list[Step]]:
    """Yield programs that are simpler than this one, starting with the largest deletions.

    Each is shorter, or else as long and plainer, so shrinking must end.
    """
    run = len(program)
    while run:
        for start in range(0, len(program), run):
            yield _without(program, range(start, start + run))
        run //= 2
    if len(program) <= _MOST_PAIRED:
        # Deleting a send often helps only if the receive that took it goes too.
        for pair in itertools.combinations(range(len(program)), 2):
            yield _without(program, pair)
    yield from _with_plainer_tags(program)
    for position, step in enumerate(program):
        for plainer in _plainer(step, sizes):
            yield [*program[:position], plainer, *program[position + 1 :]]


def _without(program: list[Step], positions: Collection[int]) -> list[Step]:
    """Delete the steps at these positions, and any step that names a deleted one, and renumber the rest."""
    kept: list[Step] = []
    moved: dict[int, int] = {}
    for position, step in enumerate(program):
        if position in positions:
            continue
        if isinstance(step, Cancel | RecvMessage):
            if step.step not in moved:
                continue
            step = attrs.evolve(step, step=moved[step.step])
        moved[position] = len(kept)
        kept.append(step)
    return kept


def _with_plainer_tags(program: list[Step]) -> Iterator[list[Step]]:
    """Yield the program with a tag replaced by a lower one, first everywhere and then in one step.

    Only tags that the program already has are put in, since a backend may take no others.
    """
    tags = sorted({step.tag for step in program if isinstance(step, Send | Recv | Probe)})
    for lower, higher in itertools.combinations(tags, 2):
        yield [
            attrs.evolve(step, tag=lower) if isinstance(step, Send | Recv | Probe) and step.tag == higher else step
            for step in program
        ]
    for position, step in enumerate(program):
        if isinstance(step, Send | Recv | Probe):
            for lower in tags[: tags.index(step.tag)]:
                yield [*program[:position], attrs.evolve(step, tag=lower), *program[position + 1 :]]


def _plainer(step: Step, sizes: Sequence[int]) -> Iterator[Step]:
    """Yield the step with one field simplified: a flag cleared, a size lowered, or the mask made full."""
    if isinstance(step, Send):
        if step.sync:
            yield attrs.evolve(step, sync=False)
        yield from (attrs.evolve(step, size=size) for size in sizes if size < step.size)
    if isinstance(step, Recv | Probe) and step.mask != TAG_MASK_FULL:
        yield attrs.evolve(step, mask=TAG_MASK_FULL)
    if isinstance(step, Recv | RecvMessage):
        yield from (attrs.evolve(step, capacity=size) for size in sizes if size < step.capacity)
    if isinstance(step, Probe) and step.remove:
        yield attrs.evolve(step, remove=False)
