"""Only a process that was launched as a rank is one: not its children, and not the wrappers around it."""

import contextlib
import subprocess
import sys

import pytest

from tests.cluster.jobs import LIMIT, environment, run, write_script
from tests.support import reserved_port

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and a shell")

# The variables of rank {0} of 2 under each launcher. tests/cluster/test_launchers.py runs real ones.
VARIABLES = {
    "torchrun": "RANK={0} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_PORT=1",
    "mpirun": "OMPI_COMM_WORLD_RANK={0} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_RANK={0}",
    "mpiexec": "PMI_RANK={0} PMI_SIZE=2 MPI_LOCALNRANKS=2",
    "srun": "SLURM_PROCID={0} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=7",
}
SHELL_WRAPPER = ("sh", "-c", '"$@"; exit $?', "sh")

CHILDREN = """
    import multiprocessing, subprocess
    world = join()  # a spawned child runs this line too

    def size_in_a_child(_):
        with join() as own:
            return own.size

    if sys.argv[1:] == ["child"]:
        print(world.size)
    elif __name__ == "__main__":
        # A rank sets these for torch.distributed.
        os.environ.update(RANK=str(world.rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_PORT="2")
        sizes = [int(subprocess.check_output([sys.executable, __file__, "child"]))]
        for method in "fork", "spawn", "forkserver":
            with multiprocessing.get_context(method).Pool(1) as pool:
                sizes += pool.map(size_in_a_child, [0])
        sys.stdout.write(f"children {sizes} ranks {world.allreduce(1).wait()}\\n")
"""

EARLY_CHILD = """
    import subprocess
    subprocess.run([sys.executable, "-c", "import pyucp; print('child', pyucp.cluster.join().size)"], check=True)
    print("rank", join().size)
"""


def launch(folder, variables, body, wrapper=(), **more):
    """Start two ranks as another launcher would. Gives what they wrote to stdout and stderr."""
    argv = [*wrapper, sys.executable, write_script(folder, body)]
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(2):
            own = dict(word.split("=") for word in variables.format(rank).split())
            env = environment(**own, **more, TMPDIR=str(folder), PYUCP_JOIN_TIMEOUT="60s")
            ranks.append(subprocess.Popen(argv, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
            stack.enter_context(ranks[-1])
            stack.callback(ranks[-1].kill)
        outputs, errors = map("".join, zip(*[rank.communicate(timeout=LIMIT) for rank in ranks], strict=True))
        assert [rank.returncode for rank in ranks] == [0, 0], errors
    return outputs, errors


@pytest.mark.parametrize("forked", ["y", pytest.param("n", marks=pytest.mark.slow)])
def test_each_kind_of_child_of_a_rank_is_a_world_of_one(tmp_path, forked):
    finished = run(tmp_path, 2, CHILDREN, env={"PYUCP_FORK_RANKS": forked})
    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.stdout.count("children [1, 1, 1, 1] ranks 2") == 2


@pytest.mark.parametrize(
    "launcher", [name if name == "mpiexec" else pytest.param(name, marks=pytest.mark.slow) for name in VARIABLES]
)
def test_behind_a_wrapper_the_script_is_the_rank_and_its_children_are_not(tmp_path, launcher):
    output, errors = launch(tmp_path, VARIABLES[launcher], CHILDREN, SHELL_WRAPPER)
    assert (output, errors) == ("children [1, 1, 1, 1] ranks 2\n" * 2, "")


def test_a_child_that_joins_before_its_rank_does_not_take_its_place_and_says_so(tmp_path):
    finished = run(tmp_path, 2, EARLY_CHILD)
    for output, errors in (finished.stdout, finished.stderr), launch(tmp_path, VARIABLES["srun"], EARLY_CHILD):
        assert (output.count("child 1"), output.count("rank 2")) == (2, 2)
        assert errors.count("joins a world of one, because its ancestor") == 2


def test_importing_pyucp_is_enough_to_claim_the_rank(tmp_path):
    script = """
        import subprocess, pyucp
        subprocess.run([sys.executable, "-c", "import pyucp; print(getattr(pyucp.cluster, 'join')().size)"], check=True)
    """
    assert launch(tmp_path, VARIABLES["mpirun"], script)[0] == "1\n1\n"


def test_a_pool_that_starts_before_the_rank_has_imported_pyucp_has_no_ranks(tmp_path):
    script = """
        import multiprocessing

        def size(_):
            from pyucp.cluster import join as enter
            return enter().size

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(size, [0]), size(0))
    """
    assert launch(tmp_path, VARIABLES["mpirun"], script) == ("[1] 2\n" * 2, "")


def test_a_rank_can_start_a_job_of_its_own(tmp_path):
    (inner := tmp_path / "inner.py").write_text("import pyucp\nprint('inner', pyucp.cluster.join().size)")
    script = f"""
        import subprocess
        with join() as world:
            if world.rank == 1:
                subprocess.run([sys.executable, "-m", "pyucp", "run", "-n", "3", {str(inner)!r}], check=True)
    """
    assert launch(tmp_path, VARIABLES["srun"], script)[0].count("inner 3") == 3


def test_the_ranks_of_an_unknown_launcher_meet_at_a_named_coordinator(tmp_path):
    with reserved_port() as port:
        meeting = {"PYUCP_COORDINATOR": f"127.0.0.1:{port}", "PYUCP_KEY": "secret"}
        assert launch(tmp_path, "PMI_RANK={0} PMI_SIZE=2", "print(join().size)", **meeting) == ("2\n2\n", "")


def test_a_rank_is_told_how_many_share_its_machine(tmp_path):
    finished = run(tmp_path, 3, "join(); print(os.environ['PYUCP_LOCAL_SIZE'])")
    assert (sorted(finished.stdout.splitlines()), finished.stderr) == (["[0] 3", "[1] 3", "[2] 3"], "")
