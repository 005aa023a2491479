"""A device's memory as the target of put and get."""

import pytest

import pyucp
from pyucp.testing import SimulatedDevice, Simulation
from tests.interop.conftest import install, start_peer  # noqa: F401
from tests.support import pattern

# ruff: noqa: F811 (the fixtures above are used by name)

SIZE = 100_000


@pytest.fixture(params=[False, True], ids=["frames", "put and get"])
def mapped(request):
    sim = Simulation(devices=[SimulatedDevice(put=request.param, get=request.param)])
    endpoint, memory = sim.create_worker().connect(sim.create_worker().address), sim.device_memory(SIZE + 16)
    region = sim.mem_map(memory)
    return sim, endpoint, memory, region, endpoint.unpack_rkey(region.pack_rkey())


def test_a_peer_writes_and_reads_it_from_its_own_device(mapped):
    sim, endpoint, memory, region, rkey = mapped
    pyucp.wait_all([endpoint.put(sim.device_memory(pattern(SIZE)), region.address + 8, rkey), endpoint.flush()])
    assert bytes(memory) == bytes(8) + pattern(SIZE) + bytes(8)
    endpoint.get(back := sim.device_memory(SIZE), region.address + 8, rkey).wait()
    assert bytes(back) == pattern(SIZE)


def test_an_overrun_touches_nothing(mapped):
    _, endpoint, memory, region, rkey = mapped
    with pytest.raises(pyucp.UcpError):
        pyucp.wait_all([endpoint.put(pattern(SIZE), region.address + 17, rkey), endpoint.flush()])
    assert memory.copies == []


def test_atomics_and_a_view_are_refused(mapped, caplog):
    _, endpoint, _, region, rkey = mapped
    with pytest.raises(pyucp.Unsupported, match="no view of a device's memory"):
        _ = region.view
    with pytest.raises(pyucp.ConnectionReset):
        endpoint.atomic("add", 1, region.address, rkey).wait()
    assert "lies in a device's memory" in caplog.text


def test_libucp_writes_and_reads_it(install, start_peer):
    if install.release >= (1, 16):
        pytest.skip("its protocols have no emulated put to CUDA memory")
    memory, peer = Simulation().device_memory(SIZE), start_peer()
    with pyucp.Context({"TLS": "tcp"}) as context:
        worker, region = context.create_worker(), context.mem_map(memory)
        endpoint = peer.connect(worker.address)
        rkey = endpoint.unpack_rkey(region.pack_rkey())
        peer.wait(endpoint.put(pattern(SIZE), region.address, rkey), worker.progress)
        peer.wait(endpoint.flush(), worker.progress)
        assert bytes(memory) == pattern(SIZE)
        assert peer.wait(endpoint.get(SIZE, region.address, rkey), worker.progress).data == pattern(SIZE)


def test_a_put_that_the_device_fails_is_not_confirmed(mapped, monkeypatch, caplog):
    def fail(self, address, payload):
        raise pyucp.UcpError("the device is gone")

    _, endpoint, memory, region, rkey = mapped
    monkeypatch.setattr(type(memory), "copy_from_host", fail)
    with pytest.raises(pyucp.ConnectionReset):
        pyucp.wait_all([endpoint.put(b"hello", region.address, rkey), endpoint.flush()])
    assert "the device is gone" in caplog.text
