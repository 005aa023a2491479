"""Worlds of real processes: the examples, and what the simulator cannot show."""

import json
import subprocess
import sys

import pytest

from pyucp.cluster import World
from tests.cluster.jobs import LIMIT, ROOT, command, run


@pytest.mark.parametrize(("example", "size"), [("heat", 1), ("heat", 3), ("farm", 1), ("farm", 3)])
def test_an_example_equals_its_serial_result(example, size):
    finished = command("run", "-n", size, ROOT / "examples" / f"{example}.py")
    assert (finished.returncode, finished.stderr) == (0, "")
    assert f"{example} ok" in finished.stdout


@pytest.mark.parametrize("settings", [{}, {"UCX_TLS": "tcp", "UCX_RNDV_THRESH": "0"}], ids=["default", "rendezvous"])
def test_collectives_equal_numpy_and_a_receive_from_a_rank_that_has_left_fails(tmp_path, settings):
    script = """
        import numpy as np
        with join() as world:
            for length in 1, 100_003:
                data = np.arange(9 * length).reshape(3, 3, length)
                assert np.array_equal(world.allreduce(data[rank]).wait(), data.sum(0))
                assert np.array_equal(world.allgather(data[rank]).wait(), data)
                assert np.array_equal(world.alltoall(data[rank]).wait(), data[:, rank])
                assert np.array_equal(world.broadcast(None if rank else data).wait(), data)
            if rank:
                world.send_array(data, 0)
            else:
                assert all(np.array_equal(world.recv_array(source).wait().array, data) for source in (2, 1))
                try:
                    world.recv(bytearray(1), source=2).wait()
                except pyucp.ConnectionReset as error:
                    print(error)
    """
    finished = run(tmp_path, 3, script, env=settings)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "rank 2 has closed its World" in finished.stdout


def test_mismatched_shapes_end_the_job_with_the_reason(tmp_path):
    finished = run(tmp_path, 2, "with join() as world: world.allreduce([0.0] * (rank + 1)).wait()")
    assert finished.returncode == 1
    assert "rank 0 called allreduce(op=sum) with shape (1,) and dtype float64, but rank 1 called" in finished.stderr


RANK_1 = """
import sys, pyucp
worker = pyucp.Context().create_worker()
print(worker.address.hex(), flush=True)
world = pyucp.cluster.World(worker, 1, [bytes.fromhex(sys.argv[1]), worker.address])
world.barrier().wait(60)
sys.stdin.read()
"""


@pytest.mark.parametrize("transports", ["tcp", "all"])
def test_a_killed_rank_fails_the_receives_and_collectives_that_wait_for_it(make_context, transports):
    worker = make_context(TLS=transports).create_worker()
    argv = [sys.executable, "-c", RANK_1, worker.address.hex()]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            world = World(worker, 0, [worker.address, bytes.fromhex(process.stdout.readline())])
            world.barrier().wait(LIMIT)
            requests = [world.recv(bytearray(1), source=1), world.recv_array(), world.allreduce([1])]
        finally:
            process.kill()
    for request in requests:
        with pytest.raises(ConnectionError, match="rank 1 is lost"):
            request.wait(LIMIT)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_benchmark_runs():
    argv = [sys.executable, "-m", "benchmarks.cluster", "--turns", "1", "--json"]
    finished = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, check=True)
    rows = json.loads(finished.stdout)["rows"]
    assert any("32 ranks" in row["what"] for row in rows) or "crowd is left out" in finished.stderr
    assert all(row["seconds"] > 0 and row["peer_seconds"] > 0 for row in rows)
