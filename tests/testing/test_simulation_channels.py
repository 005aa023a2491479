"""Simulated channels with no worker above them: borrowing, put and get, and dropped connections."""

import pytest

import pyucp
from pyucp.config.reading import read_settings
from pyucp.testing import SimulatedDevice, Simulation
from pyucp.transports.base import AM_ID_COUNT

seeds = pytest.mark.parametrize("seed", range(6))


class Node:
    """The receiver of one interface, and the owner of its channels."""

    def __init__(self, sim):
        self.sim, self.frames, self.failures, self.lost = sim, [], [], []
        self.handlers = [self.handle] * AM_ID_COUNT
        transport = sim._transport(read_settings(isolated=True))
        self.interface = transport.open(transport.devices()[0], sim._create_driver(), self)

    def connect(self, peer):
        return self.interface.connect(peer.interface.device_address, peer.interface.address, self)

    def post(self, operation, *arguments):
        """Retry until there is room. Gives a list that is not empty once the operation is complete."""
        done = []
        while (status := operation(*arguments, lambda: done.append(True))) == pyucp.Status.NO_RESOURCE:
            assert self.sim.step()
        return [True] if status == pyucp.Status.OK else done

    def handle(self, frame, origin):
        if frame == b"bad":
            raise pyucp.ProtocolError("a bad frame")
        self.frames.append(bytes(frame))

    def place(self, am_id, head, length, origin):
        return None

    def on_origin_lost(self, origin, error):
        self.lost.append(error)

    def on_room(self):
        pass

    def fail(self, error):
        self.failures.append(error)


def nodes(seed, unkind=False, **device):
    sim = Simulation(seed=seed, devices=[SimulatedDevice(**device)], unkind=unkind)
    return sim, Node(sim), Node(sim)


@seeds
def test_a_payload_is_borrowed_until_its_completion_and_no_longer(seed):
    sim, a, b = nodes(seed, unkind=True)
    channel, payload = a.connect(b), bytearray(b"early")
    done = a.post(channel.am_zcopy, 3, b"", memoryview(payload))
    payload[:] = b"later"
    while not done:
        assert sim.step()
    payload[:] = b"after"
    payload += b", it may grow"
    sim.run()
    assert b.frames == [b"later"]


@seeds
def test_put_and_get_keep_their_order(seed):
    sim, a, b = nodes(seed, put=True, get=True)
    memory, before, after = bytearray(b"........"), bytearray(8), bytearray(4)
    region, channel = b.interface.register(memoryview(memory), writable=True), a.connect(b)

    done = [
        a.post(channel.get, memoryview(before), region.address, region.key),
        a.post(channel.put, b"abc", region.address + 5, region.key),
        a.post(channel.get, memoryview(after), region.address + 4, region.key),
    ]
    sim.run()

    assert all(done)
    assert (before, memory, after) == (b"........", b".....abc", b".abc")


@pytest.mark.parametrize("operation", ["put", "get"])
@pytest.mark.parametrize(
    ("offset", "fault", "words"),
    [(-1, None, "outside"), (5, None, "outside"), (0, "key", "no live region"), (0, "gone", "no live region")],
)
def test_the_target_checks_range_and_key(operation, offset, fault, words):
    sim, a, b = nodes(1, put=True, get=True)
    memory, local = bytearray(b"a secret"), bytearray(4)
    region = b.interface.register(memoryview(memory), writable=True)
    if fault == "gone":
        region.deregister()
    key = b"wrong" if fault == "key" else region.key

    a.post(getattr(a.connect(b), operation), memoryview(local), region.address + offset, key)
    sim.run()

    assert (memory, local) == (b"a secret", bytes(4))
    (error,) = a.failures
    assert words in str(error)
    assert error.status == pyucp.Status.INVALID_ADDR


def test_a_region_is_written_only_if_writable():
    sim, a, b = nodes(1, put=True)
    memory = bytearray(4)
    region = b.interface.register(memoryview(memory), writable=False)
    a.post(a.connect(b).put, b"abcd", region.address, region.key)
    sim.run()
    assert memory == bytes(4)
    assert "not writable" in str(a.failures[0])


def test_a_plain_device_has_no_put_or_get():
    _, a, b = nodes(1)
    with pytest.raises(pyucp.Unsupported):
        b.interface.register(memoryview(b""), writable=False)
    with pytest.raises(pyucp.Unsupported):
        a.connect(b).put(b"", 0, b"", print)


@seeds
def test_a_bad_frame_kills_its_connection_both_ways_and_no_other(seed):
    sim, a, b = nodes(seed)
    doomed, _, spared = a.connect(b), b.connect(a), a.connect(b)
    a.post(spared.am_send, 3, b"good", b"")
    a.post(doomed.am_send, 3, b"bad", b"")
    doomed.am_send(3, b"too late", b"", None)
    sim.run()

    assert b.frames == [b"good"]
    assert [type(error) for error in b.lost + b.failures] == [pyucp.ProtocolError] * 2
    assert [type(error) for error in a.lost + a.failures] == [pyucp.ConnectionReset] * 2


def test_a_malformed_channel_address_is_refused():
    _, a, b = nodes(1)
    for address in b"", b"\xff" * 8:
        with pytest.raises(pyucp.ProtocolError, match="names no channel"):
            a.interface.create_channel(a).connect_to(b.interface.device_address, address)
