"""Crashes and partitions: each by itself, at each step of a protocol, and at random."""

import itertools
from random import Random

import pytest

import pyucp
from pyucp.base.errors import PeerClosed
from pyucp.testing import Deadlock, FaultStruck, SimulatedDevice, Simulation
from pyucp.tracing.trace import FrameReceived

DIRECT = [SimulatedDevice(segment_size=256)]
VERBS = [SimulatedDevice("eth", latency=1e-4), SimulatedDevice("ib", segment_size=256, connects_to_interface=False)]
RAILS = [SimulatedDevice(name, segment_size=256, put=True, get=True) for name in ("rail0", "rail1")]
MATCHING = [SimulatedDevice(segment_size=256, tag_list_size=3)]
seeds = pytest.mark.parametrize("seed", range(5))


def connected(seed, devices=DIRECT):
    sim = Simulation(seed=seed, devices=devices, config={"RNDV_THRESH": "1500"})
    a, b = sim.create_worker(name="a"), sim.create_worker(name="b")
    errors = []
    return sim, a, b, a.connect(b.address, on_error=lambda _, error: errors.append(error)), errors


@seeds
def test_a_crash_ends_both_sides_requests(seed):
    sim, a, b, endpoint, errors = connected(seed)
    sent, posted = endpoint.tag_send(bytes(2000), tag=1), b.tag_recv(bytearray(1), tag=2)
    sim.run()

    sim.crash(b)
    sim.crash(b)

    assert posted.status == pyucp.Status.CANCELED
    with pytest.raises(pyucp.ConnectionReset, match="b crashed"):
        sent.wait()
    assert len(errors) == 1
    assert sim.workers == [a]
    assert [(event.fault, event.worker) for event in sim.events if isinstance(event, FaultStruck)] == [("crash", "b")]
    with pytest.raises(pyucp.Unreachable, match="b crashed"):
        a.connect(b.address).ready().wait()


def test_a_crash_may_lose_the_last_frames_but_never_earlier_ones():
    counts = set()
    for seed in range(60):
        sim, a, b, endpoint, _ = connected(seed)
        endpoint.ready().wait()
        for tag in range(3):
            endpoint.tag_send(b"x", tag)
        sim.crash(a)
        sim.run()
        tags = [message.sender_tag for message in b.unexpected_messages()]
        assert tags == list(range(len(tags)))
        counts.add(len(tags))
    assert counts == {0, 1, 2, 3}


@seeds
def test_an_orderly_close_is_told_apart_and_does_not_overtake_the_last_answer(seed):
    sim, _, b, endpoint, errors = connected(seed)
    sent = endpoint.tag_send(b"x", tag=1, sync=True)
    b.tag_recv(bytearray(1), tag=1).wait()
    b.close()
    sim.run()
    assert sent.result() is None
    assert [type(error) for error in errors] == [PeerClosed]


@seeds
def test_a_partition_holds_everything_until_it_heals(seed):
    sim, a, b, endpoint, errors = connected(seed)
    buffer = bytearray(2000)
    requests = [endpoint.tag_send(b"x" * 2000, tag=1), b.tag_recv(buffer, tag=1)]
    cut = sim.after("RTS", lambda: sim.partition(a, b))

    with pytest.raises(Deadlock, match="partitioned: a from b"):
        pyucp.wait_all(requests)
    assert cut.fired
    assert not any(buffer)

    sim.call_later(60, sim.heal)
    pyucp.wait_all(requests)
    assert (buffer, errors) == (b"x" * 2000, [])
    assert sim.now >= 60


def test_groups_are_partitioned_and_healed_in_part():
    sim = Simulation()
    a, b, c = (sim.create_worker() for _ in range(3))
    sim.partition([a, b], c)
    ready = [one.connect(other.address).ready() for one, other in ((a, b), (a, c), (b, c))]
    sim.run()
    assert [request.done for request in ready] == [True, False, False]
    sim.heal(c, b)
    sim.run()
    assert [request.done for request in ready] == [True, False, True]
    sim.heal(a)
    pyucp.wait_all(ready)


@seeds
def test_a_crash_behind_a_partition_is_silent_until_the_peer_is_declared_lost(seed):
    sim, a, b, endpoint, errors = connected(seed)
    sent = endpoint.tag_send(bytes(2000), tag=1)
    sim.run()
    sim.partition(a, b)
    sim.crash(b)
    sim.run()
    assert not sent.done

    sim.declare_lost(a, b)

    with pytest.raises(pyucp.ConnectionReset, match="b was declared lost"):
        sent.wait()
    assert errors[0].status == pyucp.Status.ENDPOINT_TIMEOUT


def test_a_lost_peer_can_be_reached_again_only_after_the_heal():
    sim, a, b, _, _ = connected(0)
    sim.partition(a, b)
    sim.declare_lost(a, b)
    with pytest.raises(pyucp.Unreachable, match="has not healed"):
        a.connect(b.address).ready().wait()
    sim.heal()
    pyucp.wait_all([a.connect(b.address).tag_send(bytes(2000), tag=1), b.tag_recv(bytearray(2000), tag=1)])


def test_a_close_behind_a_partition_names_what_is_unconfirmed():
    sim, a, b, endpoint, _ = connected(0)
    sim.partition(a, b)
    endpoint.tag_send(b"x", tag=1)
    with pytest.raises(TimeoutError, match="1 sends from a to b"):
        a.close(timeout=7)
    assert (sim.now, sim.workers) == (7, [b])


