"""This module has the Hypothesis state machine that looks for a program on which a backend departs from the model.

Hypothesis only searches. When a program fails, `shrinking` reduces it, and the machine raises the reduced failure.
"""

import sys
from typing import Any, ClassVar, Final, NoReturn, Self

from pyucp.testing import strategies
from pyucp.testing.matching.backends import SimulatedBackend
from pyucp.testing.matching.checker import BackendFactory, Checker, MatchingError
from pyucp.testing.matching.contract import BackendError
from pyucp.testing.matching.shrinking import Failure, failure_of, shrink
from pyucp.testing.steps import Step

# Hypothesis is imported after `strategies`, whose error says how to install it if it is missing.
# isort: split
import hypothesis
from hypothesis import Phase, Verbosity
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

# Each shorter program is also tried under this many other seeds, since a race may show under only some.
_OTHER_SEEDS: Final = 3


@st.composite
def _steps(draw: st.DrawFn) -> Step:
    """Draw the next step for the running machine. It may name any suitable step that has run so far."""
    machine = draw(st.runner())
    return strategies.resolve(draw(machine._drafts), machine._checker.receives, machine._checker.handles)


class TagMatchingMachine(RuleBasedStateMachine):
    """This machine checks the simulated stack against `MatchingModel`. `against` gives one for any other backend.

    TestSimulated = TagMatchingMachine.TestCase
    TestMine = TagMatchingMachine.against(MyMatcher).TestCase
    """

    backend: ClassVar[BackendFactory] = SimulatedBackend
    tags: ClassVar[st.SearchStrategy[int]] = strategies.tags()
    masks: ClassVar[st.SearchStrategy[int]] = strategies.masks()

    _checker: Checker
    _shortest: ClassVar[Failure | None] = None  # `_report` keeps the last failure that it shrank here.

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._shortest = None
        _turn_off_hypothesis_shrinking(cls)

    @classmethod
    def against(
        cls,
        backend: BackendFactory,
        *,
        tags: st.SearchStrategy[int] | None = None,
        masks: st.SearchStrategy[int] | None = None,
    ) -> type[Self]:
        """Make a machine that calls `backend()` for each program.

        Give strategies as `tags` and `masks` if the backend cannot take every tag or mask.
        """
        if not callable(backend):
            raise TypeError(f"pass a backend's class, or a function that makes a fresh one; got {backend!r}")
        chosen = {name: given for name, given in {"tags": tags, "masks": masks}.items() if given is not None}
        return type(cls.__name__, (cls,), {"backend": staticmethod(backend), "__module__": cls.__module__, **chosen})

    @classmethod
    def check(cls, **settings: Any) -> None:
        """Run the search now, as `TestCase` would. The keywords are Hypothesis's settings, such as `max_examples`."""
        run_state_machine_as_test(cls, settings=hypothesis.settings(cls.TestCase.settings, **settings))

    def __init__(self) -> None:
        super().__init__()
        self._started = False
        # The caller may already be handling an exception, which `teardown` must not take for a failure of this run.
        self._outer_exception = sys.exception()

    @initialize(seed=st.integers(0, 2**32 - 1))
    def start(self, seed: int) -> None:
        """Make the backend, and the strategy for its steps, whose sizes are known only once it has started."""
        self._checker = Checker(type(self).backend, seed)
        self._started = True
        self._seed = seed
        sizes = self._checker.sizes
        # Half the buffers fit any message, since one that is truncated has no contents to check.
        capacities = [sizes[-1]] * len(sizes) + sizes
        self._drafts = strategies.drafts(self.tags, self.masks, st.sampled_from(sizes), st.sampled_from(capacities))

    # All kinds of step share one rule. Given several rules, Hypothesis turns some off in each run, and most runs would
    # then lack sends or receives.
    @rule(step=_steps())
    def run(self, step: Step) -> None:
        """Run one step, and report a failure in its shrunk form."""
        __tracebackhide__ = True
        try:
            return self._checker.run(step)
        except (MatchingError, BackendError) as error:
            failure = Failure(error.program, self._seed, error)
        self._started = False
        # This backend is closed before shrinking makes the next, since backends may share a port or a process.
        self._checker.abandon()
        self._report(failure)

    def teardown(self) -> None:
        """End a program that has not failed so far, by emptying both queues and checking what was in them."""
        __tracebackhide__ = True
        if not self._started:
            return None
        # Hypothesis also calls this while an exception is on its way out, which a second one would hide.
        if sys.exception() is not self._outer_exception:
            return self._checker.abandon()
        try:
            return self._checker.finish()
        except (MatchingError, BackendError) as error:
            failure = Failure(error.program, self._seed, error)
        self._report(failure)

    def _report(self, failure: Failure) -> NoReturn:
        """Shrink a failure and raise it, with a note of the call that replays it."""
        __tracebackhide__ = True
        cls = type(self)
        # Hypothesis runs a failure more than once. What was shrunk the first time serves again, if it still fails.
        shortest = cls._shortest and failure_of(cls._shortest.program, cls.backend, cls._shortest.seed)
        if shortest is None:
            seeds = [self._seed, *range(_OTHER_SEEDS if self._checker.seeded else 0)]
            shortest = cls._shortest = shrink(failure, cls.backend, self._checker.sizes, seeds)
        seed = f", seed={shortest.seed}" if self._checker.seeded else ""
        shortest.error.add_note(f"Replay it with check_program({shortest.program}, backend{seed})")
        raise shortest.error.with_traceback(None)


def _turn_off_hypothesis_shrinking(machine: type[TagMatchingMachine]) -> None:
    """Change a machine's settings so that Hypothesis only searches.

    Hypothesis is also made quiet, since it would otherwise print the long program beside the short one.
    """
    inherited = machine.TestCase.settings
    phases = [phase for phase in inherited.phases if phase not in (Phase.shrink, Phase.explain)]
    verbosity = Verbosity.quiet if inherited.verbosity == Verbosity.normal else inherited.verbosity
    machine.TestCase.settings = hypothesis.settings(
        inherited, phases=phases, verbosity=verbosity, report_multiple_bugs=False
    )


_turn_off_hypothesis_shrinking(TagMatchingMachine)
