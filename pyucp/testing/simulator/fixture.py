"""What the `simulation` fixture does. `pytest_pyucp` loads this, and its hooks, when a test first asks for it."""

import random
import sys
from collections.abc import Generator, Iterator
from typing import Final

import pytest

from pyucp.testing.simulator.simulation import Simulation

_SIMULATION: Final = pytest.StashKey[Simulation]()


def simulation_for(request: pytest.FixtureRequest) -> Iterator[Simulation]:
    plugins, hooks = request.config.pluginmanager, sys.modules[__name__]
    if not plugins.is_registered(hooks):
        plugins.register(hooks)
    arguments = {}
    for marker in reversed(list(request.node.iter_markers("simulation"))):  # the closest wins
        if marker.args:
            raise TypeError("the simulation marker takes keywords only, such as seed=1")
        arguments.update(marker.kwargs)
    if not arguments.get("keep_events", True):
        raise ValueError("the simulation fixture needs keep_events, to see whether a send buffer changes in flight")
    if "schedule" not in arguments:
        if (seed := request.config.getoption("--pyucp-seed")) is not None:
            arguments["seed"] = seed
        arguments.setdefault("seed", random.SystemRandom().getrandbits(32))
    made = request.node.stash[_SIMULATION] = Simulation(**arguments)
    yield made
    made._abandon()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    """Looks for leftovers here, since in the fixture's teardown they would be an error after a test that passed."""
    outcome = yield
    if (made := item.stash.get(_SIMULATION, None)) is not None and (complaints := _leftovers(made)):
        pytest.fail("\n".join(complaints), pytrace=False)
    return outcome


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if (made := item.stash.get(_SIMULATION, None)) is not None:
        if report.failed and made.seed is not None:
            replay = f"The simulation's seed was {made.seed}. Replay it with --pyucp-seed={made.seed}"
            report.sections.append(("pyucp simulation", replay))
        if report.when == "teardown":
            del item.stash[_SIMULATION]  # pytest keeps every item, and a trace can be large
    return report


def _leftovers(made: Simulation) -> list[str]:
    made.run()  # what would end by itself is no leftover, and whether it had yet would depend on the seed
    complaints = list(made.changed_buffers)
    pending = any(worker.pending_requests() for worker in made.workers)
    unmatched = any(worker.unexpected_messages() for worker in made.workers)
    if left := [what for what, found in (("requests pending", pending), ("messages unmatched", unmatched)) if found]:
        complaints.append(f"the test left {' and '.join(left)}:\n{made.explain()}")
    return complaints
