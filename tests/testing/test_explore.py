"""`explore` finds every outcome, skips orders that cannot matter, and says when it stopped short."""

import itertools

import numpy as np
import pytest

import pyucp
from pyucp.testing import Deadlock, Simulation, explore


def race(sim, senders=3, messages=1):
    receiver = sim.create_worker()
    for rank in range(senders):
        endpoint = sim.create_worker().connect(receiver.address)
        for _ in range(messages):
            endpoint.tag_send(b"x", tag=rank)
    receives = [receiver.tag_recv(bytearray(1), tag=0, mask=0) for _ in range(senders * messages)]
    return tuple(info.sender_tag for info in pyucp.wait_all(receives))


@pytest.mark.parametrize("unkind", [False, True], ids=["eager", "rendezvous"])
def test_three_wildcard_senders_show_all_six_orders_and_each_replays(unkind):
    found = explore(race, unkind=unkind, max_runs=100)

    assert {outcome.value for outcome in found} == set(itertools.permutations(range(3)))
    for outcome in found:
        assert race(Simulation(schedule=outcome.schedule, unkind=unkind)) == outcome.value
    assert (found.runs, found.complete) == ((100, False) if unkind else (6, True))
    assert ("may be more" in str(found)) == unkind
    assert (found.outcomes[0].value, found.outcomes[0].schedule) == ((0, 1, 2), {})


def test_every_interleaving_of_two_streams_is_found():
    found = explore(lambda sim: race(sim, senders=2, messages=3))
    assert {outcome.value for outcome in found} == set(itertools.permutations([0, 0, 0, 1, 1, 1]))
    assert (found.runs, found.complete) == (20, True)


def unrelated_pairs(sim, count, on_done=None):
    receives = []
    for tag in range(count):
        sender, receiver = sim.create_worker(), sim.create_worker()
        sender.connect(receiver.address).tag_send(b"x", tag)
        receives.append(receiver.tag_recv(bytearray(1), tag))
        if on_done is not None:
            receives[-1].add_done_callback(on_done)
    return receives


def test_orders_that_nobody_can_see_are_mostly_skipped():
    found = explore(lambda sim: pyucp.wait_all(unrelated_pairs(sim, 6)))
    assert (len(found), found.complete) == (1, True)
    assert found.runs < 64  # of 720 orders


def test_orders_that_a_callback_sees_are_not_skipped():
    def program(sim):
        order = []
        unrelated_pairs(sim, 4, lambda request: order.append(request.result().sender_tag))
        sim.run()
        return np.array(order)

    assert len(explore(program)) == 24


def test_orders_that_the_program_sees_after_a_wait_are_not_skipped():
    def program(sim):
        first, *others = unrelated_pairs(sim, 4)
        first.wait()
        return [request.done for request in others]

    assert len(explore(program)) == 8


def test_equal_messages_in_buffers_of_their_own_are_one_outcome():
    def program(sim):
        receiver = sim.create_worker()
        for _ in range(2):
            sim.create_worker().connect(receiver.address).tag_send(b"same", tag=1)
        return receiver.tag_recv_alloc(tag=1).wait()

    found = explore(program)
    assert (len(found), found.runs) == (1, 2)


def test_a_deadlock_is_an_outcome():
    def program(sim):
        receiver = sim.create_worker()
        for tag in 1, 2:
            sim.create_worker().connect(receiver.address).tag_send(b"x", tag)
        receiver.tag_recv(bytearray(1), tag=0, mask=0).wait()
        return receiver.tag_recv(bytearray(1), tag=2).wait().sender_tag

    lucky, stuck = explore(program)

    assert (lucky.value, lucky.error, type(stuck.error)) == (2, None, Deadlock)
    with pytest.raises(Deadlock):
        program(Simulation(schedule=stuck.schedule))


def test_a_program_that_keeps_state_is_refused():
    calls = itertools.count()
    with pytest.raises(pyucp.InvalidParam, match="different things under the same schedule"):
        explore(lambda sim: race(sim, senders=1 if next(calls) else 3))


def test_bad_arguments_raise_and_are_no_outcome():
    with pytest.raises(pyucp.ConfigError):
        explore(race, config={"RNDV_THRESH": "soon"})
    with pytest.raises(pyucp.InvalidParam, match="max_runs"):
        explore(race, max_runs=0)
