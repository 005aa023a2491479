"""An error on one rank reaches every rank with its cause, and the next collective is right."""

import asyncio
import gc
import warnings
import weakref

import numpy as np
import pytest

import pyucp
from pyucp.cluster import World
from pyucp.cluster.collectives import operations
from tests.cluster.jobs import run
from tests.cluster.test_collectives import check_all, each, simulate

CALLS = {
    "barrier": lambda w, data: w.barrier(),
    "broadcast": lambda w, data: w.broadcast(data, root=1),
    "allreduce": lambda w, data: w.allreduce(data),
    "reduce": lambda w, data: w.reduce(data),
    "allgather": lambda w, data: w.allgather(data),
    "gather": lambda w, data: w.gather(data),
    "scatter": lambda w, data: w.scatter(data, root=1),
    "alltoall": lambda w, data: w.alltoall(data),
}


class Raising:
    def __init__(self, exception):
        self.exception = exception

    def __array__(self, dtype=None, copy=None):
        raise self.exception


def assert_all_fail(requests, kind, message):
    for request in requests:
        with pytest.raises(kind, match=message):
            request.wait(60)


@pytest.mark.parametrize("length", [1, 3000])
@pytest.mark.parametrize("name", CALLS)
def test_each_collective_fails_everywhere_if_one_rank_is_refused(name, length):
    _, worlds = simulate(5)
    data = np.ones((5, length))
    earlier = [w.allreduce(np.full(3000, w.rank)) for w in worlds]
    with pytest.raises((pyucp.InvalidParam, TypeError)) as refusal:
        worlds[1].barrier(data) if name == "barrier" else CALLS[name](worlds[1], np.ma.array(data))
    others = [CALLS[name](w, data) for w in worlds if w.rank != 1]
    later = [w.allreduce(10) for w in worlds]
    for request in others:
        with pytest.raises(pyucp.InvalidParam, match=rf"{name} \(collective 2\) .* rank 1's call was refused") as heard:
            request.wait(60)
        assert str(refusal.value) in str(heard.value)
    assert pyucp.wait_all(later) == [50] * 5
    assert all((total == 10).all() for total in pyucp.wait_all(earlier))
    check_all(worlds, (2,), root=0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: w.allreduce([1], "mean"), pyucp.InvalidParam, "op is one of sum, .* not 'mean'"),
        (lambda w: w.allreduce([1.0], "xor"), pyucp.InvalidParam, "no xor of arrays of dtype float64"),
        (lambda w: w.allreduce(["a"]), pyucp.InvalidParam, "no sum of arrays of dtype <U1"),
        (lambda w: w.allreduce([1.0], out=np.ones(2)), pyucp.InvalidParam, r"but out has shape \(2,\)"),
        (lambda w: w.allreduce([[1], [1, 2]]), pyucp.InvalidParam, "no array of this list"),
        (lambda w: w.allreduce([1], opp="max"), TypeError, "unexpected keyword argument 'opp'"),
        (lambda w: w.allreduce(Raising(OSError("no such file"))), OSError, "no such file"),
        (lambda w: w.allreduce(Raising(KeyboardInterrupt("Ctrl-C"))), KeyboardInterrupt, "Ctrl-C"),
        (lambda w: w.allgather(np.array([None])), pyucp.InvalidParam, "dtype object is not plain data"),
        (lambda w: w.reduce([1], root=2), pyucp.InvalidParam, "root is 2"),
        (lambda w: w.gather([1], root="0"), TypeError, "root must be an integer"),
        (lambda w: w.broadcast(None), pyucp.InvalidParam, "NoneType is not plain data"),
        (lambda w: w.broadcast([0], root=1), TypeError, "must be a numpy array or None, not list"),
        (lambda w: w.broadcast(np.frombuffer(bytes(8)), root=1), pyucp.InvalidParam, "read-only"),
        (lambda w: w.scatter(np.ones(3)), pyucp.InvalidParam, r"first axis of 2, .* shape \(3,\)"),
        (lambda w: w.alltoall(1), pyucp.InvalidParam, r"first axis of 2, .* shape \(\)"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call_and_the_others_hear_why(call, error, message):
    _, worlds = simulate(2)
    with pytest.raises(error, match=message):
        call(worlds[0])
    assert_all_fail([worlds[1].allreduce([1])], pyucp.InvalidParam, f"rank 0's call was refused with .*{message}")
    assert each(worlds, lambda w: w.allreduce(w.rank + 1)) == [3, 3]


def test_a_call_that_every_rank_is_refused_leaves_nothing_behind():
    sim, worlds = simulate(3)
    for world in worlds:
        with pytest.raises(pyucp.InvalidParam):
            world.allreduce(1, "mean")
    each(worlds, World.leave)
    for world in worlds:
        world.close()
    sim.run()  # it would raise the report of an untaken error
    assert not any(world.worker.pending_requests() or world.worker.unexpected_messages() for world in worlds)


@pytest.mark.parametrize("name", ["broadcast", "allreduce", "allgather", "gather", "scatter", "alltoall"])
def test_a_rank_with_no_memory_for_its_part_fails_only_that_collective(name):
    _, worlds = simulate(2)
    with pytest.raises(MemoryError):
        CALLS[name](worlds[1], np.broadcast_to(0.0, (2, 2**55)))
    assert_all_fail([CALLS[name](worlds[0], np.ones((2, 1)))], pyucp.NoMemory, "rank 1's call .*MemoryError")
    check_all(worlds, (2,), root=0)


@pytest.mark.parametrize("name", ["broadcast", "scatter"])
def test_so_does_a_rank_that_learns_at_the_meeting_how_much_it_needs(name, monkeypatch):
    _, worlds = simulate(3)
    data, empty = np.ones((3, operations.CONFIRMED_ALLOCATION), np.uint8), np.empty

    def fail_once(*arguments):
        monkeypatch.setattr(np, "empty", empty)
        raise MemoryError("out of memory")

    requests = [CALLS[name](w, data if w.rank == 1 else None) for w in worlds]
    monkeypatch.setattr(np, "empty", fail_once)
    assert_all_fail(requests, pyucp.NoMemory, r"rank \d was stopped by MemoryError: out of memory")
    check_all(worlds, (2,), root=0)


@pytest.mark.parametrize("length", [1, 3000])
@pytest.mark.parametrize("name", ["allreduce", "reduce"])
def test_an_overflow_that_one_rank_raises_fails_the_collective_everywhere(name, length):
    _, worlds = simulate(3)
    array = np.ones(length)
    array[0] = 1e308
    with np.errstate(over="raise"):
        requests = [CALLS[name](worlds[0], array)]
    with np.errstate(all="ignore"):
        requests += [CALLS[name](world, array) for world in worlds[1:]]
        assert_all_fail(requests, pyucp.UcpError, "rank 0 was stopped by FloatingPointError: overflow")
    check_all(worlds, (length,), root=0)


@pytest.mark.parametrize("length", [1, 3000])
def test_what_counts_is_how_overflow_was_treated_at_the_call(length):
    _, worlds = simulate(3)
    array = np.full(length, 1e308)
    with warnings.catch_warnings():
        warnings.resetwarnings()
        requests = [world.allreduce(array) for world in worlds]
        with np.errstate(over="raise"):
            assert np.isinf(pyucp.wait_all(requests)).all()
        warnings.simplefilter("error")
        assert_all_fail([world.allreduce(array) for world in worlds], pyucp.UcpError, "RuntimeWarning: overflow")
    check_all(worlds, (length,), root=0)


@pytest.mark.parametrize("length", [1, 50_000])
def test_tasks_stay_in_step_through_a_refusal_and_a_cancellation(make_context, length):
    async def rank(world, cancelled):
        outcomes = []
        for step in range(4):
            mine = np.full(length, 10**step)
            try:
                if (world.rank, step) == (1, 0):
                    world.allreduce(np.ma.array(mine))
                if (world.rank, step) == (0, 2):
                    await asyncio.wait_for(world.allreduce(mine), 0.01)
                if step == 2:
                    await cancelled.wait()
                outcomes.append(int((await world.allreduce(mine))[-1]))
            except pyucp.InvalidParam:
                outcomes.append("refused")
            except TimeoutError:
                outcomes.append("cancelled")
                cancelled.set()
        await world.leave()
        return outcomes

    async def main():
        context, cancelled = make_context(), asyncio.Event()
        worlds = World.from_workers(context.create_worker(on_exception=reports.append) for _ in range(3))
        async with asyncio.timeout(60):
            return await asyncio.gather(*(rank(world, cancelled) for world in worlds))

    reports = []
    assert asyncio.run(main()) == [["refused", 30, third, 3000] for third in ("cancelled", 300, 300)]
    assert all("cancelled too late" in str(report) for report in reports)


def test_no_request_of_a_world_has_a_truth_value():
    _, (world,) = simulate(1)
    for request in world.allreduce(False, "and"), world.send(b"x", 0), world.recv_array(), world.leave():
        with pytest.raises(TypeError, match="no truth value"):
            bool(request)


@pytest.mark.parametrize(
    ("body", "report", "count"),
    [
        ("w.recv(bytearray(3), 0) if rank else w.send(bytes(30), 1).wait()", "more than the buffer holds", 1),
        ("w.barrier() if rank else w.allreduce(1)", "the ranks disagree on collective 1", 2),
        ("rank and w.recv(bytearray(3), 0)", "rank 1 cannot receive a message from rank 0", 1),
        ("w.recv(bytearray(3)).cancel(); w.allreduce(1); w.barrier()", "", 0),
    ],
    ids=["truncated", "mismatch", "never-sent", "no-error"],
)
def test_an_error_that_no_rank_waits_for_is_reported_and_nothing_else_is(tmp_path, body, report, count):
    errors = run(tmp_path, 2, f"with join() as w: {body}").stderr
    reports = [line for line in errors.splitlines() if "nobody took the error" in line]
    assert len(reports) == count, errors
    assert all(report in line for line in reports)
    assert bool(errors) == bool(count)


def test_a_result_is_freed_as_soon_as_the_program_drops_it():
    _, worlds = simulate(2)
    gc.disable()
    try:
        results = [weakref.ref(result) for result in each(worlds, lambda w: w.allgather(np.ones(3000)))]
        each(worlds, World.barrier)
        assert [result() is None for result in results] == [True, True]
    finally:
        gc.enable()


def test_the_report_of_an_error_that_nobody_took_names_the_collective(make_context):
    context, reports = make_context(), []
    worlds = World.from_workers([context.create_worker(on_exception=reports.append) for _ in range(2)])
    worlds[0].allreduce(1)
    with pytest.raises(pyucp.InvalidParam):
        worlds[1].barrier().wait(60)
    pyucp.wait_all([world.barrier() for world in worlds], 60)
    gc.collect()
    worlds[0].worker.progress()
    assert "the error of rank 0's allreduce" in str(reports[0])
