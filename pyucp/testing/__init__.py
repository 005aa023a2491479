"""Tools for testing programs that use UCP, and pyucp itself.

Each name is imported when first used, so that those that need no Hypothesis work without it.
"""

import importlib
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from pyucp.testing import steps, strategies
    from pyucp.testing.backend_protocol import BackendError, MatchingBackend
    from pyucp.testing.backends import PyucpBackend, SimulatedBackend
    from pyucp.testing.conformance import ConformanceError, check_transport
    from pyucp.testing.exploration import Exploration, Outcome, explore
    from pyucp.testing.faults import FaultStruck, Trigger
    from pyucp.testing.machine import TagMatchingMachine
    from pyucp.testing.model import MatchingModel
    from pyucp.testing.referee import MatchingError, check_program
    from pyucp.testing.runner import Deadlock
    from pyucp.testing.simulation import Simulation, SimulationStep
    from pyucp.transports.simulated.devices import SimulatedDevice

__all__ = [
    "BackendError",
    "ConformanceError",
    "Deadlock",
    "Exploration",
    "FaultStruck",
    "MatchingBackend",
    "MatchingError",
    "MatchingModel",
    "Outcome",
    "PyucpBackend",
    "SimulatedBackend",
    "SimulatedDevice",
    "Simulation",
    "SimulationStep",
    "TagMatchingMachine",
    "Trigger",
    "check_program",
    "check_transport",
    "explore",
    "steps",
    "strategies",
]

_HOMES: Final = {
    "BackendError": "pyucp.testing.backend_protocol",
    "ConformanceError": "pyucp.testing.conformance",
    "Deadlock": "pyucp.testing.runner",
    "Exploration": "pyucp.testing.exploration",
    "FaultStruck": "pyucp.testing.faults",
    "MatchingBackend": "pyucp.testing.backend_protocol",
    "MatchingError": "pyucp.testing.referee",
    "MatchingModel": "pyucp.testing.model",
    "Outcome": "pyucp.testing.exploration",
    "PyucpBackend": "pyucp.testing.backends",
    "SimulatedBackend": "pyucp.testing.backends",
    "SimulatedDevice": "pyucp.transports.simulated.devices",
    "Simulation": "pyucp.testing.simulation",
    "SimulationStep": "pyucp.testing.simulation",
    "TagMatchingMachine": "pyucp.testing.machine",
    "Trigger": "pyucp.testing.faults",
    "check_program": "pyucp.testing.referee",
    "check_transport": "pyucp.testing.conformance",
    "explore": "pyucp.testing.exploration",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
