"""Client and server in the simulator, where the session and the lane may run in any order."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pyucp
from pyucp.testing import SimulatedDevice, Simulation
from pyucp.tracing.trace import Handshake
from tests.support import pattern

seeds = st.integers(0, 2**32)


class Scene:
    """A client that has dialled a server, which accepts."""

    def __init__(self, seed, **config):
        self.sim = sim = Simulation(seed=seed, config={"RNDV_THRESH": "4k", **config})
        self.server, self.client = sim.create_worker(name="server"), sim.create_worker(name="client")
        self.errors = {"server": [], "client": []}
        self.listener = self.server.listen()
        self.accepting = self.listener.accept(lambda _, error: self.errors["server"].append(error))
        self.dialled = self.client.connect(
            ("server", self.listener.port), on_error=lambda _, error: self.errors["client"].append(error)
        )

    def assert_nothing_is_left(self, *workers):
        self.sim.run()
        for worker in workers or (self.server, self.client):
            assert (worker.pending_requests(), list(worker._engine.links.values())) == ([], [])
            assert not self.sim._hosts[worker].manager.sessions


def post(endpoint, receiver, lengths):
    """Sends, receives and buffers, for messages of those lengths."""
    buffers = [bytearray(length) for length in lengths]
    receives = [receiver.tag_recv(buffer, 1) for buffer in buffers]
    return [endpoint.tag_send(pattern(length), 1) for length in lengths], receives, buffers


@given(seed=seeds, lengths=st.lists(st.integers(0, 9000), max_size=5), wireup=st.sampled_from("yn"))
def test_what_either_side_posts_at_once_arrives_in_order(seed, lengths, wireup):
    scene = Scene(seed, CM_USE_ALL_DEVICES=wireup)
    there = post(scene.dialled, scene.server, lengths)
    back = post(scene.accepting.wait(), scene.client, lengths)
    for sends, receives, buffers in there, back:
        pyucp.wait_all(sends + receives)
        assert buffers == [pattern(length) for length in lengths]


@given(seed=seeds, closers=st.sampled_from([("client",), ("server",), ("client", "server")]), count=st.integers(0, 4))
def test_an_orderly_close_delivers_all_and_is_a_reset_at_a_peer_that_has_not_closed(seed, closers, count):
    scene = Scene(seed)
    sides = {"client": (scene.dialled, scene.server), "server": (scene.accepting.wait(), scene.client)}
    if len(closers) == 2 or not count:
        scene.dialled.ready().wait()
    posted = [post(*sides[closer], [3000] * count) for closer in closers]
    pyucp.wait_all([sides[closer][0].close() for closer in closers])
    scene.assert_nothing_is_left()
    assert [buffers for _, _, buffers in posted] == [[pattern(3000)] * count] * len(closers)
    for side, errors in scene.errors.items():
        assert [isinstance(error, pyucp.ConnectionReset) for error in errors] == [True] * (side not in closers)


@given(seed=seeds)
def test_a_receiver_that_closes_at_once_has_answered_the_rendezvous(seed):
    scene = Scene(seed)
    (send,), (receive,), _ = post(scene.dialled, scene.server, [9000])
    receive.wait()
    scene.accepting.result().close()
    assert send.wait() is None


@given(seed=seeds, steps=st.integers(0, 60), ending=st.sampled_from(["client", "server", "force", "close", "lost"]))
def test_whenever_one_side_goes_the_other_is_left_with_nothing_pending(seed, steps, ending):
    scene = Scene(seed)
    sim, survivors = scene.sim, [scene.server, scene.client]
    _, (receive,), _ = post(scene.dialled, scene.server, [9000])
    for _ in range(steps):
        sim.step()
    if ending in ("force", "close"):
        scene.dialled.close(force=ending == "force")
    elif ending == "lost":
        sim.partition(scene.client, scene.server)
        sim.declare_lost(scene.client, scene.server)
    else:
        sim.crash(survivors.pop(ending == "client"))
    sim.run()
    if scene.server in survivors:
        assert len(scene.errors["server"]) == scene.accepting.done
        receive.cancel()
        scene.accepting.cancel()
    assert len(scene.errors["client"]) == (ending in ("server", "lost"))
    scene.assert_nothing_is_left(*survivors)


@given(seed=seeds)
def test_reject_and_refusal(seed):
    sim = Simulation(seed=seed)
    server, client = sim.create_worker(), sim.create_worker()
    port = server.listen(on_request=lambda request: request.reject()).port
    with pytest.raises(pyucp.Rejected):
        client.connect(("127.0.0.1", port)).tag_send(b"", 1).wait()
    with pytest.raises(pyucp.Unreachable, match="nothing listens"):
        client.connect(("127.0.0.1", port + 1)).ready().wait()
    with pytest.raises(pyucp.Busy):
        client.listen(port=port)


def test_workers_with_no_device_in_common_say_so():
    sim = Simulation()
    server, client = sim.create_worker(), sim.create_worker(devices=[SimulatedDevice("other")])
    with pytest.raises(pyucp.Unreachable, match="has other; that one has sim0"):
        client.connect(("127.0.0.1", server.listen().port)).ready().wait()


def test_the_handshake_is_traced_and_equal_seeds_give_equal_traces():
    def run():
        scene = Scene(seed=5)
        scene.dialled.ready().wait()
        scene.dialled.close().wait()
        return scene.sim.events

    steps = [(event.step, event.sent) for event in run() if isinstance(event, Handshake) and event.worker == "client"]
    assert steps == [("request", True), ("reply", False), ("notify", True), ("disconnect", True), ("disconnect", False)]
    assert run() == run()


@given(seed=seeds)
def test_by_worker_address_stream_bytes_wait_for_an_endpoint_made_after_the_peer_has_gone(seed):
    sim = Simulation(seed=seed)
    sender, receiver, errors = sim.create_worker(), sim.create_worker(), []
    sender.connect(receiver.address).stream_send(b"last words")
    sender.close()
    sim.run()
    endpoint = receiver.connect(sender.address, on_error=lambda _, error: errors.append(error))
    assert endpoint.stream_recv(bytearray(20)).wait() == 10
    with pytest.raises(pyucp.ConnectionReset):
        endpoint.stream_recv(bytearray(20)).wait()
    sim.run()
    assert len(errors) == 1
