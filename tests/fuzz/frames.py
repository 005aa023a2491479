"""The frames of every family, fed to a worker that has every kind of request open.

The worker is simulated, so an address in a frame leads nowhere. An input is a byte that picks the devices, and then
frames, each after its id and a 16-bit length.
"""

import struct

import pyucp
from pyucp.testing import SimulatedDevice, Simulation
from tests.fuzz.target import Target, refusal
from tests.support import assert_reaches

HEAD = struct.Struct("<BH")
DEVICES = [
    [SimulatedDevice(segment_size=160)],
    [SimulatedDevice(segment_size=160, get=True, put=True)],
    [SimulatedDevice(segment_size=160, put=True)],
]
SINGLE, MULTI, RENDEZVOUS = 8, 200, 300
GUARD = b"\xee" * 16


class Forger:
    name = peer = "the fuzzer"


class Scene:
    def __init__(self, sim):
        self.peer, self.worker = sim.create_worker(), sim.create_worker()
        self.handlers = self.worker._engine.handlers
        self.buffers, self.requests = [], []
        self.worker.set_am_handler(1, self.on_message)
        self.peer.set_am_handler(1, lambda message: None)
        theirs, ours = self.peer.connect(self.worker.address), self.worker.connect(self.peer.address)
        their_memory, our_memory = sim.mem_map(MULTI), sim.mem_map(self.guarded(MULTI))
        for size in SINGLE, MULTI, RENDEZVOUS:
            for tag in 1, 2:
                self.peer.tag_recv(bytearray(size), tag)
            self.requests += [self.worker.tag_recv(self.guarded(size), 1), self.worker.tag_recv_alloc(2)]
            theirs.tag_send(bytes(size), 3)
        self.requests.append(ours.stream_recv(self.guarded(MULTI), waitall=True))
        self.send_everything(theirs, our_memory)
        self.requests += self.send_everything(ours, their_memory)

    def send_everything(self, endpoint, memory):
        key, requests = endpoint.unpack_rkey(memory.pack_rkey()), []
        for size in SINGLE, MULTI, RENDEZVOUS:
            requests += [endpoint.tag_send(bytes(size), 1), endpoint.tag_send(bytes(size), 2, sync=True)]
            requests += [endpoint.am_send(1, b"head", bytes(size), reply=size != MULTI)]
        return [
            *requests,
            endpoint.am_send(1),
            endpoint.stream_send(bytes(RENDEZVOUS)),
            endpoint.put(bytes(MULTI), memory.address, key),
            endpoint.get(self.guarded(MULTI), memory.address, key),
            endpoint.atomic("cswap", 1, memory.address, key, compare=0),
            endpoint.atomic("add", 1, memory.address, key, size=4, fetch=False),
        ]

    def guarded(self, size):
        self.buffers.append(buffer := bytearray(GUARD + bytes(size) + GUARD))
        return memoryview(buffer)[len(GUARD) : -len(GUARD)]

    def on_message(self, message):
        self.requests.append(message.recv(self.guarded(RENDEZVOUS)))


def simulation(kind):
    config = {"RNDV_THRESH": str(RENDEZVOUS)}
    return Simulation(schedule={}, config=config, devices=DEVICES[kind % len(DEVICES)], keep_events=False)


def feed(data):
    with simulation(data[0] if data else 0) as sim:
        scene, start, forger = Scene(sim), 1, Forger()
        try:
            while start + HEAD.size <= len(data):
                am_id, length = HEAD.unpack_from(data, start)
                start += HEAD.size + length
                scene.handlers[am_id % len(scene.handlers)](memoryview(data)[start - length : start], forger)
                scene.worker._driver.settle()
        except pyucp.ProtocolError:
            pass
        sim.crash(scene.peer)
        scene.worker._engine.on_origin_lost(forger, pyucp.ConnectionReset("it has gone"))
        sim.run()
        for message in scene.worker.unexpected_messages():
            scene.requests.append(scene.worker.tag_recv(scene.guarded(RENDEZVOUS), message.sender_tag))
        sim.run()
        assert [request for request in scene.requests if not (request.done or request.cancel())] == []
        assert all(buffer.startswith(GUARD) and buffer.endswith(GUARD) for buffer in scene.buffers)
        assert_reaches(sim.create_worker().connect(scene.worker.address), scene.worker, SINGLE)


def overhear(kind):
    """The frames that the peer really sends. A simulation repeats, so the ids in them are good in every scene."""
    heard = []

    def recording(am_id, handler):
        def record(frame, origin):
            heard.append(HEAD.pack(am_id, len(frame)) + frame)
            handler(frame, origin)

        return record

    with simulation(kind) as sim:
        scene = Scene(sim)
        scene.handlers[:] = [recording(am_id, handler) for am_id, handler in enumerate(scene.handlers)]
        scene.worker._engine._placers.clear()
        sim.run()
        return heard.copy()


def samples():
    """Each whole conversation, and the wireup with one frame of each id."""
    found = []
    for kind in range(len(DEVICES)):
        heard = overhear(kind)
        found.append(bytes([kind]) + b"".join(heard))
        found += [bytes([kind]) + heard[0] + frame for frame in {frame[0]: frame for frame in heard}.values()]
    return found


def connect_to(address):
    with Simulation(schedule={}, devices=DEVICES[1], keep_events=False) as sim:
        peer, worker = sim.create_worker(), sim.create_worker()
        with refusal():
            endpoint = worker.connect(address)
            endpoint.tag_send(bytes(100_000), 1)
            sim.run()
            endpoint.explain()
            endpoint.close(force=True)
        return peer.address


def use_key(packed):
    with Simulation(schedule={}, devices=DEVICES[1], keep_events=False) as sim:
        peer, worker, memory = sim.create_worker(), sim.create_worker(), sim.mem_map(64)
        with refusal():
            endpoint = worker.connect(peer.address)
            key = endpoint.unpack_rkey(packed)
            pyucp.wait_all([endpoint.get(bytearray(8), memory.address, key), endpoint.put(b"x", memory.address, key)])
        return memory.pack_rkey()


TARGETS = {
    "frames": Target(feed, samples, examples=100),
    "connect": Target(connect_to, lambda: [connect_to(b"")], examples=60),
    "key-in-use": Target(use_key, lambda: [use_key(b""), bytes(9)], examples=40),
}
