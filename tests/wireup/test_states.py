"""Each transition of both wireups is taken by a real scenario, which must also end as it should."""

import itertools

import pytest

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.testing import SimulatedDevice, Simulation
from pyucp.wireup import client, server, sockaddr, wiring
from pyucp.wireup.address import WorkerAddress
from pyucp.wireup.wire import WIREUP, Kind
from tests.state_tables import covering
from tests.support import RawPeer
from tests.wireup.test_lanes import as_libucp
from tests.wireup.test_sockaddr import Scene

DIRECT = [SimulatedDevice()]
CHANNEL_TO_CHANNEL = [SimulatedDevice("aux", latency=1e-4), SimulatedDevice(connects_to_interface=False)]
SLOW_TO_CONNECT = SimulatedDevice(latency=1e-2, put=True, get=True, connects_to_interface=False)


def two_workers(devices):
    """The one with the smaller uuid comes first."""
    sim = Simulation(devices=devices)
    return sim, *sorted((sim.create_worker(), sim.create_worker()), key=lambda worker: worker._engine.uuid)


def sync_send(sender, receiver):
    endpoint = sender.connect(receiver.address, on_error=lambda *_: None)
    return endpoint, [endpoint.tag_send(b"", 1, sync=True), receiver.tag_recv(bytearray(), 1)]


def hear_requests_twice(worker):
    handle = worker._engine.handlers[AmId.WIREUP]

    def twice(frame, origin):
        for _ in range(1 + (WIREUP.parse(frame)[0] == Kind.REQUEST)):
            handle(frame, origin)

    worker._engine.handlers[AmId.WIREUP] = twice


def test_every_transition_of_wireup_by_worker_address_is_taken():
    with covering(wiring.TRANSITIONS):
        for devices, crossing, repeated in itertools.product((DIRECT, CHANNEL_TO_CHANNEL), *[(False, True)] * 2):
            sim, small, large = two_workers(devices)
            if repeated:
                hear_requests_twice(small)
                hear_requests_twice(large)
            pyucp.wait_all(sync_send(small, large)[1] + (sync_send(large, small)[1] if crossing else []))
            sim.run()
            (ours,), (theirs,) = (worker._engine.links.values() for worker in (small, large))
            assert (ours.remote_id, theirs.remote_id) == (theirs.id, ours.id)
            assert ours.wiring.state is wiring.State.CONNECTED
            assert theirs.wiring.state is (wiring.State.CONNECTED if crossing else wiring.State.ANSWERED)

        # The link whose REQUEST crosses has ended by the time the other REQUEST comes, so a new link replies.
        # A link outlives the auxiliary lane only of a peer that it takes for libucp.
        for steps in range(12):
            sim, small, large = two_workers([SimulatedDevice("aux", bandwidth=1e6), SLOW_TO_CONNECT])
            abandoned = small.connect(large.address, on_error=lambda *_: None)
            endpoint = large.connect(as_libucp(WorkerAddress.parse(small.address)).pack(), on_error=lambda *_: None)
            ready = endpoint.ready()
            ready.add_done_callback(lambda _: None)
            for _ in range(steps):
                sim.step()
            abandoned.close(force=True)
            sim.run()
            assert ready.done


def test_every_transition_of_a_client_and_of_a_server_is_taken():
    with covering(client.TRANSITIONS), covering(server.TRANSITIONS):
        for wireup, last in ("y", client.State.CONNECTED), ("n", client.State.AWAITING_PRE_REQUEST):
            scene = Scene(0, CM_USE_ALL_DEVICES=wireup)
            pyucp.wait_all([scene.dialled.tag_send(b"", 1, sync=True), scene.server.tag_recv(bytearray(), 1)])
            assert scene.dialled._link.wiring.handshake is last
            assert scene.accepting.result()._link.wiring.handshake is server.State.CONNECTED


def test_every_transition_of_the_disconnect_is_taken():
    with covering(sockaddr.TRANSITIONS):
        for seed, steps, force in itertools.product(range(4), range(12), (False, True)):
            scene = Scene(seed)
            accepted = scene.accepting.wait()
            scene.sim.run()
            accepted.tag_send(b"", 1)
            first = scene.dialled.close()
            for _ in range(steps):
                scene.sim.step()
            accepted.close(force=force)
            scene.assert_nothing_is_left()
            assert first.done
            assert {each._link.wiring.state for each in (accepted, scene.dialled)} == {sockaddr.State.ENDED}

        scene = Scene(0)
        scene.dialled.close().wait()  # The server has yet to answer, so there is no lane to flush.
        scene.assert_nothing_is_left(scene.client)


@pytest.mark.parametrize("wired_up", [False, True])
def test_a_reply_to_no_request_is_refused(make_context, caplog, wired_up):
    with RawPeer(make_context().create_worker()) as peer:
        endpoint = (peer.wire_up() if wired_up else peer).connect(on_error=lambda *_: None)
        peer.send(AmId.WIREUP, peer.wireup_message(Kind.REPLY, destination_id=endpoint._link.id))
        peer.wait_until_dropped()
    assert "no REQUEST was sent" in caplog.text
