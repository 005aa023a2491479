"""Field case 1 with real processes: SIGKILL of either side, at steps spread over each protocol's run."""

import multiprocessing
import sys
import time

import pytest

import pyucp
from tests.field import victim
from tests.field.scenes import FAMILIES, NO_LONG_FRAMES, Side, assert_survived, long_frames, scene
from tests.support import RENDEZVOUS, TIMEOUT, assert_reaches, connected, pattern, progress_until
from tests.transports.shared_memory import schemes_used

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs SIGKILL and shared memory")

NEED_A_MAPPING = {"amo32/post", "amo32/fetch", "amo64/post", "amo64/fetch", "rndv/rkey_ptr"}

SCENES = [
    *(scene(family, route) for family in FAMILIES for route in ("tcp", "posix", "posix,cma,tcp")),
    *(scene(family, "tcp", by_listener=True) for family in FAMILIES),
    scene("tags", "tcp", RNDV_SCHEME="am"),
    scene("tags", "posix,cma,tcp", RNDV_SCHEME="put_zcopy"),
    scene("tags", "posix,cma,tcp", "plain to device"),
    scene("rma", "posix", "strided"),
    scene("tags", "posix", **NO_LONG_FRAMES),
    *(long_frames(route) for route in ("tcp", "posix")),
    long_frames("tcp", by_listener=True),
]
# In mode peer there is no shared memory, so those routes would only repeat tcp.
WAYS = [(each, mode) for each in SCENES for mode in ("none", "peer") if mode == "none" or each.route == "tcp"]


@pytest.fixture(scope="module")
def processes():
    """A fork of a clean interpreter starts in a few milliseconds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", victim.__name__])  # each child imports the main module again
    return context


def kill_at(processes, context, scene, role, error_mode, fatal_step):
    """Gives what the victim said, if it lived to the end of the scene."""
    pipe, far_end = processes.Pipe()
    child = processes.Process(target=victim.play, args=(scene, role, error_mode, far_end, fatal_step))
    child.start()
    try:
        with context.create_worker() as worker, context.create_worker() as bystander:
            side = Side(context, worker, scene.layout)
            keys = victim.meet(scene, side, "b" if role == "a" else "a", error_mode, pipe)
            if role == "b":
                scene.drive(side, keys)
            told = []

            def dead():
                side.take_unexpected()
                if not told and is_over(scene, side, role):
                    told.append(pipe.send(None))
                return child.exitcode is not None

            progress_until(dead, worker)
            assert child.exitcode == -9
            died, lag = time.monotonic(), Lag()
            if scene.family == "rma":
                side.endpoint.flush()
            progress_until(lambda: side.errors, worker)

            def all_ended():  # the system closes the dead process's connections one by one
                side.take_unexpected()
                return all(name[0] == "tag" and not each.matched for name, each in side.unfinished().items())

            progress_until(all_ended, worker)
            assert time.monotonic() - died - lag.seconds() < 2
            assert_survived(side)
            with pytest.raises(ConnectionError):
                side.endpoint.tag_send(b"later", 1).result()
            assert_reaches(bystander.connect(worker.address), worker, 8, tag=1 << 40)
        return pipe.recv() if pipe.poll() else None
    finally:
        child.kill()
        child.join(TIMEOUT)
        pipe.close()
        far_end.close()


class Lag:
    """The time that this thread has spent waiting for a core, which is no fault of the stack's."""

    def __init__(self):
        self._start = 0.0
        self._start = self.seconds()

    def seconds(self):
        try:
            with open("/proc/thread-self/schedstat") as file:
                return int(file.read().split()[1]) / 1e9 - self._start
        except OSError:
            return 0.0


def is_over(scene, side, victim_role):
    """Whether the survivor has seen all that it will."""
    count = {"tags": 14, "long frames": 4, "am": 7, "streams": 3, "rma": 0}[scene.family] if victim_role == "a" else 0
    return len(side.requests) >= count and not side.unfinished()


@pytest.mark.parametrize("kills", [1, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize("role", "ab")
@pytest.mark.parametrize(("scene", "error_mode"), WAYS, ids=str)
def test_sigkill_ends_all_that_waits_on_the_peer(make_context, processes, scene, error_mode, role, kills):
    context = make_context(TLS=scene.route, **scene.config)
    steps, _ = kill_at(processes, context, scene, role, error_mode, None)
    for number in range(kills):
        kill_at(processes, context, scene, role, error_mode, (2 * number + 1) * steps // (2 * kills))


def test_the_scenes_use_the_protocols_that_a_simulation_cannot(make_context, processes):
    """`rndv/rkey_ptr` is left: pyucp offers it only to the same worker, where no side can die alone. See below."""
    mapped = scene("rma", "posix")
    _, protocols = kill_at(processes, make_context(TLS="posix", **mapped.config), mapped, "a", "none", None)
    assert mapped in SCENES
    assert NEED_A_MAPPING - protocols == {"rndv/rkey_ptr"}


@pytest.mark.parametrize("matched_first", [False, True])
def test_a_mapped_rendezvous_never_reads_a_sender_that_has_ended(make_context, matched_first):
    """Only `self` has `rndv/rkey_ptr`, and there the nearest thing to a death is a forced close."""
    worker, _, endpoint = connected(make_context, "self", RNDV_SCHEME="rkey_ptr")
    with schemes_used() as schemes:
        assert_reaches(endpoint, worker)
    assert "rndv/rkey_ptr" in schemes
    data, buffer = bytearray(pattern(RENDEZVOUS)), bytearray(RENDEZVOUS)
    send = endpoint.tag_send(data, 1)
    message = progress_until(lambda: worker.tag_probe(1, remove=matched_first), worker)
    endpoint.close(force=True).wait(TIMEOUT)
    assert send.status is pyucp.Status.CANCELED
    data.clear()  # which a view that was left of it would forbid
    with pytest.raises(pyucp.Canceled, match="by force"):
        (message.recv(buffer) if matched_first else worker.tag_recv(buffer, 1)).wait(TIMEOUT)
    assert not any(buffer)
    assert_reaches(worker.connect(worker.address), worker)
