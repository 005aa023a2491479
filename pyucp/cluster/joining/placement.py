"""This module finds out from the environment whether this process was launched as a rank, and as which.

`pyucp run` gives a `RankAssignment`. Another launcher, such as mpirun or srun, says less, and that is a `Placement`.

A rank's children inherit its variables, so they must be told from the rank. `pyucp run` knows which process it started,
and `launching/runner.py` records the id. Under other launchers the rank is the process that claimed it
(`base/launchers.py`). A child that calls `join` gets a World of one, as it would under plain `python`. An error would
not do, because a `multiprocessing` pool starts a new child for each one that fails, without end.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Final, Self

import attrs

from pyucp import ConfigError
from pyucp.base import launchers
from pyucp.base.launchers import LAUNCHERS, SRUN, TORCHRUN, Launcher
from pyucp.cluster.control import rank_assignment
from pyucp.cluster.control.rank_assignment import RankAssignment
from pyucp.cluster.launching.runner import RANK_PID
from pyucp.cluster.messages import tags
from pyucp.transports.cm import HostPort


@attrs.frozen
class Placement:
    """A placement is this process's rank in a job that another launcher started."""

    launcher: str
    rank: int
    size: int
    one_machine: bool | None  # This is None if the launcher does not say.
    job: str  # This text tells the job from others on the machine.
    coordinator: HostPort | None

    @classmethod
    def from_environment(cls, environment: Mapping[str, str], launchers: Sequence[Launcher] = LAUNCHERS) -> Self | None:
        """Read the placement, or return None if none of these launchers started this process.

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
        """Read and check the variables of one launcher."""
        if launcher.size not in environment:
            raise _size_unknown(launcher, environment)
        size = rank_assignment.read_number(environment, launcher.size, 1, tags.MAX_SIZE)
        rank = rank_assignment.read_number(environment, launcher.rank, 0, size - 1)
        coordinator = (
            rank_assignment.read_coordinator(environment) if rank_assignment.COORDINATOR in environment else None
        )
        if (spread := _spread(launcher)) not in environment:
            return cls(f"the launcher that set {launcher.rank} and {launcher.size}", rank, size, None, "", coordinator)
        one_machine = rank_assignment.read_number(environment, spread, 1, size) == (size if launcher.local_size else 1)
        job = [environment[name] for name in launcher.job if name in environment]
        return cls(launcher.name, rank, size, one_machine, repr(job or _starter(launcher, environment)), coordinator)


def _spread(launcher: Launcher) -> str:
    """Return the name of the variable that says whether the job is on one machine, or "" if the launcher has none."""
    return launcher.local_size or launcher.machines


def _has_started(launcher: Launcher, environment: Mapping[str, str]) -> bool:
    """Return whether the environment shows that this launcher started the process as a rank."""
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
    """Return the id of the launcher's own process on this machine, to name a job that has no variable for that.

    The launcher is the nearest ancestor that lacks this rank's variables. Any nearer ancestors are wrappers.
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


logger = logging.getLogger("pyucp")

_JOINED: Final = "_PYUCP_JOINED_PID"  # This variable holds the id of the process that has joined as the rank.
_JOINED_AS: Final = "_PYUCP_JOINED_AS"  # This variable holds that process's rank and its job's size.


def place_in_job() -> RankAssignment | Placement | None:
    """Return the rank that this process was launched as, or None if it is no rank."""
    environment, pid = os.environ, str(os.getpid())
    launchers.claim_ranks()
    ancestor = environment.get(RANK_PID, pid)  # This is the process that `pyucp run` started, or else this one.
    found: RankAssignment | Placement | None = RankAssignment.from_environment(environment) if ancestor == pid else None
    if found is None:
        claims = {each: launchers.claimant(each, environment) for each in LAUNCHERS}
        ours = [each for each in claims if claims[each] == pid]
        if _repeats_an_ancestors_rank(claims, ancestor):
            ours = [each for each in ours if each is not TORCHRUN]
        if pooled := _started_by_multiprocessing():
            # Such a child finds a rank unclaimed if its parent has not yet imported pyucp. But torch starts real ranks
            # with multiprocessing too, from a parent that is no rank.
            below_a_rank = ancestor != pid or environment.get(_JOINED, pid) != pid
            ours = [each for each in ours if each is TORCHRUN and not below_a_rank]
        # A job that a rank of `pyucp run` starts must not use the outer job's coordinator.
        visible = {
            name: value for name, value in environment.items() if ancestor == pid or name != rank_assignment.COORDINATOR
        }
        found = Placement.from_environment(visible, ours)
        if found is None and not pooled:
            _warn_of_a_wrapper(ancestor if ancestor != pid else _claimant_of_a_job(claims))
    if found is not None:
        environment[_JOINED], environment[_JOINED_AS] = pid, f"{found.rank} {found.size}"
    return found


def _repeats_an_ancestors_rank(claims: dict[Launcher, str | None], ancestor: str) -> bool:
    """Return whether RANK and WORLD_SIZE only repeat the place of a rank from which this process descends.

    A rank sets them so for `torch.distributed`, and its children inherit them. If a rank has really started torchrun,
    then torchrun's own id for the run is there too.
    """
    environment, pid = os.environ, str(os.getpid())
    if "TORCHELASTIC_RUN_ID" in environment:
        return False
    variables = [(each.rank, each.size) for each, claimant in claims.items() if claimant not in (None, pid)]
    if ancestor != pid:
        variables.append((rank_assignment.RANK, rank_assignment.SIZE))
    places = {f"{environment.get(rank)} {environment.get(size)}" for rank, size in variables}
    if environment.get(_JOINED, pid) != pid:
        places.add(environment.get(_JOINED_AS, ""))
    return f"{environment.get(TORCHRUN.rank)} {environment.get(TORCHRUN.size)}" in places


def _started_by_multiprocessing() -> bool:
    """Return whether this process is a child of `multiprocessing`, without importing that package."""
    process = sys.modules.get("multiprocessing.process")
    if process is None:
        return False
    # While a new child imports its parent's script, only this private flag shows what it is.
    return process.parent_process() is not None or getattr(process.current_process(), "_inheriting", False)


def _claimant_of_a_job(claims: dict[Launcher, str | None]) -> str | None:
    """Return the id of the ancestor that has claimed a rank in a job of several, if there is one."""
    several = (each for each in claims if os.environ.get(each.size, "1") != "1")
    return next((claims[each] for each in several if claims[each] not in (None, str(os.getpid()))), None)


def _warn_of_a_wrapper(ancestor: str | None) -> None:
    """Warn if an ancestor has the rank and has not joined, since it may have been meant as a wrapper."""
    if ancestor is not None and os.environ.get(_JOINED) != ancestor:
        logger.warning(
            "this process joins a world of one, because its ancestor, process %s, is the rank that was launched;"
            " a wrapper written in Python hands the rank on with os.execv",
            ancestor,
        )
