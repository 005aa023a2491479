"""This is pyucp's pytest plugin, which supplies the `simulation` fixture.

pytest loads this module in every project that has pyucp installed, whether or not that project's tests use it. The
module therefore lives outside the `pyucp` package, and until a test asks for the fixture it imports none of pyucp and
hooks into no test. The fixture's work is in `pyucp/testing/simulator/fixture.py`. `-p no:pyucp` turns the plugin off.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pyucp.testing import Simulation


def pytest_addoption(parser: pytest.Parser) -> None:
    """Add the command-line option that replays a failed test under its seed."""
    parser.getgroup("pyucp").addoption(
        "--pyucp-seed", type=int, metavar="N", help="the seed of every simulation fixture, to replay a failure"
    )


def pytest_configure(config: pytest.Config) -> None:
    """Register the `simulation` marker, so that `--strict-markers` accepts it."""
    config.addinivalue_line("markers", "simulation(**arguments): the arguments of the simulation fixture's Simulation")


@pytest.fixture
def simulation(request: pytest.FixtureRequest) -> Iterator[Simulation]:
    """Give the test a pyucp Simulation under a new seed, which a failure prints.

    The test fails if it leaves a request pending or a message unmatched, or changes a send buffer in flight.
    `@pytest.mark.simulation(...)` gives Simulation's arguments.
    """
    from pyucp.testing.simulator.fixture import simulation_for

    yield from simulation_for(request)
