"""Every scheme, over one rail and several, in the simulation."""

import random
from collections import Counter

import pytest

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.testing import SimulatedDevice, Simulation
from pyucp.tracing.trace import FrameSent, LaneOpened, ProtocolChosen
from pyucp.transports.simulated.channel import SimulatedChannel
from pyucp.transports.simulated.interface import SimulatedInterface
from tests.support import TIMEOUT, connected, pattern

MOVERS = {"am": "rndv/am/", "get_zcopy": "rndv/get/zcopy", "put_zcopy": "rndv/put/zcopy", "auto": "rndv/"}


def rails(count, **options):
    return [
        SimulatedDevice(f"rail{n}", bandwidth=10e9 / (n + 1), **{"put": True, "get": True, **options})
        for n in range(count)
    ]


def simulate(seed=0, scheme="auto", count=1, devices=None, **config):
    limits = {"MAX_EAGER_RAILS": str(count), "MAX_RNDV_RAILS": str(count), "MIN_RNDV_CHUNK_SIZE": "256"}
    config = {"RNDV_THRESH": "10000", "RNDV_SCHEME": scheme, **limits, **config}
    sim = Simulation(seed, config, devices=devices or rails(count))
    a, b = sim.create_worker(name="a"), sim.create_worker(name="b")
    return sim, b, a.connect(b.address)


def protocols(sim):
    return [event.protocol for event in sim.events if isinstance(event, ProtocolChosen)]


def transfer(endpoint, receiver, size=50_000, buffer=None):
    buffer = bytearray(size) if buffer is None else buffer
    pyucp.wait_all([endpoint.tag_send(pattern(size), 1), receiver.tag_recv(buffer, 1)])
    return buffer


def count_bytes(monkeypatch, operation):
    """By device."""
    moved, original = Counter(), getattr(SimulatedChannel, operation)

    def counting(channel, data, *rest):
        status = original(channel, data, *rest)
        moved[channel.interface.device.name] += len(data) * (status is not pyucp.Status.NO_RESOURCE)
        return status

    monkeypatch.setattr(SimulatedChannel, operation, counting)
    return moved


def open_regions(sim):
    return sum(len(interface.regions._live) for interface in sim._network.interfaces)


def run_program(seed, scheme, count, devices=None):
    """Sends of all sizes, and receives with masks and short buffers. The program is the same for every scheme."""
    program = random.Random(seed)
    sim, receiver, endpoint = simulate(seed, scheme, count, devices)
    with sim:
        sizes = [program.choice([0, 1, 300, 9_999, 10_000, 33_333]) for _ in range(8)]
        buffers = [bytearray(program.choice([40_000, 40_000, 5_000])) for _ in sizes]
        early = program.randrange(len(sizes))
        receives = [receiver.tag_recv(buffer, 0, mask=0) for buffer in buffers[:early]]
        sends = [endpoint.tag_send(pattern(n, tag), tag, sync=program.random() < 0.3) for tag, n in enumerate(sizes)]
        sim.run()
        receives += [receiver.tag_recv(buffer, 0, mask=0) for buffer in buffers[early:]]
        sim.run()
        assert [send.status for send in sends] == [pyucp.Status.OK] * len(sends)
        for tag, (size, buffer, receive) in enumerate(zip(sizes, buffers, receives, strict=True)):
            if size > len(buffer):
                assert receive.status is pyucp.Status.MESSAGE_TRUNCATED
            else:
                assert (receive.wait().sender_tag, buffer) == (tag, pattern(size, tag).ljust(len(buffer), b"\0"))
        assert not open_regions(sim)
        return protocols(sim)


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("scheme", MOVERS)
def test_every_scheme_and_rail_count_gives_the_same_bytes_and_matches(scheme, count):
    used = {name for seed in range(6) for name in run_program(seed, scheme, count)}
    movers = {name for name in used if name.startswith("rndv/")} - {"rndv/rtr", "rndv/ats"}
    assert movers
    assert all(name.startswith(MOVERS[scheme]) for name in movers)


@pytest.mark.parametrize("scheme", ["am", "get_zcopy", "put_zcopy"])
@pytest.mark.parametrize("auxiliary_latency", [1e-6, 1e-3], ids=["am connects at once", "am is paired too"])
def test_rails_that_connect_channel_to_channel(scheme, auxiliary_latency):
    auxiliary = SimulatedDevice("aux", latency=auxiliary_latency, bandwidth=1e8)
    devices = [auxiliary, *rails(2, connects_to_interface=False)]
    for seed in range(3):
        run_program(seed, scheme, 2, devices)
    _, receiver, endpoint = simulate(0, scheme, 2, devices)
    transfer(endpoint, receiver)
    assert "sim/rail0" in repr(endpoint)
    assert "sim/rail1" in repr(endpoint)
    assert ("sim/aux" in repr(endpoint)) == (auxiliary_latency < 5e-6)


@pytest.mark.parametrize("operation", ["get", "put"])
def test_bulk_data_is_shared_by_bandwidth(monkeypatch, operation):
    moved = count_bytes(monkeypatch, operation)
    _, receiver, endpoint = simulate(1, f"{operation}_zcopy", 2)
    assert transfer(endpoint, receiver, 300_000) == pattern(300_000)
    assert moved == {"rail0": pytest.approx(200_000, abs=10), "rail1": pytest.approx(100_000, abs=10)}


def test_a_rail_that_is_too_slow_is_left_out_and_a_small_message_is_not_split(monkeypatch):
    moved = count_bytes(monkeypatch, "get")
    devices = [*rails(2), SimulatedDevice("slow", bandwidth=2e9, get=True)]
    _, receiver, endpoint = simulate(1, "get_zcopy", 3, devices, MIN_RNDV_CHUNK_SIZE="16k")
    transfer(endpoint, receiver, 30_000)
    assert moved == {"rail0": 30_000}
    transfer(endpoint, receiver, 300_000)
    assert set(moved) == {"rail0", "rail1"}
    assert "not used: sim/slow" in endpoint.explain()


