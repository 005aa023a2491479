"""Equal choices give equal runs, wherever the choices come from."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import pyucp
from pyucp.testing import Simulation
from pyucp.tracing.trace import FrameReceived


def busy_program(sim):
    workers = [sim.create_worker() for _ in range(4)]
    sim.after("RTS", lambda: sim.partition(workers[0], workers[1:3]), nth=2)
    sim.before("FRAGMENT", lambda: sim.crash(workers[3]), nth=9)
    sim.call_later(1.0, sim.heal)
    for sender in workers:
        for receiver in workers:
            endpoint = sender.connect(receiver.address)
            for size in 8, 9000, 20_000:
                endpoint.tag_send(bytes(size), tag=size)
                receiver.tag_recv(bytearray(size), tag=size)
    sim.run()
    sim.close()
    return sim.events


def simulate(**source):
    return Simulation(config={"RNDV_THRESH": "10000"}, **source)


def digest():
    return hashlib.sha256(repr([busy_program(simulate(seed=seed)) for seed in (1, 2)]).encode()).hexdigest()


def test_equal_seeds_give_equal_events_in_other_processes():
    code = "from tests.testing.test_determinism import digest; print(digest(), end='')"
    for hash_seed in "1", "2":
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        done = subprocess.run(
            [sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=env, capture_output=True, timeout=55
        )
        assert done.stdout.decode() == digest(), done.stderr.decode()


def test_different_seeds_give_different_orders():
    def order(seed):
        events = busy_program(simulate(seed=seed))
        return tuple((event.worker, event.am_id) for event in events if isinstance(event, FrameReceived))

    assert len({order(seed) for seed in range(-3, 5)}) == 8


@pytest.mark.parametrize("seed", range(3))
def test_a_schedule_replays_its_run(seed):
    sim = simulate(seed=seed)
    assert busy_program(sim) == busy_program(simulate(schedule=sim.schedule))


@settings(max_examples=8)
@given(st.data())
def test_a_long_run_fits_in_an_example_and_replays(data):
    sim = simulate(data=data)
    assert busy_program(sim) == busy_program(simulate(schedule=sim.schedule))


def test_hypothesis_shrinks_a_race_to_one_choice():
    def first_sender(sim):
        receiver = sim.create_worker()
        for tag in range(3):
            sim.create_worker().connect(receiver.address).tag_send(b"x", tag)
        return pyucp.wait_all([receiver.tag_recv(bytearray(1), 0, mask=0) for _ in range(3)])[0].sender_tag

    schedules = []

    @settings(phases=[Phase.generate, Phase.shrink])
    @given(st.data())
    def first_sent_is_first_received(data):
        with Simulation(data=data) as sim:
            winner = first_sender(sim)
            schedules.append(sim.schedule)
            assert winner == 0

    with pytest.raises(AssertionError) as raised:
        first_sent_is_first_received()

    assert len(schedules[-1]) == 1
    assert f"schedule={schedules[-1]}" in "".join(raised.value.__notes__)
    assert first_sender(Simulation(schedule=schedules[-1])) != 0
