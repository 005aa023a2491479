"""A simulation's choices, drawn from Hypothesis so that they shrink with the rest of the example."""

import operator
from typing import TYPE_CHECKING, Final

from pyucp.base.errors import InvalidParam
from pyucp.transports.simulated.choices import Choices, Question, RecordedChoices, Schedule, SeededChoices

if TYPE_CHECKING:
    from hypothesis.strategies import DataObject

_MOST_DRAWN: Final = 256
"""An example has room for only so many draws. One more then seeds the rest, and shrinks to none."""


def choices_from(seed: int | None, data: "DataObject | None", schedule: Schedule | None) -> tuple[int | None, Choices]:
    if sum(source is not None for source in (seed, data, schedule)) > 1:
        raise InvalidParam("a simulation has one source of choices: give one of seed, data and schedule")
    if isinstance(schedule, Choices):  # an explorer, which writes the schedule as it goes
        return None, schedule
    if schedule is not None:
        return None, RecordedChoices(schedule)
    if data is not None:
        return None, DrawnChoices(data)
    if seed is not None and not hasattr(seed, "__index__"):
        raise TypeError(f"seed must be an int, not {type(seed).__name__}")
    seed = operator.index(seed or 0)
    return seed, SeededChoices(seed)


class DrawnChoices(Choices):
    def __init__(self, data: "DataObject") -> None:
        from hypothesis import strategies as st

        super().__init__()
        if not isinstance(data, st.DataObject):
            raise TypeError(f"data must come from hypothesis.strategies.data(), not be a {type(data).__name__}")
        # Through this, each draw shrinks by itself and yet takes no line in the report.
        self._draw = data.draw(st.randoms(note_method_calls=False), label="the simulation's choices").randint
        self._rest: Choices | None = None

    def decide(self, question: Question, bound: int) -> int:
        if self.position < _MOST_DRAWN:
            return self._draw(0, bound - 1)
        if self.position == _MOST_DRAWN and (seed := self._draw(0, 0xFFFF)):
            self._rest = SeededChoices(seed)
        return 0 if self._rest is None else self._rest.decide(question, bound)
