"""What another launcher, such as mpirun or srun, says of this process through its environment."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Self

import attrs

from pyucp import ConfigError
from pyucp.base.launchers import LAUNCHERS, SRUN, TORCHRUN, Launcher
from pyucp.cluster import tags, ticket
from pyucp.transports.cm import HostPort


@attrs.frozen
class Placement:
    """This process's rank in a job of another launcher."""

    launcher: str
    rank: int
    size: int
    one_machine: bool | None  # None if the launcher does not say
    job: str  # tells this job from others on the machine
    coordinator: HostPort | None

    @classmethod
    def from_environment(cls, environment: Mapping[str, str], launchers: Sequence[Launcher] = LAUNCHERS) -> Self | None:
        """None if none of these launchers started this process.

        A launcher whose variables are all there is preferred, since one launcher often sets some of another's. But
        while any variable says that there are other ranks, the answer is never that this one is alone.
        """
        present = [launcher for launcher in launchers if _has_started(launcher, environment)]
        complete = next((launcher for launcher in present if _spread(launcher) in environment), None)
        found = None if complete is None else cls._read(complete, environment)
        if found is not None and found.size > 1:
            return found
        for launcher in present:
            if _spread(launcher) not in environment and launcher.size in environment:
                found = cls._read(launcher, environment)
                if found.size > 1:
                    return found
        for launcher in present:
            if launcher.size not in environment and (found is None or environment[launcher.rank] != "0"):
                raise _size_unknown(launcher, environment)
        return found

    @classmethod
    def _read(cls, launcher: Launcher, environment: Mapping[str, str]) -> Self:
        if launcher.size not in environment:
            raise _size_unknown(launcher, environment)
        size = ticket.read_number(environment, launcher.size, 1, tags.MAX_SIZE)
        rank = ticket.read_number(environment, launcher.rank, 0, size - 1)
        coordinator = ticket.read_coordinator(environment) if ticket.COORDINATOR in environment else None
        if (spread := _spread(launcher)) not in environment:
            return cls(f"the launcher that set {launcher.rank} and {launcher.size}", rank, size, None, "", coordinator)
        one_machine = ticket.read_number(environment, spread, 1, size) == (size if launcher.local_size else 1)
        job = [environment[name] for name in launcher.job if name in environment]
        return cls(launcher.name, rank, size, one_machine, repr(job or _starter(launcher, environment)), coordinator)


def _spread(launcher: Launcher) -> str:
    """The variable that says whether the job is on one machine. It is empty if the launcher has none."""
    return launcher.local_size or launcher.machines


def _has_started(launcher: Launcher, environment: Mapping[str, str]) -> bool:
    if launcher.rank not in environment:
        return False
    # RANK alone could be any program's variable, and Slurm gives a batch script the rank 0.
    innocent = launcher is TORCHRUN or (launcher is SRUN and environment[launcher.rank] == "0")
    return launcher.size in environment or not innocent


def _size_unknown(launcher: Launcher, environment: Mapping[str, str]) -> ConfigError:
    return ConfigError(
        f"{launcher.rank} is {environment[launcher.rank]!r}, so {launcher.name} has started this process as a rank, but"
        f" {f'{launcher.size} is not set' if launcher.size else 'no variable says of how many'}. Start the job with"
        f" `pyucp run`; or set RANK and WORLD_SIZE for each rank; or unset {launcher.rank} to run the script alone"
    )


def _starter(launcher: Launcher, environment: Mapping[str, str]) -> int:
    """The id of the launcher's own process on this machine, which names a job that has no variable for that.

    It is the nearest ancestor that lacks this rank's variables. Any ancestors before it are wrappers.
    """
    import psutil

    names = (launcher.rank, launcher.size, _spread(launcher))
    pid = os.getppid()
    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            pid, theirs = ancestor.pid, ancestor.environ()
            if any(theirs.get(name) != environment.get(name) for name in names):
                break
    return pid