@pytest.mark.parametrize(("threshold", "am_id"), [("inf", AmId.EAGER_MIDDLE), ("0", AmId.RNDV_DATA)])
def test_fragments_are_shared_by_bandwidth(threshold, am_id):
    sim, receiver, endpoint = simulate(0, "am", 2, rails(2, segment_size=4096), RNDV_THRESH=threshold)
    assert transfer(endpoint, receiver, 300_000) == pattern(300_000)
    devices = {event.channel: event.device for event in sim.events if isinstance(event, LaneOpened)}
    sent = Counter()
    for event in sim.events:
        if isinstance(event, FrameSent) and event.am_id == am_id:
            sent[devices[event.channel]] += event.length
    assert sent["sim/rail0"] / sent["sim/rail1"] == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("scheme", "threshold"), [("am", "inf"), ("put_zcopy", "0")])
def test_a_worker_that_closes_at_once_has_delivered_on_every_rail(seed, scheme, threshold):
    devices = [*rails(1), SimulatedDevice("far", latency=1e-3, put=True)]
    sim, receiver, endpoint = simulate(seed, scheme, 2, devices, RNDV_THRESH=threshold)
    buffer = bytearray(100_000)
    receive = receiver.tag_recv(buffer, 1)
    endpoint.tag_send(pattern(len(buffer)), 1).wait()
    sim.workers[0].close()
    receive.wait()
    assert buffer == pattern(len(buffer))


@pytest.mark.parametrize("operation", ["get", "put"])
def test_an_access_that_the_system_refuses_falls_back_to_frames_and_is_not_tried_again(monkeypatch, operation):
    tries = []

    def refuse(*arguments):
        tries.append(arguments)
        raise pyucp.Unsupported("operation not permitted")

    monkeypatch.setattr(SimulatedChannel, operation, refuse)
    sim, receiver, endpoint = simulate(0, f"{operation}_zcopy", devices=rails(1, **{"put": False, operation: True}))
    for _ in range(2):
        assert transfer(endpoint, receiver) == pattern(50_000)
    assert len(tries) == 1
    assert protocols(sim)[-1].startswith("rndv/am/")


def test_a_buffer_that_cannot_be_registered_goes_by_frames(monkeypatch):
    def refuse(*arguments, **options):
        raise pyucp.Unsupported("being read is not allowed")

    monkeypatch.setattr(SimulatedInterface, "register", refuse)
    sim, receiver, endpoint = simulate()
    assert transfer(endpoint, receiver) == pattern(50_000)
    assert protocols(sim)[-1].startswith("rndv/am/")


@pytest.mark.parametrize("scheme", ["auto", "get_zcopy", "put_zcopy"])
def test_a_receive_that_is_not_contiguous_takes_frames_whatever_the_scheme(scheme):
    sim, receiver, endpoint = simulate(0, scheme)
    parts = transfer(endpoint, receiver, buffer=[bytearray(20_000), bytearray(30_000)])
    assert b"".join(parts) == pattern(50_000)
    assert protocols(sim)[-1].startswith("rndv/am/")


def test_a_scheme_that_no_lane_can_do_leaves_sends_eager():
    sim, receiver, endpoint = simulate(0, "get_zcopy", devices=[SimulatedDevice()])
    assert transfer(endpoint, receiver) == pattern(50_000)
    assert protocols(sim)[-1].startswith("egr/multi/")


@pytest.mark.parametrize("scheme", ["get_zcopy", "put_zcopy"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_crash_at_any_step_ends_the_survivor_and_closes_its_buffer(scheme, victim):
    for steps in range(0, 40, 2):
        sim, receiver, endpoint = simulate(steps, scheme, 2)
        transfer(endpoint, receiver, 20_000)
        buffer = bytearray(50_000)
        requests = endpoint.tag_send(pattern(50_000), 1), receiver.tag_recv(buffer, 1)
        for _ in range(steps):
            sim.step()
        survivor = sim.workers[1 - victim]
        sim.crash(sim.workers[victim])
        sim.run()
        request = requests[1 - victim]
        request.cancel()  # a receive that nothing has matched
        assert request.done, survivor.explain()
        assert not open_regions(sim)
        if victim == 0 and request.status is pyucp.Status.OK:
            assert buffer == pattern(50_000)


def test_ctrl_c_in_the_middle_of_a_get_ends_both_requests(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    sim, receiver, endpoint = simulate(0, "get_zcopy")
    send = endpoint.tag_send(pattern(50_000), 1)
    sim.run()
    monkeypatch.setattr(SimulatedChannel, "get", interrupt)
    with pytest.raises(KeyboardInterrupt):
        receiver.tag_recv(bytearray(50_000), 1)
    with pytest.raises(pyucp.ConnectionReset):
        send.wait()
    assert not receiver.pending_requests()
    assert not open_regions(sim)


def test_a_worker_copies_from_its_own_buffer_through_a_mapping(make_context):
    worker, _, endpoint = connected(make_context, "self")
    mapped, channel = [], endpoint._link.am
    channel.map = lambda *given, real=channel.map: mapped.append(given[1]) or real(*given)
    data = bytearray(pattern(2**20))
    buffer = bytearray(len(data))
    pyucp.wait_all([endpoint.tag_send(data, 1), worker.tag_recv(buffer, 1)], TIMEOUT)
    assert (buffer == data, mapped) == (True, [2**20])
    data.clear()  # which a view that was still held would forbid
