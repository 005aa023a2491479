"""Tools for testing programs that use UCP, and pyucp itself.

Each name is imported when first used, so that those that need no Hypothesis work without it.
"""

import importlib
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from pyucp.testing import steps, strategies
    from pyucp.testing.conformance import ConformanceError, check_transport
    from pyucp.testing.matching.backends import PyucpBackend, SimulatedBackend
    from pyucp.testing.matching.checker import MatchingError, check_program
    from pyucp.testing.matching.contract import BackendError, MatchingBackend
    from pyucp.testing.matching.machine import TagMatchingMachine
    from pyucp.testing.matching.model import MatchingModel
    from pyucp.testing.simulator.exploration import Exploration, Outcome, explore
    from pyucp.testing.simulator.faults import FaultStruck, Trigger
    from pyucp.testing.simulator.runner import Deadlock
    from pyucp.testing.simulator.simulation import Simulation, SimulationStep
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
    "BackendError": "pyucp.testing.matching.contract",
    "ConformanceError": "pyucp.testing.conformance",
    "Deadlock": "pyucp.testing.simulator.runner",
    "Exploration": "pyucp.testing.simulator.exploration",
    "FaultStruck": "pyucp.testing.simulator.faults",
    "MatchingBackend": "pyucp.testing.matching.contract",
    "MatchingError": "pyucp.testing.matching.checker",
    "MatchingModel": "pyucp.testing.matching.model",
    "Outcome": "pyucp.testing.simulator.exploration",
    "PyucpBackend": "pyucp.testing.matching.backends",
    "SimulatedBackend": "pyucp.testing.matching.backends",
    "SimulatedDevice": "pyucp.transports.simulated.devices",
    "Simulation": "pyucp.testing.simulator.simulation",
    "SimulationStep": "pyucp.testing.simulator.simulation",
    "TagMatchingMachine": "pyucp.testing.matching.machine",
    "Trigger": "pyucp.testing.simulator.faults",
    "check_program": "pyucp.testing.matching.checker",
    "check_transport": "pyucp.testing.conformance",
    "explore": "pyucp.testing.simulator.exploration",
}


def __getattr__(name: str) -> object:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
