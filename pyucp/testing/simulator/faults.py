"""Faults that wait for a step of the protocol, such as the third fragment."""

from collections.abc import Callable
from typing import Final

import attrs

from pyucp.base.errors import InvalidParam
from pyucp.drivers.driver import Callback
from pyucp.proto.am_id import AmId
from pyucp.testing.simulator.runner import Runner
from pyucp.tracing.trace import Event
from pyucp.transports.base import AM_ID_COUNT
from pyucp.transports.simulated.network import Host

_NAMES: Final = {am_id.value: am_id.name for am_id in AmId}
_FRAMES: Final[dict[str, frozenset[int]]] = {
    **{name: frozenset({am_id}) for am_id, name in _NAMES.items()},
    **{name: frozenset({AmId[f"RNDV_{name}"]}) for name in ("RTS", "RTR", "ATS", "ATP")},
    "FRAGMENT": frozenset(
        {AmId.EAGER_FIRST, AmId.EAGER_SYNC_FIRST, AmId.EAGER_MIDDLE, AmId.RNDV_DATA, AmId.AM_FIRST, AmId.AM_MIDDLE}
    ),
    "ANY": frozenset(range(AM_ID_COUNT)),
}


@attrs.frozen
class FaultStruck(Event):
    """`fault` is "crash", "partition", "heal" or "lost"; all but a crash concern `worker` and `peer`."""

    fault: str
    peer: str | None = None


def frame_name(am_id: int) -> str:
    return _NAMES.get(am_id, f"frame {am_id}")


def frames_named(frame: str) -> frozenset[int]:
    if not isinstance(frame, str):
        raise TypeError(f"a frame is named by a str such as 'RTS', not by {type(frame).__name__}")
    if frame.upper() not in _FRAMES:
        raise InvalidParam(f"no frame is called {frame!r}; there are {', '.join(_FRAMES)}")
    return _FRAMES[frame.upper()]


@attrs.define(eq=False)
class Trigger:
    """An action that waits for a frame. Made by `Simulation.before` and `Simulation.after`."""

    _am_ids: frozenset[int]
    _handled: bool
    _sender: Host | None
    _receiver: Host | None
    _remaining: int
    _action: Callback = attrs.field(repr=False)

    @property
    def fired(self) -> bool:
        """Whether the frame came. A test should check, since a fault that never strikes proves nothing."""
        return not self._remaining


class Triggers:
    """The network's watcher."""

    def __init__(self, runner: Runner) -> None:
        self.armed: list[Trigger] = []
        self.firing = False
        self._runner = runner

    def __call__(self, am_id: int, sender: Host, receiver: Host, handled: bool) -> bool:
        fired = False
        for trigger in list(self.armed):
            if (
                am_id in trigger._am_ids
                and handled is trigger._handled
                and trigger._sender in (None, sender)
                and trigger._receiver in (None, receiver)
            ):
                self._runner.scheduler.choices.on_program_ran()  # a count shared by all hosts shows their order
                trigger._remaining -= 1
                if trigger.fired:
                    self.armed.remove(trigger)
                    self._runner.actions.append(self._marked(trigger._action))
                    fired = True
        return fired

    def _marked(self, action: Callback) -> Callable[[], None]:
        def fire() -> None:
            self.firing = True
            try:
                action()
            finally:
                self.firing = False

        return fire
