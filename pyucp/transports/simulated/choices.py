"""The one source of a simulation's decisions.

Every decision is a number below some bound, and 0 is always the calm answer: on time, in order, with
room to spare. So a run is described by the few choices that were not 0, and shrinks by losing them.
"""

import abc
import enum
from array import array
from collections.abc import Mapping, Sequence
from random import Random
from typing import TYPE_CHECKING

from pyucp.base.errors import InvalidParam

if TYPE_CHECKING:
    from pyucp.transports.simulated.scheduler import Head

Schedule = Mapping[int, int]
"""The choices of a run that were not 0, by their position among all its choices."""


class Question(enum.IntEnum):
    """What is being decided."""

    ORDER = 0  # which track goes next
    DELAY = enum.auto()  # how late a frame is
    ROOM = enum.auto()  # whether a send is refused for now
    COMPLETION = enum.auto()  # when a send gives its buffer back
    PLACEMENT = enum.auto()  # whether a payload lands in pieces, straight in its destination
    HANDSHAKE = enum.auto()  # whether a new channel waits for an answer
    SEGMENT = enum.auto()  # the fragment size of devices that leave it open
    IDENTITY = enum.auto()  # a worker's uuid and ids, which break ties in wireup
    LOSS = enum.auto()  # how much of what a crashed host sent is lost


class Choices(abc.ABC):
    """Answers questions, and remembers the answers."""

    def __init__(self) -> None:
        self.position = 0
        self.stopped = False  # the run is over; what is left is tidying up, and is calm
        self._made = array("Q")  # position, value, position, value...: a long run makes millions

    @abc.abstractmethod
    def decide(self, question: Question, bound: int) -> int:
        """A number in `range(bound)`, which has at least two."""

    def choose(self, question: Question, bound: int) -> int:
        return self.record(self.decide(question, bound)) if bound > 1 and not self.stopped else 0

    def record(self, value: int) -> int:
        if value:
            self._made.extend((self.position, value))
        self.position += 1
        return value

    def next_track(self, heads: Sequence["Head"], limit: float) -> int:
        """The index of the track that goes next. None may carry the clock past `limit`; the first does not."""
        index = self.choose(Question.ORDER, len(heads))
        return index if heads[index][0] <= limit else 0

    def on_program_ran(self) -> None:  # noqa: B027
        """Code that can see more than one host has run, so the order of what came before may have shown."""

    @property
    def schedule(self) -> dict[int, int]:
        return dict(zip(self._made[::2], self._made[1::2], strict=True))


class SeededChoices(Choices):
    """Chooses at random. The seed also picks how often each question is not answered calmly.

    Some bugs need one kind of trouble without the others, which a single fixed mixture would seldom give.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        random = Random(f"choices {seed}")  # an int would lose its sign
        self._random = random.random  # the one method whose stream Python promises to keep
        self._rates = [rates[int(self._random() * len(rates))] for rates in map(_RATES.__getitem__, Question)]

    def decide(self, question: Question, bound: int) -> int:
        draw, rate = self._random(), self._rates[question]
        return int(draw / rate * bound) % bound if draw < rate else 0


_RATES = {
    Question.ORDER: (0.1, 0.5, 1.0, 1.0),
    Question.DELAY: (0.05, 0.3, 1.0),
    Question.ROOM: (0.0, 0.05, 0.2, 0.8),
    Question.COMPLETION: (0.0, 0.2, 1.0),
    Question.PLACEMENT: (0.0, 0.3, 1.0),
    Question.HANDSHAKE: (1.0,),
    Question.SEGMENT: (1.0,),
    Question.IDENTITY: (1.0,),
    Question.LOSS: (1.0,),
}


class RecordedChoices(Choices):
    """Replays a schedule, and is calm wherever it is silent."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        if not isinstance(schedule, Mapping):
            raise TypeError(f"schedule must be a mapping such as sim.schedule, not {type(schedule).__name__}")
        for position, value in schedule.items():
            if not (isinstance(position, int) and isinstance(value, int) and position >= 0 and value >= 0):
                raise InvalidParam(f"schedule maps positions to choices, both ints from 0; got {position!r}: {value!r}")
        self._schedule = dict(schedule)

    def decide(self, question: Question, bound: int) -> int:
        # A program that has been mended since may offer fewer answers here; it should still run.
        return self._schedule.get(self.position, 0) % bound
