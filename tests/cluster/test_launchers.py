"""`join` under other launchers: real Open MPI, MPICH and Slurm, in namespaces, since they listen on every device."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import pyucp
from pyucp.cluster import join
from pyucp.cluster.joining.placement import Placement
from tests.cluster.jobs import LIMIT, ROOT, environment, write_script
from tests.cluster.lan import Namespace, missing
from tests.cluster.test_descent import CHILDREN, SHELL_WRAPPER

HEAT = (sys.executable, ROOT / "examples" / "heat.py", "--steps", "20")
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}
SRUN = {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_NUM_NODES": "2"}
LONE_STEP = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NUM_NODES": "1"}
PMI = {"PMI_RANK": "1", "PMI_SIZE": "4"}


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """`join` records its claim to a rank in the environment, where later tests must not find it."""
    monkeypatch.setattr(os, "environ", dict(os.environ))


@pytest.fixture
def mpirun():
    if (path := shutil.which("mpirun.openmpi")) is None:
        missing("Open MPI is not installed (Debian's openmpi-bin)")
    return path, "--allow-run-as-root", "--oversubscribe"


@pytest.fixture
def folder():
    """Short, since sockets are made in it."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def test_the_solver_runs_under_mpirun_with_no_settings(mpirun, folder):
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(
            Namespace(stack, "localhost").start(*mpirun, "-n", 3, *HEAT, TMPDIR=str(folder), UCX_TLS=None)
        )
        output, errors = job.communicate(timeout=LIMIT)
    assert job.returncode == 0, errors
    assert "heat ok: 20 steps on 3 ranks" in output
    assert list(folder.glob("pyucp-*/*")) == [], "the key was left behind"


@pytest.fixture
def mpich():
    """MPICH's launcher. Debian's package would displace Open MPI's mpirun, so no check insists on it."""
    if (path := shutil.which("mpiexec.hydra")) is None:
        pytest.skip("MPICH is not installed")
    return (path,)


@pytest.mark.parametrize("launcher", ["mpirun", "mpich"])
def test_a_script_behind_a_wrapper_is_the_rank_and_its_children_are_not(launcher, request, folder):
    argv = [*request.getfixturevalue(launcher), "-n", 2, *SHELL_WRAPPER, sys.executable, write_script(folder, CHILDREN)]
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(Namespace(stack, "localhost").start(*argv, TMPDIR=str(folder)))
        output, errors = job.communicate(timeout=LIMIT)
    assert job.returncode == 0, errors
    assert output.count("children [1, 1, 1, 1] ranks 2") == 2


def test_the_solver_runs_under_mpirun_on_two_hosts(mpirun, lan, folder):
    shell = folder / "remote-shell"  # in place of ssh
    shell.write_text(f'#!/bin/sh\nshift\nexec nsenter --target={lan.hosts[1].pid} --net --uts --mount sh -c "$*"\n')
    shell.chmod(0o700)
    options = ["--host", "laptop0:2,laptop1", "--mca", "plm_rsh_agent", shell, "--mca", "oob_tcp_if_include", "wlan0"]
    options += ["-x", "PYUCP_KEY", "-x", "PYUCP_COORDINATOR=laptop0:29500"]
    with lan.hosts[0].start(*mpirun, *options, "-n", 3, *HEAT, PYUCP_KEY="secret", TMPDIR=str(folder)) as job:
        output, errors = job.communicate(timeout=LIMIT)
    assert job.returncode == 0, errors
    assert "heat ok: 20 steps on 3 ranks" in output


@pytest.mark.slow
def test_the_solver_runs_under_srun_and_a_batch_script_is_a_world_of_one(folder):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "srun", "munged"))) or os.geteuid() != 0:
        missing("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    solver = " ".join(map(str, HEAT))
    batch = ["sbatch", "--wait", "-n", "3", "-o", folder / "output", "--wrap", f"{solver} && srun {solver}"]
    private = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    argv = [*private, "sh", Path(__file__).with_name("slurm.sh"), folder, *batch]
    result = subprocess.run(argv, env=environment(), capture_output=True, text=True, timeout=LIMIT)
    assert result.returncode == 0, result.stderr + "".join(log.read_text() for log in folder.glob("*.log"))
    output = (folder / "output").read_text()
    assert "heat ok: 20 steps on 1 rank" in output
    assert "heat ok: 20 steps on 3 ranks" in output


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, None),
        ({"RANK": "1"}, None),
        ({"RANK": "1", "WORLD_SIZE": "2"}, ("the launcher that set RANK and WORLD_SIZE", 1, 2, None)),
        (LONE_STEP | {"PMIX_RANK": "0"}, ("srun", 0, 1, True)),
        (LONE_STEP | PMI, ("the launcher that set PMI_RANK and PMI_SIZE", 1, 4, None)),
        (SRUN, ("srun", 2, 3, False)),
        (SRUN | {"PMI_RANK": "2", "PMI_SIZE": "3"}, ("srun", 2, 3, False)),
        (SRUN | OPEN_MPI, ("mpirun", 1, 4, True)),
        (SRUN | {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}, ("torchrun", 1, 2, True)),
    ],
)
def test_the_innermost_launcher_counts(variables, expected):
    found = Placement.from_environment(variables)
    assert (found and (found.launcher, found.rank, found.size, found.one_machine)) == expected


@pytest.mark.parametrize(
    ("variables", "error", "message"),
    [
        (SRUN | {"PYUCP_KEY": "secret"}, pyucp.ConfigError, "under srun, ranks on several machines need"),
        (SRUN | {"PYUCP_COORDINATOR": "127.0.0.1:1"}, pyucp.ConfigError, "and PYUCP_KEY, a secret"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_RANK": "4"}, pyucp.ConfigError, "not a number from 0 to 3"),
        (PMI, pyucp.ConfigError, "set PMI_RANK and PMI_SIZE, the 4 ranks need .* PYUCP_COORDINATOR"),
        ({"FLUX_TASK_RANK": "0", "FLUX_JOB_SIZE": "2"}, pyucp.ConfigError, "FLUX_JOB_SIZE, the 2 ranks need"),
        ({"PMIX_RANK": "0"}, pyucp.ConfigError, "PMIX_RANK is '0', .* no variable says of how many"),
        (LONE_STEP | {"PMIX_RANK": "1"}, pyucp.ConfigError, "PMIX_RANK is '1'"),
        ({"OMPI_COMM_WORLD_RANK": "0"}, pyucp.ConfigError, "OMPI_COMM_WORLD_SIZE is not set"),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "4"}, pyucp.ConfigError, "SLURM_STEP_NUM_TASKS is not set"),
        (OPEN_MPI, pyucp.Unreachable, "rank 1 could not join under mpirun: gave up .*rank 0 has not written"),
        (OPEN_MPI | {"OMPI_COMM_WORLD_RANK": "0"}, pyucp.Unreachable, "waiting for ranks 1, 2, 3"),
    ],
)
def test_a_job_that_cannot_meet_says_why(monkeypatch, tmp_path, variables, error, message):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=message):
        join(config={"JOIN_TIMEOUT": "1s"})


@pytest.mark.skipif(sys.platform == "win32", reason="has no shared temporary folder")
def test_the_key_is_not_left_where_others_could_read_it(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (shared := tmp_path / f"pyucp-{os.getuid()}").mkdir()
    shared.chmod(0o777)
    for name, value in OPEN_MPI.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(pyucp.ConfigError, match="not a folder of this user's alone"):
        join()
