"""The variables by which other launchers tell a process its rank, and which process they are meant for.

A process inherits its parent's variables, so a rank's children have the rank's too. It cannot be assumed that the
launcher's own child is the rank, because that may be a wrapper, such as a shell script or `uv run`. So the first
process that imports pyucp claims the rank. It records its process id in one more variable, which its descendants
inherit, and by which they see that the rank is taken.

This module is imported early, so it imports next to nothing.
"""

import os
import re
from collections.abc import Mapping
from typing import Final, NamedTuple


class Launcher(NamedTuple):
    """The names of a launcher's variables. A name is empty if the launcher has no such variable."""

    name: str
    rank: str
    size: str = ""
    local_size: str = ""  # This says how many ranks this machine has.
    machines: str = ""  # This says how many machines the job has, for a launcher that gives no local size.
    job: tuple[str, ...] = ()  # Together these tell this job from others on the machine.
    # This hints at how many ranks a machine has. It is good enough for sharing out memory, but not for joining.
    local_size_hint: str = ""


TORCHRUN: Final = Launcher(
    "torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", job=("TORCHELASTIC_RUN_ID", "MASTER_PORT")
)
SRUN: Final = Launcher(
    "srun",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",  # A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process.
    machines="SLURM_STEP_NUM_NODES",
    job=("SLURM_JOB_ID", "SLURM_STEP_ID"),
    local_size_hint="SLURM_STEP_TASKS_PER_NODE",
)

# Launchers nest, and the inner one counts, so it comes first: mpirun in a Slurm job starts its daemons with srun.
LAUNCHERS: Final = (
    TORCHRUN,
    Launcher(
        "mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        job=("PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"),
    ),
    Launcher("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    SRUN,
    # These say too little for the ranks to find each other. They are listed so that no rank runs alone by mistake.
    Launcher("mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    Launcher("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    Launcher("a PMI launcher", "PMI_ID"),
    Launcher("a PMIx launcher", "PMIX_RANK"),
    Launcher("PALS", "PALS_RANKID", local_size_hint="PALS_LOCAL_SIZE"),
    Launcher("aprun", "ALPS_APP_PE"),
)

OWN_LOCAL_SIZE: Final = "PYUCP_LOCAL_SIZE"
"""The variable in which `pyucp run` says how many ranks it has started on this machine."""


def local_size(environment: Mapping[str, str]) -> int:
    """Return how many ranks the innermost launcher has started on this machine, or 1 if no launcher says."""
    # Slurm is asked last, because it gives its variable to whatever launcher runs inside a job.
    inner_first = sorted(LAUNCHERS, key=lambda launcher: launcher is SRUN)
    for name in OWN_LOCAL_SIZE, *(launcher.local_size or launcher.local_size_hint for launcher in inner_first):
        # Slurm lists every machine, as in "4(x2),3", and the largest count is the safe one.
        if name and (counts := re.findall(r"(?:^|,)([1-9][0-9]{0,8})", environment.get(name, ""))):
            return max(map(int, counts))
    return 1


def claim_ranks() -> None:
    """Claim each rank in this process's environment that no ancestor has claimed."""
    for launcher in LAUNCHERS:
        if launcher.rank in os.environ and claimant(launcher, os.environ) is None:
            os.environ[_claim_variable(launcher)] = f"{os.getpid()} {_values(launcher, os.environ)}"


def claimant(launcher: Launcher, environment: Mapping[str, str]) -> str | None:
    """The id of the process that has claimed this launcher's rank, if one has.

    A claim holds the launcher's values as they were. If those have changed since, the claimant has started a job of
    its own, whose ranks are free.
    """
    pid, _, values = environment.get(_claim_variable(launcher), "").partition(" ")
    return pid if values == _values(launcher, environment) else None


def _claim_variable(launcher: Launcher) -> str:
    return f"_PYUCP_CLAIM_{launcher.rank}"


def _values(launcher: Launcher, environment: Mapping[str, str]) -> str:
    """The values of the variables that identify a rank and its job, as one string."""
    return ascii([environment.get(name) for name in (launcher.rank, launcher.size, *launcher.job) if name])
