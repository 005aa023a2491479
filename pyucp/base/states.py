"""A state machine written as a table, which the code runs, the tests cover and the manual draws."""

import enum
from collections.abc import Mapping
from typing import Generic, TypeVar

from pyucp.base.errors import ProtocolError

State = TypeVar("State", bound=enum.Enum)
Event = TypeVar("Event", bound=enum.Enum)


class Transitions(Generic[State, Event]):
    """The moves that one kind of object may make: for each state and event, the state that follows.

    The object keeps its present state, and changes it only to what `after` gives. The first state in the table is
    the one in which it starts.
    """

    def __init__(self, subject: str, table: Mapping[tuple[State, Event], State]) -> None:
        self.subject = subject  # This names the kind of object in an error, as in "a link".
        self.table = table

    def allows(self, state: State, event: Event) -> bool:
        return (state, event) in self.table

    def after(self, state: State, event: Event) -> State:
        """Give the state that follows. An event that is not in the table means that the peer is out of step."""
        if (state, event) not in self.table:
            raise ProtocolError(f"{self.subject} in state {state.name} cannot take the event {event.name}")
        return self.table[state, event]
