"""A simulation's choices, drawn from Hypothesis so that they shrink with the rest of the example."""

from typing import Final

from hypothesis import strategies as st

from pyucp.transports.simulated.choices import Choices, Question, SeededChoices

_MOST_DRAWN: Final = 256
"""An example has room for only so many draws. One more then seeds the rest, and shrinks to none."""


class DrawnChoices(Choices):
    def __init__(self, data: st.DataObject) -> None:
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
