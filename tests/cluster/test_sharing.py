"""Several Worlds on one worker, at once and one after another."""

import pytest

import pyucp
from pyucp.cluster import RecvInfo, World
from pyucp.cluster.messages import shared_worker
from pyucp.testing import Simulation


def by_hand(workers):
    return [World(worker, rank, [each.address for each in workers]) for rank, worker in enumerate(workers)]


either_way = pytest.mark.parametrize("make", [World.from_workers, by_hand])


def simulate(size):
    sim = Simulation(seed=size)
    return sim, [sim.create_worker() for _ in range(size)]


def close(worlds):
    pyucp.wait_all([world.leave() for world in worlds])
    for world in worlds:
        world.close()


@either_way
def test_worlds_that_share_workers_keep_their_messages_and_collectives_apart(make):
    sim, workers = simulate(5)
    groups = [World.from_workers(workers), make(workers[1:3]), make(workers[::-1]), make(workers), make(workers)]
    received = [[world.recv(bytearray(9)) for world in group] for group in groups]
    for length, group in reversed(list(enumerate(groups))):
        for world in group:
            world.send(bytes(length), (world.rank + 1) % world.size)
    totals = [[None] * len(group) for group in groups]
    for rank in range(5):  # each rank enters the Worlds' collectives in an order of its own
        for index in ((rank + step) % len(groups) for step in range(len(groups))):
            if rank < len(groups[index]):
                totals[index][rank] = groups[index][rank].allreduce(index)
    sim.run()
    for index, group in enumerate(groups):
        size = len(group)
        assert pyucp.wait_all(received[index]) == [RecvInfo((rank - 1) % size, 0, index) for rank in range(size)]
        assert pyucp.wait_all(totals[index]) == [index * size] * size


@either_way
def test_the_end_of_one_world_is_not_the_end_of_another(make):
    sim, workers = simulate(2)
    (a, b), (c, d) = make(workers), make(workers)
    kept, lost = a.recv(bytearray(1), 1), c.recv(bytearray(1), 1)
    with pytest.raises(KeyError), d:
        raise KeyError
    with pytest.raises(pyucp.ConnectionReset, match="rank 1 has closed its World"):
        lost.wait()
    sim.run()
    b.send(b"x", 0)
    assert pyucp.wait_all([kept, a.barrier(), b.barrier()]) == [RecvInfo(1, 0, 1), None, None]


@either_way
def test_a_lost_rank_is_named_in_each_world_by_its_rank_there(make):
    sim, workers = simulate(3)
    requests = {2: make(workers)[0].recv(bytearray(1), 2), 1: make(workers[::2])[0].recv(bytearray(1), 1)}
    sim.run()
    sim.crash(workers[2])
    for rank, request in requests.items():
        with pytest.raises(ConnectionError, match=f"rank {rank} is lost"):
            request.wait()


def test_what_a_rank_sends_before_its_peer_has_made_the_next_world_is_kept_for_that_world():
    sim, workers = simulate(2)
    addresses = [worker.address for worker in workers]
    a, b = by_hand(workers)
    pyucp.wait_all([a.leave(), b.leave()])
    a.close()
    next_a = World(workers[0], 0, addresses)
    next_a.send(b"early", 1)
    answer = next_a.recv(bytearray(1), 1)
    sim.run()  # rank 1 is still discarding the first World's messages
    b.close()
    next_b = World(workers[1], 1, addresses)
    assert next_b.recv(bytearray(5)).wait() == RecvInfo(0, 0, 5)
    assert not answer.done
    next_b.leave()
    with pytest.raises(pyucp.ConnectionReset, match="rank 1 has closed its World"):
        answer.wait()


@either_way
def test_one_world_after_another_leaves_nothing_behind(make):
    sim, workers = simulate(3)
    endpoints = set()
    for _ in range(20):
        worlds = make(workers)
        spare = worlds[0].recv(bytearray(1), 0)
        endpoints.add(worlds[0].endpoint(1))
        close(worlds)
        with pytest.raises(pyucp.ConnectionReset, match="every rank has closed its World"):
            spare.result()
    sim.run()
    assert len(endpoints) == 1
    assert not any(worker.pending_requests() or worker.unexpected_messages() for worker in workers)
    assert not any(shared._members or shared._early for shared in map(shared_worker.SharedWorker.of, workers))


def test_a_world_whose_tags_are_taken_is_refused(monkeypatch):
    monkeypatch.setattr(shared_worker, "_HALF", 4)
    _, workers = simulate(3)
    for make, message in (World.from_workers, "have taken all the tags"), (by_hand, "has the tags that this one"):
        first = make(workers)
        with pytest.raises(pyucp.InvalidParam, match=message):
            make(workers[:2])
        close(first)
        close(make(workers[:2]))


def test_the_address_at_a_ranks_place_must_be_its_own():
    _, (a, b) = simulate(2)
    with pytest.raises(pyucp.InvalidParam, match=r"addresses\[1\] is not its worker's"):
        World(a, 1, [a.address, b.address])


@either_way
@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_world_that_is_left_by_an_exception_leaves_nothing_on_its_workers(make, size):
    sim, workers = simulate(size)
    first, *others = worlds = make(workers)
    for world in worlds:
        world.send(b"never received", (world.rank + 1) % size)
    sim.run()
    with pytest.raises(ValueError, match="mine"), first:
        raise ValueError("mine")
    sim.run()
    for world in others:
        with pytest.raises(ConnectionError):
            world.recv(bytearray(1), source=0, tag=1).wait()
        with pytest.raises(ConnectionError):
            world.close()
    sim.run()
    assert [shared_worker.SharedWorker.of(worker)._members for worker in workers] == [{}] * size
    assert not any(worker.unexpected_messages() for worker in workers)
    assert pyucp.wait_all([world.allreduce(1) for world in make(workers)]) == [size] * size
