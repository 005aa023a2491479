"""Memory that no lane can reach, staged through the host: on a simulated device, by every scheme."""

import pytest

import pyucp
from pyucp.rndv.pipeline import WINDOW
from pyucp.testing import SimulatedDevice, Simulation
from pyucp.tracing.trace import ProtocolChosen
from tests.support import TIMEOUT, connected, pattern

FRAGMENT = 10_000
SIZE = 7 * FRAGMENT + 1
CONFIG = {"RNDV_THRESH": "2000", "RNDV_FRAG_SIZE": f"host:{FRAGMENT}"}
DEVICES = {
    "frames": [SimulatedDevice(segment_size=1024)],
    "get": [SimulatedDevice(segment_size=1024, get=True)],
    "put": [SimulatedDevice(segment_size=1024, put=True)],
    "two rails": [SimulatedDevice(name, segment_size=1024, put=True, get=True) for name in ("a", "b")],
}
PLACES = pytest.mark.parametrize(("source", "destination"), [("host", "device"), ("device", "host"), ("device",) * 2])


def simulate(devices, seed=0, **config):
    scheme = "put_zcopy" if devices == "put" else "auto"  # on cost, frames would do as well for such small fragments
    sim = Simulation(seed=seed, config={**CONFIG, "RNDV_SCHEME": scheme}, devices=DEVICES[devices])
    sender, receiver = sim.create_worker(), sim.create_worker(config=config)
    return sim, sender.connect(receiver.address), receiver


def place(sim, where, contents):
    return sim.device_memory(contents) if where == "device" else bytearray(contents)


def chosen(sim):
    return {event.protocol for event in sim.events if isinstance(event, ProtocolChosen)}


@pytest.mark.parametrize(
    ("devices", "source", "destination", "protocols"),
    [
        ("get", "host", "device", {"rndv/get/mtype"}),
        ("put", "host", "device", {"rndv/rtr/mtype", "rndv/put/zcopy"}),
        ("put", "device", "host", {"rndv/rtr", "rndv/put/mtype"}),
        ("put", "device", "device", {"rndv/rtr/mtype", "rndv/put/zcopy"}),
        ("frames", "device", "host", {"rndv/rtr", "rndv/am/mtype"}),
        ("frames", "host", "device", {"rndv/rtr/mtype"}),
    ],
)
def test_the_lanes_decide_the_scheme_and_the_device_copies_whole_fragments(devices, source, destination, protocols):
    sim, endpoint, receiver = simulate(devices)
    buffers = place(sim, source, pattern(SIZE)), place(sim, destination, SIZE)
    pyucp.wait_all([endpoint.tag_send(buffers[0], 1), receiver.tag_recv(buffers[1], 1)])
    assert bytes(buffers[1]) == pattern(SIZE)
    assert protocols <= chosen(sim)
    for buffer in buffers:
        assert isinstance(buffer, bytearray) or sorted(buffer.copies) == [1] + [FRAGMENT] * 7


@pytest.mark.parametrize(("scheme", "protocol"), [("get_ppln", "rndv/get/mtype"), ("put_ppln", "rndv/rtr/mtype")])
def test_the_scheme_can_be_set(scheme, protocol):
    sim, endpoint, receiver = simulate("two rails", RNDV_SCHEME=scheme)
    pyucp.wait_all([endpoint.tag_send(pattern(SIZE), 1), receiver.tag_recv(memory := sim.device_memory(SIZE), 1)])
    assert bytes(memory) == pattern(SIZE)
    assert protocol in chosen(sim)


@PLACES
@pytest.mark.parametrize("devices", DEVICES)
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))])
def test_tags_active_messages_and_streams_of_every_size_arrive_whole(seed, devices, source, destination):
    sim, endpoint, receiver = simulate(devices, seed)
    messages, requests, expected = [], [], []
    receiver.set_am_handler(1, messages.append)
    endpoint.am_send(1, reply=True)
    sim.run()
    back = messages.pop().reply_ep

    def room_for(size):
        expected.append((place(sim, destination, size + 3), pattern(size, size) + bytes(3)))
        return expected[-1][0]

    with sim:
        for size in 0, 1, 1500, 2000, FRAGMENT, FRAGMENT + 1, SIZE:
            data = place(sim, source, pattern(size, size))
            requests += (
                endpoint.tag_send(data, 1),
                receiver.tag_recv(room_for(size), 1),
                endpoint.am_send(1, b"h", data),
            )
        sim.run()
        requests += [message.recv(room_for(message.length)) for message in messages]
        streamed = place(sim, destination, 5000)
        requests += endpoint.stream_send(place(sim, source, pattern(5000))), back.stream_recv(streamed, waitall=True)
        pyucp.wait_all(requests)
    assert len(expected) == 14
    assert [bytes(buffer) for buffer, _ in expected] == [contents for _, contents in expected]
    assert bytes(streamed) == pattern(5000)


