"""Field case 1 in the simulator: either side crashes, after every step of every protocol, from the connect on."""

import itertools

import pytest

import pyucp
from pyucp.core.protocols import PROTOCOLS
from pyucp.tracing.trace import ProtocolChosen
from tests.field.scenes import Side, assert_survived
from tests.field.simulated import SCENES, simulate
from tests.field.test_kills import NEED_A_MAPPING
from tests.support import pattern


class Play:
    """A scene, one step at a time. It ends with a close."""

    def __init__(self, scene, seed, error_mode, **options):
        self.scene, self.sim = scene, simulate(scene, seed, **options)
        self.a, self.b = a, b = [Side(self.sim, self.sim.create_worker(name=name), scene.layout) for name in "ab"]
        self.keys, self.driven = None, False
        if scene.by_listener:
            listener = b.worker.listen(on_request=lambda request: self._serve(request.accept(on_error=b.on_error)))
            target = listener.host, listener.port
        else:
            target = b.worker.address
            self._serve(b.worker.connect(a.worker.address, error_mode=error_mode, on_error=b.on_error))
        a.endpoint = a.worker.connect(target, error_mode=error_mode, on_error=a.on_error)
        a.requests["ready"] = a.endpoint.ready()

    def _serve(self, endpoint):
        self.b.endpoint = endpoint
        self.keys = self.scene.serve(self.b)

    def step(self):
        a, b = self.a, self.b
        if not self.driven and (b.endpoint or self.scene.family != "rma"):
            self.driven = True
            self.scene.drive(a, self.keys)
        if self.sim.step():
            return True
        if b.worker.unexpected_messages():
            b.take_unexpected()
        elif "close" not in a.requests:
            a.requests["close"] = a.endpoint.close()
        else:
            return False
        return True


def crash_after(scene, victim, steps):
    """False if the scene has no more steps than that."""
    play = Play(scene, steps, ["none", "peer"][steps % 2], keep_events=False)
    with play.sim as sim:
        unfinished = all(play.step() for _ in range(steps))
        dead, survivor = (play.a, play.b) if victim == "a" else (play.b, play.a)
        sim.crash(dead.worker)
        sim.run(2.0)
        survivor.take_unexpected()
        assert_survived(survivor)
        if survivor.endpoint is not None and not survivor.endpoint.closed:
            with pytest.raises(ConnectionError):
                survivor.endpoint.tag_send(b"later", 1, sync=True).wait(2.0)
            assert len(survivor.errors) == 1
        bystander, buffer = sim.create_worker(), bytearray(8)
        send = bystander.connect(survivor.worker.address).tag_send(pattern(8), 1 << 40)
        pyucp.wait_all([send, survivor.worker.tag_recv(buffer, 1 << 40)], 2.0)
        assert buffer == pattern(8)
    return unfinished


@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("victim", "ab")
@pytest.mark.parametrize("scene", SCENES, ids=str)
def test_a_crash_after_any_step_ends_all_that_waits_on_the_peer(scene, victim, stride, record_property):
    for crashes, steps in enumerate(itertools.count(SCENES.index(scene) % stride, stride), 1):
        try:
            if not crash_after(scene, victim, steps):
                return record_property("crashes", crashes)
        except Exception as error:
            error.add_note(f"after {steps} steps")
            raise


def test_the_scenes_leave_out_no_protocol():
    chosen = set()
    for scene in SCENES:
        play = Play(scene, 0, "none")
        with play.sim:
            while play.step():
                pass
            for side in play.a, play.b:
                assert {request.status for request in side.requests.values()} <= {pyucp.Status.OK}
                side.assert_no_wrong_data()
        chosen |= {event.protocol for event in play.sim.events if isinstance(event, ProtocolChosen)}
    assert {protocol.name for protocol in PROTOCOLS} - chosen == NEED_A_MAPPING
