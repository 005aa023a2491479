"""This module defines the environment variables by which `pyucp run` tells a process which rank it is."""

import contextlib
from collections.abc import Mapping
from typing import Final, Self

import attrs

from pyucp import ConfigError, InvalidParam
from pyucp.base import launchers
from pyucp.cluster.messages import tags
from pyucp.config.settings import Assignment, Settings
from pyucp.core.targets import parse_target
from pyucp.transports.cm import HostPort

RANK: Final = "PYUCP_RANK"
SIZE: Final = "PYUCP_SIZE"
LOCAL_SIZE: Final = launchers.OWN_LOCAL_SIZE  # This many ranks share this machine, and so its memory.
COORDINATOR: Final = "PYUCP_COORDINATOR"
JOB: Final = "PYUCP_JOB"
KEY: Final = "PYUCP_KEY"


@attrs.frozen
class RankAssignment:
    """A rank assignment is all that a process needs to join a job: its rank, and how to reach the coordinator."""

    rank: int
    size: int
    coordinator: HostPort
    job: str  # This token tells the job from another with the same key and port.
    key: bytes | None = attrs.field(repr=False)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self | None:
        """Read the assignment, or return None if `pyucp run` did not start this process."""
        if not {RANK, SIZE, JOB} & environment.keys():
            return None
        if missing := [name for name in (RANK, SIZE, COORDINATOR, JOB) if name not in environment]:
            raise ConfigError(
                f"the environment has some of a job's variables but not {', '.join(missing)}; "
                "start the script with `pyucp run`, or unset the others to run it alone"
            )
        size = read_number(environment, SIZE, 1, tags.MAX_SIZE)
        key = Settings.parse({"key": Assignment(KEY, environment.get(KEY, "none"), "the environment")}).key
        return cls(
            read_number(environment, RANK, 0, size - 1), size, read_coordinator(environment), environment[JOB], key
        )

    def to_environment(self) -> dict[str, str]:
        return {
            RANK: str(self.rank),
            SIZE: str(self.size),
            COORDINATOR: str(self.coordinator),
            JOB: self.job,
            KEY: key_text(self.key),
        }


def key_text(key: bytes | None) -> str:
    """Return a key as the value of `PYUCP_KEY`."""
    return "none" if key is None else key.decode(errors="surrogateescape")


def read_number(environment: Mapping[str, str], name: str, lowest: int, highest: int) -> int:
    """Return a variable's value as an integer in this range, or raise a `ConfigError` that names the variable."""
    text = environment[name]
    with contextlib.suppress(ValueError):
        if lowest <= int(text) <= highest:
            return int(text)
    raise ConfigError(f"{name} is {text!r}, not a number from {lowest} to {highest}")


def read_coordinator(environment: Mapping[str, str]) -> HostPort:
    try:
        return parse_target(environment[COORDINATOR])
    except InvalidParam:
        raise ConfigError(
            f"{COORDINATOR} is {environment[COORDINATOR]!r}, not HOST:PORT with a port from 1 to 65535"
        ) from None
