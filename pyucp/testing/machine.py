"""The Hypothesis state machine that looks for a program on which a backend departs from the model."""

import sys
from typing import Any, ClassVar, Self

from pyucp.testing import strategies
from pyucp.testing.backends import SimulatedBackend
from pyucp.testing.drafts import drafts, resolve
from pyucp.testing.extras import missing_hypothesis
from pyucp.testing.referee import BackendFactory, Referee
from pyucp.testing.steps import Step

try:
    import hypothesis
    from hypothesis import strategies as st
    from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
except ModuleNotFoundError as error:
    raise missing_hypothesis(error) from None


@st.composite
def _seeds(draw: st.DrawFn) -> int:
    # The tags of a run share some choices. Made here, they do not vanish with a first step that is shrunk away.
    draw(draw(st.runner()).tags)
    return draw(st.integers(0, 2**32 - 1))


@st.composite
def _steps(draw: st.DrawFn) -> Step:
    machine = draw(st.runner())
    return resolve(draw(machine._drafts), machine._referee.receives, machine._referee.handles)


class TagMatchingMachine(RuleBasedStateMachine):
    """Checks the simulated stack against `MatchingModel`; `against` gives a machine for any other backend.

    TestSimulated = TagMatchingMachine.TestCase
    TestMine = TagMatchingMachine.against(MyMatcher).TestCase
    """

    backend: ClassVar[BackendFactory] = SimulatedBackend
    tags: ClassVar[st.SearchStrategy[int]] = strategies.tags()
    masks: ClassVar[st.SearchStrategy[int]] = strategies.masks()

    _referee: Referee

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

    @initialize(seed=_seeds())
    def start(self, seed: int) -> None:
        self._referee = Referee(type(self).backend, seed)
        self._started = True
        sizes = self._referee.sizes
        # Half the buffers fit any message, since one that is truncated has no contents to check.
        capacities = [sizes[-1]] * len(sizes) + sizes
        self._drafts = drafts(self.tags, self.masks, st.sampled_from(sizes), st.sampled_from(capacities))

    # One rule for all kinds of step. Of several, Hypothesis turns some off in each run, by choices that it makes
    # inside the steps: most runs then lack sends or receives, and the steps that hold those choices resist shrinking.
    @rule(step=_steps())
    def run(self, step: Step) -> None:
        self._referee.run(step)

    def teardown(self) -> None:
        if not self._started:
            return
        # Hypothesis also calls this while a failure is on its way out, which a second one would hide.
        if sys.exception() is self._outer_exception:
            self._referee.finish()
        else:
            self._referee.abandon()
