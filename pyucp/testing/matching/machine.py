"""The Hypothesis state machine that looks for a program on which a backend departs from the model."""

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

_OTHER_SEEDS: Final = 3  # tried on each shorter program, since a race that one seed loses another may win


@st.composite
def _steps(draw: st.DrawFn) -> Step:
    machine = draw(st.runner())
    return strategies.resolve(draw(machine._drafts), machine._checker.receives, machine._checker.handles)


class TagMatchingMachine(RuleBasedStateMachine):
    """Checks the simulated stack against `MatchingModel`; `against` gives a machine for any other backend.

    TestSimulated = TagMatchingMachine.TestCase
    TestMine = TagMatchingMachine.against(MyMatcher).TestCase
    """

    backend: ClassVar[BackendFactory] = SimulatedBackend
    tags: ClassVar[st.SearchStrategy[int]] = strategies.tags()
    masks: ClassVar[st.SearchStrategy[int]] = strategies.masks()

    _checker: Checker
    _shortest: ClassVar[Failure | None] = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls._shortest = None
        _leave_shrinking_to_us(cls)

    @classmethod
    def against(
        cls,
        backend: BackendFactory,
        *,
        tags: st.SearchStrategy[int] | None = None,
        masks: st.SearchStrategy[int] | None = None,
    ) -> type[Self]:
        """A machine that calls `backend()` for each program. Give `tags` and `masks` if it cannot take all of them."""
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
        self._outer_exception = sys.exception()

    @initialize(seed=st.integers(0, 2**32 - 1))
    def start(self, seed: int) -> None:
        self._checker = Checker(type(self).backend, seed)
        self._started = True
        self._seed = seed
        sizes = self._checker.sizes
        # Half the buffers fit any message, since one that is truncated has no contents to check.
        capacities = [sizes[-1]] * len(sizes) + sizes
        self._drafts = strategies.drafts(self.tags, self.masks, st.sampled_from(sizes), st.sampled_from(capacities))

    # One rule for all kinds of step. Of several, Hypothesis turns some off in each run, and most runs would then
    # lack sends or receives.
    @rule(step=_steps())
    def run(self, step: Step) -> None:
        __tracebackhide__ = True
        try:
            return self._checker.run(step)
        except (MatchingError, BackendError) as error:
            failure = Failure(error.program, self._seed, error)
        self._started = False
        self._checker.abandon()  # before the next is made: backends may share a port or a process
        self._report(failure)

    def teardown(self) -> None:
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


def _leave_shrinking_to_us(machine: type[TagMatchingMachine]) -> None:
    """Hypothesis then only searches. It stays quiet, since it would list the long program beside the short one."""
    inherited = machine.TestCase.settings
    phases = [phase for phase in inherited.phases if phase not in (Phase.shrink, Phase.explain)]
    verbosity = Verbosity.quiet if inherited.verbosity == Verbosity.normal else inherited.verbosity
    machine.TestCase.settings = hypothesis.settings(
        inherited, phases=phases, verbosity=verbosity, report_multiple_bugs=False
    )


_leave_shrinking_to_us(TagMatchingMachine)
