"""pyucp's pytest plugin: the `simulation` fixture.

pytest loads this in every project that has pyucp installed. So it stands outside the package, and until a test asks
for the fixture it imports none of pyucp and hooks into no test. `-p no:pyucp` turns it off.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pyucp.testing import Simulation


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("pyucp").addoption(
        "--pyucp-seed", type=int, metavar="N", help="the seed of every simulation fixture, to replay a failure"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "simulation(**arguments): the arguments of the simulation fixture's Simulation")


@pytest.fixture
def simulation(request: pytest.FixtureRequest) -> Iterator[Simulation]:
    """A pyucp Simulation under a new seed, which a failure prints.

    The test fails if it leaves a request pending or a message unmatched, or changes a send buffer in flight.
    `@pytest.mark.simulation(...)` gives Simulation's arguments.
    """
    from pyucp.testing.simulator.fixture import simulation_for

    yield from simulation_for(request)