@pytest.mark.parametrize("devices", DEVICES)
def test_put_and_get_take_a_devices_memory(devices):
    sim, endpoint, _ = simulate(devices)
    region, back = sim.mem_map(SIZE), sim.device_memory(SIZE)
    rkey = endpoint.unpack_rkey(region.pack_rkey())
    pyucp.wait_all([endpoint.put(sim.device_memory(pattern(SIZE)), region.address, rkey), endpoint.flush()])
    endpoint.get(back, region.address, rkey).wait()
    assert bytes(region.view) == bytes(back) == pattern(SIZE)


def test_several_fragments_are_in_flight_and_no_more_than_the_window():
    sim, endpoint, receiver = simulate("put")
    source, destination, ahead = sim.device_memory(SIZE), sim.device_memory(SIZE), set()
    endpoint.tag_send(source, 1)
    receiver.tag_recv(destination, 1)
    while sim.step():
        ahead.add(len(source.copies) - len(destination.copies))
    assert 1 < max(ahead) <= WINDOW


@pytest.mark.parametrize("devices", ["frames", "put"])
@pytest.mark.parametrize("seed", range(4))
def test_a_close_in_the_middle_of_a_pipeline_waits_for_the_rest(devices, seed):
    sim, endpoint, receiver = simulate(devices, seed)
    sent = endpoint.tag_send(source := sim.device_memory(pattern(SIZE)), 1)
    received = receiver.tag_recv(buffer := bytearray(SIZE), 1)
    while not source.copies:
        sim.step()
    pyucp.wait_all([endpoint.close(), sent, received])
    assert buffer == pattern(SIZE)


def test_a_message_too_long_for_a_devices_buffer_moves_nothing():
    sim, endpoint, receiver = simulate("put")
    source, destination = sim.device_memory(SIZE), sim.device_memory(SIZE - 1)
    received = receiver.tag_recv(destination, 1)
    endpoint.tag_send(source, 1).wait()
    assert (received.status, source.copies, destination.copies) == (pyucp.Status.MESSAGE_TRUNCATED, [], [])


@PLACES
@pytest.mark.parametrize("devices", DEVICES)
@pytest.mark.parametrize("victim", [0, 1])
def test_a_crash_at_any_point_ends_both_requests_and_success_means_every_byte(devices, victim, source, destination):
    for steps in range(12, 140, 16):
        sim, endpoint, receiver = simulate(devices, steps)
        buffer = place(sim, destination, SIZE)
        sent, received = endpoint.tag_send(place(sim, source, pattern(SIZE)), 1), receiver.tag_recv(buffer, 1)
        while not received.matched:
            sim.step()
        for _ in range(steps - 12):
            sim.step()
        sim.crash(sim.workers[victim])
        sim.run()
        assert (sent.done, received.done) == (True, True), sim.explain()
        assert received.status != pyucp.Status.OK or bytes(buffer) == pattern(SIZE)
        assert not sim.workers[0].pending_requests()


@PLACES
@pytest.mark.parametrize("transport", ["self", "tcp", "posix", "posix,cma"])
def test_over_real_transports(make_context, transport, source, destination):
    sim, size = Simulation(), 3_000_001
    _, receiver, endpoint = connected(make_context, transport, RNDV_FRAG_SIZE="host:200k")
    buffers = place(sim, source, pattern(size)), place(sim, destination, size)
    pyucp.wait_all([endpoint.tag_send(buffers[0], 1), receiver.tag_recv(buffers[1], 1)], TIMEOUT)
    assert bytes(buffers[1]) == pattern(size)
    if destination == "device":
        assert len(buffers[1].copies) == 15
