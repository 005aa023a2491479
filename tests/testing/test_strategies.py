"""The strategies give what they promise: collisions, real boundaries, and programs that can run."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyucp
from pyucp.testing import MatchingModel, SimulatedBackend, SimulatedDevice, Simulation, check_program, steps, strategies
from pyucp.testing.boundaries import boundary_sizes
from pyucp.tracing.trace import FrameSent, ProtocolChosen


def examples(strategy, count=200):
    found = []
    settings(max_examples=count)(given(strategy)(lambda example: found.append(example)))()
    return found


@pytest.mark.parametrize(
    ("tags", "masks"), [(strategies.tags(), strategies.masks()), (strategies.mpi_tags(), strategies.mpi_masks())]
)
def test_tags_match_often_and_miss_often(tags, masks):
    drawn = examples(st.tuples(tags, tags, masks))
    hits = [(sent, wanted, mask) for sent, wanted, mask in drawn if MatchingModel.matches(sent, wanted, mask)]
    assert 0.1 < len(hits) / len(drawn) < 0.9
    assert any(sent != wanted and mask for sent, wanted, mask in hits)
    assert all(0 <= number < 2**64 for triple in drawn for number in triple)
    assert any((sent ^ wanted) >> 32 for sent, wanted, _ in drawn)


def test_mpi_masks_ignore_whole_fields_and_never_the_last():
    assert {mask ^ pyucp.TAG_MASK_FULL for mask in examples(strategies.mpi_masks((4, 8, 4)))} == {
        0,
        0xFF0,
        0xF000,
        0xFFF0,
    }
    with pytest.raises(pyucp.InvalidParam, match="widths"):
        strategies.mpi_tags((40, 40))


def test_sizes_stand_on_both_sides_of_every_change_that_a_trace_shows():
    config, device = {"RNDV_THRESH": "400"}, SimulatedDevice(segment_size=256)
    with Simulation(config=config, devices=[device]) as simulation:
        sender, receiver = simulation.create_worker(), simulation.create_worker()
        endpoint = sender.connect(receiver.address)
        endpoint.ready().wait()

        def behaviour(size):
            start = len(simulation.events)
            pyucp.wait_all([endpoint.tag_send(bytes(size), 0), receiver.tag_recv(bytearray(size), 0)])
            events = [event for event in simulation.events[start:] if event.worker == sender.name]
            protocols = [event.protocol for event in events if isinstance(event, ProtocolChosen)]
            return protocols, sum(isinstance(event, FrameSent) for event in events) > len(protocols)

        behaviour(500)  # wireup's frames come with the first rendezvous
        seen = [behaviour(size) for size in range(450)]
        changes = [size for size, (one, other) in enumerate(itertools.pairwise(seen)) if one != other]
        assert len(changes) >= 3
        assert {*changes, *(size + 1 for size in changes)} <= set(examples(strategies.sizes(endpoint)))


def test_sizes_follow_the_settings_and_the_limit():
    assert {0, 1, 12344, 12345} <= set(boundary_sizes({"RNDV_THRESH": "12345"}))
    assert max(examples(strategies.sizes({"RNDV_THRESH": "12345"}, max_size=12344))) == 12344


@settings(max_examples=40)
@given(strategies.buffers(strategies.sizes(max_size=10_000)), st.data())
def test_any_buffer_can_be_sent_into_any_other(source, data):
    target = data.draw(strategies.buffers(memoryview(source).nbytes))
    with Simulation() as simulation:
        sender, receiver = simulation.create_worker(), simulation.create_worker()
        pyucp.wait_all([sender.connect(receiver.address).tag_send(source, 0), receiver.tag_recv(target, 0)])
    assert bytes(target) == bytes(source)


def test_programs_use_every_step_and_all_run():
    programs = examples(strategies.programs(sizes=st.sampled_from([0, 9, 3000, 11_000])), 60)
    kinds = {steps.Send, steps.Recv, steps.Probe, steps.RecvMessage, steps.Cancel, steps.Flush}
    assert {type(step) for program in programs for step in program} == kinds
    for seed, program in enumerate(programs):
        check_program(program, SimulatedBackend, seed=seed)
