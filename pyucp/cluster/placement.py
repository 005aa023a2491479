"""What other launchers tell a process, through its environment."""

import os
from collections.abc import Mapping
from typing import Final, Self

import attrs

from pyucp.cluster import tags, ticket
from pyucp.transports.cm import HostPort


@attrs.frozen
class Launcher:
    """The names of its variables."""

    name: str
    rank: str
    size: str
    local_size: str | None  # how many ranks this machine has; or else
    machines: str | None  # how many machines the job has
    job: tuple[str, ...]  # together they tell this job from others on the machine


# Launchers nest, and the inner one counts: mpirun in a Slurm job starts its daemons with srun.
LAUNCHERS: Final = (
    Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", None, ("TORCHELASTIC_RUN_ID", "MASTER_PORT")),
    Launcher(
        "mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        None,
        ("PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"),
    ),
    Launcher("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", None, ()),
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but is one process. Only a step has these.
    Launcher(
        "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", None, "SLURM_STEP_NUM_NODES", ("SLURM_JOB_ID", "SLURM_STEP_ID")
    ),
)


@attrs.frozen
class Placement:
    """What another launcher says of this process."""

    launcher: str
    rank: int
    size: int
    one_machine: bool
    job: str
    coordinator: HostPort | None

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self | None:
        for launcher in LAUNCHERS:
            spread = launcher.local_size or launcher.machines or ""
            if {launcher.rank, launcher.size, spread} <= environment.keys():
                size = ticket.read_number(environment, launcher.size, 1, tags.MAX_SIZE)
                rank = ticket.read_number(environment, launcher.rank, 0, size - 1)
                one_machine = ticket.read_number(environment, spread, 1, size) == (size if launcher.local_size else 1)
                job = [environment[name] for name in launcher.job if name in environment] or [str(os.getppid())]
                coordinator = ticket.read_coordinator(environment) if ticket.COORDINATOR in environment else None
                return cls(launcher.name, rank, size, one_machine, repr(job), coordinator)
        return None
