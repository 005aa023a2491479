"""One-sided operations under every schedule of the simulator, against a model of memory."""

from hypothesis import given, settings
from hypothesis import strategies as st

import pyucp
from pyucp.testing import SimulatedDevice, Simulation
from tests.rma.model import ATOMIC_OPS, ModelMemory
from tests.support import pattern

SIZE = 24_000
SEEDS = st.integers(0, 2**32)
STARTS = st.sampled_from([0, 8, 16, 9000, SIZE - 8]) | st.integers(0, SIZE - 8)  # the few, so that they collide
LENGTHS = st.sampled_from([0, 1, 8, SIZE]) | st.integers(0, SIZE)
STEPS = st.one_of(
    st.tuples(st.sampled_from(["put", "get"]), STARTS, LENGTHS),
    st.tuples(st.sampled_from(ATOMIC_OPS), STARTS, st.sampled_from([4, 8]), st.integers(-9, 2**65), st.booleans()),
    st.tuples(st.sampled_from(["fence", "flush", "idle"])),
)

NETWORKS = st.sampled_from(
    [
        [SimulatedDevice()],
        [SimulatedDevice(put=True)],
        [SimulatedDevice(get=True)],
        [SimulatedDevice(put=True, get=True)],
        [SimulatedDevice("slow", latency=2e-5, put=True, get=True), SimulatedDevice("fast", put=True, get=True)],
        [SimulatedDevice("frames", latency=1e-6), SimulatedDevice("far", latency=1e-4, put=True, get=True)],
        [SimulatedDevice("narrow", latency=1e-6, bandwidth=1e6), SimulatedDevice("wide", get=True)],
        [SimulatedDevice("narrow", latency=1e-6, bandwidth=1e6), SimulatedDevice("wide", put=True, get=True)],
        [SimulatedDevice("far", latency=1e-4), SimulatedDevice("ib", put=True, get=True, connects_to_interface=False)],
    ]
)
TWO_RAILS = {"MAX_RMA_RAILS": "2", "MIN_RMA_CHUNK_SIZE": "1k"}


class Program:
    """Posts each step to the real endpoint and to the model, with a fence only where their results could differ."""

    def __init__(self, sim, worker, endpoint, memory):
        self.sim, self.worker, self.endpoint, self.memory = sim, worker, endpoint, memory
        self.rkey = endpoint.unpack_rkey(memory.pack_rkey())
        self.model = ModelMemory(memory.view)
        self.expected = []  # a request, its result, its buffer, and what that should hold

    def run(self, kind, *arguments):
        if kind in ATOMIC_OPS:
            self.atomic(kind, *arguments)
        else:
            getattr(self, kind)(*arguments)

    def put(self, start, length):
        data = pattern(min(length, SIZE - start), len(self.expected) + 1)
        self.order(start, len(data), True)
        self.model.put(start, data)
        self.expected.append((self.endpoint.put(data, self.memory.address + start, self.rkey), None, None, None))

    def get(self, start, length):
        buffer = bytearray(min(length, SIZE - start))
        self.order(start, len(buffer), False)
        get = self.endpoint.get(buffer, self.memory.address + start, self.rkey)
        self.expected.append((get, None, buffer, self.model.get(start, len(buffer))))

    def atomic(self, op, start, size, value, fetch):
        start -= start % size
        self.order(start, size, True)
        compare = self.model.peek(start, size) + value % 2 if op == "cswap" else None
        old = self.model.atomic(op, value, start, size, compare)
        address = self.memory.address + start
        atomic = self.endpoint.atomic(op, value, address, self.rkey, size=size, compare=compare, fetch=fetch)
        self.expected.append((atomic, old if fetch else None, None, None))

    def order(self, start, length, writes):
        if self.model.needs_fence(start, length, writes):
            self.fence()

    def fence(self):
        self.worker.fence()
        self.model.fence()

    def idle(self):
        for _ in range(5):
            self.sim.step()

    def flush(self):
        (self.endpoint if len(self.expected) % 2 else self.worker).flush().wait()
        self.model.fence()
        assert self.memory.view == self.model.bytes
        for request, result, buffer, contents in self.expected:
            if buffer is not None or result is not None:
                assert request.done, "a flush ended before what it covers"
            assert (request.wait(), buffer) == (result, contents)


@settings(max_examples=400)
@given(SEEDS, NETWORKS, st.lists(STEPS, min_size=2, max_size=12))
def test_fenced_operations_act_as_if_each_were_done_at_once_whichever_lanes_carry_them(seed, devices, steps):
    with Simulation(seed, TWO_RAILS, devices=devices, keep_events=False) as sim:
        a, b = sim.create_worker(), sim.create_worker()
        program = Program(sim, a, a.connect(b.address), sim.mem_map(bytearray(pattern(SIZE))))
        for step in steps:
            program.run(*step)
        program.flush()


@settings(max_examples=30)
@given(SEEDS)
def test_concurrent_fetches_each_see_a_value_of_their_own(seed):
    with Simulation(seed, keep_events=False) as sim:
        target, memory, fetches = sim.create_worker(), sim.mem_map(8), []
        for worker in target, sim.create_worker(), sim.create_worker():
            endpoint = worker.connect(target.address)
            rkey = endpoint.unpack_rkey(memory.pack_rkey())
            fetches += [endpoint.atomic("add", 1, memory.address, rkey) for _ in range(10)]
        assert sorted(pyucp.wait_all(fetches)) == list(range(30))


@settings(max_examples=100)
@given(SEEDS, NETWORKS, st.integers(0, 1), st.integers(0, 60))
def test_after_a_crash_at_any_step_nothing_hangs_and_no_success_is_false(seed, devices, victim, steps):
    with Simulation(seed, TWO_RAILS, devices=devices, keep_events=False) as sim:
        a, b = workers = sim.create_worker(), sim.create_worker()
        memory, endpoint, buffer = sim.mem_map(bytearray(pattern(SIZE))), a.connect(b.address), bytearray(SIZE)
        rkey = endpoint.unpack_rkey(memory.pack_rkey())
        get = endpoint.get(buffer, memory.address, rkey)
        a.fence()
        put, flush = endpoint.put(pattern(SIZE, 1), memory.address, rkey), endpoint.flush()
        atomic = endpoint.atomic("or", 0, memory.address, rkey)
        for _ in range(steps):
            sim.step()
        sim.crash(workers[victim])
        sim.run()
        assert all(request.done for request in (get, put, flush, atomic))
        assert get.status < 0 or buffer == pattern(SIZE)
        assert flush.status < 0 or memory.view == pattern(SIZE, 1)
