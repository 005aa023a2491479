"""Put and get by simulated devices: which protocol and which rails carry them, and what a device refuses."""

import numpy as np
import pytest

import pyucp
from pyucp.testing import SimulatedDevice, Simulation
from pyucp.tracing.trace import ProtocolChosen
from tests.support import pattern

SIZE = 600_000


def device(name="ib0", **figures):
    return SimulatedDevice(name, put=True, get=True, **figures)


def start(sim, access="rw"):
    a, b = sim.create_worker(), sim.create_worker()
    endpoint, memory = a.connect(b.address), sim.mem_map(bytearray(pattern(SIZE)), access=access)
    return endpoint, memory, endpoint.unpack_rkey(memory.pack_rkey())


def protocols(sim):
    return [event.protocol for event in sim.events if isinstance(event, ProtocolChosen) and event.worker == "w0"]


@pytest.mark.parametrize(
    ("devices", "config", "expected"),
    [
        ([SimulatedDevice()], {}, ["put/am/bcopy", "get/am/bcopy"] * 2),
        ([device()], {}, ["put/offload/zcopy", "get/zcopy", "put/offload/bcopy", "get/bcopy"]),
        ([SimulatedDevice(put=True)], {}, ["put/offload/zcopy", "get/am/bcopy", "put/offload/bcopy", "get/am/bcopy"]),
        ([device()], {"PROTOS": "^put/offload/*"}, ["put/am/bcopy", "get/zcopy", "put/am/bcopy", "get/bcopy"]),
        (
            [SimulatedDevice("eth0", latency=1e-4), device(connects_to_interface=False)],
            {},
            ["put/offload/zcopy", "get/zcopy", "put/offload/bcopy", "get/bcopy"],
        ),
    ],
    ids=["no offload", "offload", "put alone", "turned off", "posted before wireup"],
)
def test_a_lane_does_what_it_can_and_the_target_does_the_rest(devices, config, expected):
    with Simulation(1, config, devices=devices) as sim:
        endpoint, memory, rkey = start(sim)
        for seed, step in (1, 1), (2, -1):
            source, destination = np.frombuffer(pattern(SIZE, seed), np.uint8)[::step], np.zeros(SIZE, np.uint8)[::step]
            endpoint.put(source, memory.address, rkey)
            endpoint.flush().wait()
            endpoint.get(destination, memory.address, rkey).wait()
            assert memory.view == destination.tobytes() == source.tobytes()
        endpoint.atomic("add", 1, memory.address, rkey).wait()
        assert protocols(sim) == [*expected, "amo/fetch/sw"]


def seconds_to_move(operation, size, rails):
    devices = [device("ib0", bandwidth=3e8), device("ib1", bandwidth=1e8)]
    with Simulation(schedule={}, config={"MAX_RMA_RAILS": str(rails)}, devices=devices) as sim:
        endpoint, memory, rkey = start(sim)
        endpoint.ready().wait()
        buffer, began = bytearray(pattern(size, 1)), sim.now
        getattr(endpoint, operation)(buffer, memory.address, rkey)
        endpoint.flush().wait()
        assert buffer == memory.view[:size] == pattern(size, operation == "put")
        return sim.now - began


@pytest.mark.parametrize("operation", ["put", "get"])
def test_rails_share_a_large_access_by_bandwidth_and_leave_a_small_one_whole(operation):
    assert seconds_to_move(operation, SIZE, 1) == pytest.approx(SIZE / 3e8, rel=0.05)
    assert seconds_to_move(operation, SIZE, 2) == pytest.approx(SIZE / 4e8, rel=0.05)
    assert seconds_to_move(operation, 4096, 2) == pytest.approx(seconds_to_move(operation, 4096, 1), rel=0.05)


@pytest.mark.parametrize(
    ("access", "operation", "offset"),
    [("rw", "put", 1), ("rw", "get", -1), ("r", "put", 0), ("w", "get", 0), (None, "put", 0), (None, "get", 0)],
)
def test_rule_61_a_device_holds_peers_to_the_range_and_the_rights_too(access, operation, offset):
    with Simulation(1, devices=[device()]) as sim:
        endpoint, memory, rkey = start(sim, access or "rw")
        view, buffer = memory.view, bytearray(SIZE)
        if access is None:
            memory.unmap()
        getattr(endpoint, operation)(buffer, memory.address + offset, rkey)
        with pytest.raises(pyucp.UcpError, match=r"region|mapped"):
            endpoint.flush().wait()
        assert (view == pattern(SIZE), buffer == bytes(SIZE)) == (True, True)