@seeds
@pytest.mark.parametrize("size", [1400, 3000], ids=["eager", "rendezvous"])
@pytest.mark.parametrize(("moment", "arrived"), [("before", 2), ("after", 3)])
def test_a_crash_at_fragment_three(seed, size, moment, arrived):
    sim, a, b, endpoint, _ = connected(seed)
    getattr(sim, moment)("FRAGMENT", lambda: sim.crash(a), nth=3, sender=a, receiver=b)
    endpoint.tag_send(bytes(size), tag=1)

    with pytest.raises(pyucp.ConnectionReset, match="a crashed"):
        b.tag_recv(bytearray(size), tag=1).wait()

    assert sum(isinstance(event, FrameReceived) and event.length > 200 for event in sim.events) == arrived


@pytest.mark.parametrize("devices", [DIRECT, VERBS], ids=["direct", "auxiliary"])
@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_the_send_ends_whichever_frame_the_crash_comes_at(devices, victim):
    for nth in itertools.count(1):
        sim, a, b, endpoint, _ = connected(nth, devices)
        crash = sim.before("ANY", lambda sim=sim, worker=(a, b)[victim]: sim.crash(worker), nth=nth)
        sent, received = endpoint.tag_send(bytes(1500), tag=1), b.tag_recv(bytearray(1500), tag=1)
        sim.run()
        assert sent.done
        assert received.done or received.cancel()
        if not crash.fired:
            break
    assert nth > 10


def test_bad_faults_are_refused():
    sim, a, _, _, _ = connected(0)
    with pytest.raises(ValueError, match=r"no frame is called 'RST'.*RTS"):
        sim.after("RST", sim.heal)
    with pytest.raises(ValueError, match="nth"):
        sim.after("RTS", sim.heal, nth=0)
    with pytest.raises(TypeError, match="callable"):
        sim.after("RTS", sim.heal())
    with pytest.raises(ValueError, match="both sides"):
        sim.partition(a, a)
    with pytest.raises(TypeError, match="Worker"):
        sim.partition(a, 3)
    with pytest.raises(ValueError, match="delay"):
        sim.call_later(-1, sim.heal)


class Flow:
    """The messages of one endpoint. They share a tag, so that only their order tells them apart."""

    def __init__(self, tag, sender, receiver):
        self.tag, self.sender, self.receiver = tag, sender, receiver
        self.endpoint = sender.connect(receiver.address)
        self.messages, self.sends, self.buffers, self.receives = [], [], [], []

    def send(self, random):
        self.messages.append(random.randbytes(random.choice([4, 200, 900, 1500, 2500])))
        self.sends.append(self.endpoint.tag_send(self.messages[-1], self.tag, sync=random.random() < 0.3))

    def receive(self):
        self.buffers.append(bytearray(2500))
        self.receives.append(self.receiver.tag_recv(self.buffers[-1], self.tag))

    def check(self, harmed):
        assert all(send.done for send in self.sends)
        for index, (receive, buffer) in enumerate(zip(self.receives, self.buffers, strict=True)):
            if receive.status == pyucp.Status.OK:
                assert buffer[: receive.result().length] == self.messages[index]
            elif index < len(self.sends):
                assert harmed
            assert receive.done or receive.cancel(), "only a receive whose message never came may be left"
        assert harmed or all(send.status == pyucp.Status.OK for send in self.sends)


def run_under_random_faults(seed):
    random = Random(seed)
    devices = random.choice([DIRECT, VERBS, RAILS, MATCHING])
    scheme = random.choice(["auto", "get_zcopy", "put_zcopy"]) if devices is RAILS else "auto"
    config = {"RNDV_THRESH": "1500", "RNDV_SCHEME": scheme, "MAX_EAGER_RAILS": random.choice("12"), "TM_THRESH": "0"}
    sim = Simulation(seed=seed, devices=devices, config=config, unkind=random.random() < 0.2)
    workers = [sim.create_worker() for _ in range(3)]
    pairs = list(itertools.permutations(workers, 2))
    flows = [Flow(tag, *pair) for tag, pair in enumerate(pairs + random.sample(pairs, 2))]
    lost = set()

    def declare_lost(a, b):
        lost.add(frozenset((a, b)))
        sim.declare_lost(a, b)

    faults = [sim.partition, sim.partition, sim.heal, sim.heal, declare_lost, lambda a, _: sim.crash(a)]
    for _ in range(60):
        flow, dice = random.choice(flows), random.random()
        if dice < 0.08:
            random.choice(faults)(flow.sender, flow.receiver)
        elif dice < 0.55 and flow.sender in sim.workers:
            flow.send(random)
        elif flow.receiver in sim.workers:
            flow.receive()
        for _ in range(random.randrange(8)):
            sim.step()

    if random.random() < 0.5:
        sim.heal()
    else:
        for a, b in itertools.combinations(workers, 2):
            if f"{a.name} from {b.name}" in sim.explain():
                declare_lost(a, b)
    for flow in flows:
        while flow.receiver in sim.workers and len(flow.receives) <= len(flow.sends):  # one more, for a duplicate
            flow.receive()
    with sim:
        sim.run()
        for flow in flows:
            ends = frozenset((flow.sender, flow.receiver))
            flow.check(harmed=ends in lost or not ends <= set(sim.workers))
        assert not any(worker.unexpected_messages() or worker.pending_requests() for worker in sim.workers)


@pytest.mark.parametrize("first", [0, 50, *(pytest.param(n, marks=pytest.mark.slow) for n in range(100, 2000, 50))])
def test_under_random_faults_every_request_ends_and_no_message_is_harmed(first):
    for seed in range(first, first + 50):
        run_under_random_faults(seed)
