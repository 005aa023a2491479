"""Worlds in real processes, under `pyucp run`."""

import runpy
import subprocess
import sys

import pytest

from tests.cluster.jobs import LIMIT, RING, command, environment, last_line, run


@pytest.mark.parametrize("size", [1, 4])
def test_the_ring(size):
    result = command("run", "-n", size, RING)
    assert (result.returncode, result.stderr) == (0, "")
    (line,) = result.stdout.splitlines()
    assert line.startswith("[0] ring ok")
    assert f"round {size} rank" in line


def test_the_rings_arrays_go_one_eagerly_and_one_by_rendezvous(pair):
    sender, receiver = pair
    endpoint = sender.connect(receiver.address)
    small, large = (endpoint.tag_send(bytes(8 * length), 0) for length in runpy.run_path(str(RING))["LENGTHS"])
    endpoint.flush().wait(LIMIT)
    assert (small.done, large.done) == (True, False)


def test_the_ring_with_no_launcher():
    result = subprocess.run([sys.executable, RING], env=environment(), capture_output=True, text=True, timeout=LIMIT)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("ring ok")


@pytest.mark.parametrize(("size", "how"), [(4, "endpoints"), (5, "world"), (8, "endpoints")])
def test_ranks_that_all_close_towards_each_other_at_once_exit_quietly(tmp_path, size, how):
    """Field case 2."""
    script = """
        with join() as world:
            everyone = range(world.size)
            boxes = {(peer, n): bytearray(n) for peer in everyone for n in (8, 30_000, 1 << 20)}
            requests = [world.recv(box, peer, n) for (peer, n), box in boxes.items()]
            requests += [world.send(bytes([rank]) * n, peer, n) for peer, n in boxes]
            pyucp.wait_all(requests)
            assert all(box == bytes([peer]) * n for (peer, n), box in boxes.items())
            if sys.argv[1] == "endpoints":
                pyucp.wait_all([world.endpoint(peer).close() for peer in everyone])
    """
    result = run(tmp_path, size, script, how)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_eight_idle_ranks_use_under_two_percent_of_a_core_each(tmp_path):
    """Field case 8. Rank 0 sleeps, and then wakes the other eight."""
    script = """
        with join() as world:
            world.barrier().wait()
            if rank == 0:
                time.sleep(3)
                pyucp.wait_all([world.send(b"!", peer) for peer in range(1, world.size)])
            else:
                cpu, wall = time.process_time(), time.monotonic()
                world.recv(bytearray(1), source=0).wait()
                print((time.process_time() - cpu) / (time.monotonic() - wall))
    """
    result = run(tmp_path, 9, script)
    assert (result.returncode, result.stderr) == (0, "")
    shares = [float(line.split()[1]) for line in result.stdout.splitlines()]
    assert len(shares) == 8
    assert max(shares) < 0.02


def test_a_script_that_never_closes_still_delivers_its_sends(tmp_path):
    script = """
        world = join()
        if rank == 0:
            for length in (8, 1 << 22):
                world.send(b"x" * length, 1)
            sys.exit()
        time.sleep(0.5)
        buffer = bytearray(1 << 22)
        print(world.recv(buffer).wait().length, world.recv(buffer).wait().length, buffer.count(b"x"))
    """
    result = run(tmp_path, 2, script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[1] 8 4194304 4194304\n", "")


def test_a_script_may_join_again_after_closing(tmp_path):
    script = """
        for turn in range(2):
            with join() as world:
                world.send(b"x", 1 - rank, turn)
                assert world.recv(bytearray(1)).wait().tag == turn
    """
    result = run(tmp_path, 2, script)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_a_rank_may_compute_for_longer_than_a_workers_close_would_wait(tmp_path):
    script = """
        with join() as world:
            if rank == 1:
                time.sleep(12)
                assert world.recv(bytearray(1)).wait().source == 0
            elif rank == 0:
                world.send(b"x", 1)
    """
    result = run(tmp_path, 3, script)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_job_listens_on_loopback_alone(tmp_path):
    script = """
        import psutil
        with join():
            for process in (psutil.Process(), psutil.Process().parent()):
                connections = getattr(process, "net_connections", None) or process.connections
                print(*{each.laddr.ip for each in connections() if each.status == psutil.CONN_LISTEN})
    """
    result = run(tmp_path, 1, script, env={"UCX_NET_DEVICES": None})
    assert result.stdout.splitlines() == ["[0] 127.0.0.1"] * 2


@pytest.mark.parametrize(
    ("opening", "ending", "status"),
    [
        ("with join() as world:", "raise ValueError('no good')", 1),
        ("with join() as world:", "sys.exit(3)", 3),
        ("for world in [join()]:", "raise ValueError('no good')", 1),
        ("for world in [join()]:", "raise SystemExit(3)", 3),
    ],
)
def test_a_failing_rank_does_not_wait_for_those_that_wait_for_it(tmp_path, opening, ending, status):
    script = f"""
        {opening}
            if rank == 1:
                {ending}
            world.recv(bytearray(1), source=1).wait()
    """
    result = run(tmp_path, 2, script)
    assert result.returncode == status
    assert f"rank 1 exited with status {status}" in last_line(result.stderr)
    assert ("[1] ValueError: no good" in result.stderr) == (status == 1)


def test_the_cause_is_the_rank_that_raised_and_not_the_one_that_lost_it(tmp_path):
    script = """
        try:
            with join() as world:
                if rank == 1:
                    world.recv(bytearray(1)).wait()
                    sys.exit(7)
                world.send(b"x", 1)
                world.endpoint(1).tag_send(b"x", 0, sync=True).wait()
        finally:
            time.sleep(0.3 * rank)
    """
    result = run(tmp_path, 2, script)
    assert result.returncode == 7
    assert "rank 1 exited with status 7" in last_line(result.stderr)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("if rank == 0: join()", "rank 1 exited without joining"),
        ("with join() as world:\n if rank == 0: world.barrier().wait()", "rank 1 closed its World without entering"),
        ("with join() as world:\n if rank: os._exit(0)\n world.barrier().wait()", "rank 1 exited without closing"),
        ("with join() as world:\n if rank: os._exit(0)", "rank 1 exited without closing"),
    ],
    ids=["join", "barrier-after-close", "barrier", "close"],
)
def test_a_rank_that_exits_with_0_leaves_nobody_hanging(tmp_path, script, message):
    result = run(tmp_path, 2, script)
    assert result.returncode == 1
    assert message in result.stderr
