"""Field case 7, at every place inside the stack.

Ctrl-C must cost nothing at all. Any other exception must reach the caller and leave no wrong data. If it strikes while
a protocol sends or handles a frame, the connection must also either go on or fail, with no request left hanging.
"""

import asyncio
import contextlib
import functools
import itertools
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import pytest

import pyucp
from pyucp import Status
from pyucp.core.promise import Promise
from pyucp.study import why_protocol
from tests.field import simulated
from tests.field.scenes import FAMILIES, LONG, MULTI, NO_LONG_FRAMES, RENDEZVOUS, Side, long_frames, scene
from tests.field.strikes import CtrlC, Failure
from tests.support import TIMEOUT, assert_reaches

ROUTES = ["self", "tcp", *["posix"] * (sys.platform == "linux")]
REAL = [
    *(scene(family, route) for family in FAMILIES for route in ROUTES),
    scene("tags", "tcp", RNDV_SCHEME="am"),
    scene("tags", "tcp on two sockets"),
    scene("tags", "tcp", "generic"),
    scene("am", "tcp", by_listener=True),
    scene("tags", "tcp", KEY="k"),
    scene("am", "tcp", by_listener=True, KEY="k"),
    long_frames("tcp"),
    long_frames("tcp", "plain to generic"),
]
if sys.platform == "linux":
    REAL += [long_frames("posix"), scene("tags", "posix", **NO_LONG_FRAMES)]
    REAL += [scene(family, "posix,cma") for family in ("tags", "am")]
    REAL += [scene("tags", "posix,cma", RNDV_SCHEME="put_zcopy"), scene("tags", "posix,cma", "plain to device")]
SIMULATED = [each for each in simulated.SCENES if each.route != "sim"]

_PLAYS_PER_STAGE = 40
_LARGE_SIZES = {"tags": [MULTI, RENDEZVOUS], "long frames": [LONG]}

FAMILY_PACKAGES = {"tag", "am", "stream", "rma", "rndv"}
UNGUARDED = ("ActiveMessage._dispatch", "SelfChannel.am_send", "OffloadedQueue.", "_Entry.on_matched")

SLOW = [pytest.mark.slow, pytest.mark.timeout(900)]


class Stage:
    """Two workers, on which a scene is played again and again, each time on new endpoints."""

    def __init__(self, scene):
        self.scene, self.serials, self.reported = scene, itertools.count(1), []
        self.sim = simulated.simulate(scene, 1, keep_events=False) if scene.route in simulated.NETWORKS else None
        self.host = self.sim or pyucp.Context({"TLS": scene.route.split()[0], **scene.config})
        first = self.host.create_worker(name="a")
        self.workers = [first, first if scene.route == "self" else self.host.create_worker(name="b")]
        if "two sockets" in scene.route:  # the answers to an endpoint then come on an earlier one's socket
            first.connect(self.workers[1].address)
        self.listener = self.workers[1].listen() if scene.by_listener else None
        self.join()
        self.play()  # builds the protocol tables, which would be most of the steps
        self.check()

    def join(self):
        serial = next(self.serials)
        a, b = self.a, self.b = [Side(self.host, worker, self.scene.layout, serial) for worker in self.workers]
        if self.listener:
            a.endpoint = a.worker.connect((self.listener.host, self.listener.port), on_error=a.on_error)
            b.endpoint = self.listener.accept(on_error=b.on_error).wait(TIMEOUT)
            return
        a.endpoint = b.endpoint = a.worker.connect(b.worker.address, on_error=a.on_error)
        if a.worker is not b.worker:
            b.endpoint = b.worker.connect(a.worker.address, on_error=b.on_error)

    def play(self):
        a, b = self.a, self.b
        self.scene.drive(a, self.scene.serve(b))
        self.wait([a.requests["flush"]])
        b.take_unexpected()
        while unfinished := [*a.unfinished().values(), *b.unfinished().values()]:
            self.wait(unfinished)
            b.take_unexpected()
        a.requests["close"] = a.endpoint.close()
        self.wait([a.requests["close"]])

    def wait(self, requests):
        pyucp.wait_all(requests, TIMEOUT)

    def check(self):
        """Carry on as a program would. What is left pending must have a reason that the program can see."""
        a, b = self.a, self.b
        deadline, quiet = time.monotonic() + TIMEOUT, 0
        if not a.endpoint.closed:
            a.requests["last flush"] = a.endpoint.flush()
        while (complaint := next(self._complaints(), None)) or quiet < 2:
            late = quiet > 2 if self.sim else time.monotonic() > deadline
            assert not late, complaint or "the workers never fall idle"
            moved = self.sim.run() if self.sim else a.worker.progress() + b.worker.progress()
            quiet = 0 if moved or b.worker.unexpected_messages() else quiet + 1
            for message in b.worker.unexpected_messages():
                if message.sender_tag >> 8 != b.serial:
                    b.worker.tag_recv(bytearray(), message.sender_tag)
            b.take_unexpected()
        for side in a, b:
            side.assert_no_wrong_data()
            for name, request in side.unfinished().items():
                assert request in side.worker.pending_requests(), f"{name} is in no queue"
                assert name[0] == "stream" or request.cancel(), f"{name} hangs: {request.explain()}"
            for region in side.regions:
                region.unmap()

    def assert_nothing_failed(self):
        for side in self.a, self.b:
            if not self.a.endpoint.closed:  # Otherwise the other side is rightly told that its peer has left.
                assert not side.errors
            for name, request in side.requests.items():
                assert request.status in (Status.OK, Status.CANCELED, Status.INPROGRESS), f"{name} has failed"

    def _complaints(self):
        a, b = self.a, self.b
        told = a.errors or b.errors or any(each.status < 0 for each in [*a.requests.values(), *b.requests.values()])
        for name, request in a.unfinished().items():
            if name[0] != "tag" or name in b.requests:  # else the call that took its message was struck
                yield f"{name} hangs: {request.explain()}"
        for name, request in b.unfinished().items():
            if name[0] == "am" or (name[0] == "tag" and request.matched) or (name[0] == "stream" and b.errors):
                yield f"{name} hangs: {request.explain()}"
            elif name in a.requests and not told:
                yield f"{name} is lost, and nobody was told: {request.explain()}"
        for name, request in a.requests.items():
            if name[0] == "am" and request.status is Status.OK and name not in b.handled and not told:
                yield f"{name} is lost, and nobody was told"

    def check_data(self):
        """Ask only that whatever still arrives is right, and then close the workers."""
        with contextlib.suppress(Exception):  # An object that was left half made may complain.
            for _ in range(20):
                for worker in self.workers:
                    worker.progress()
                self.b.take_unexpected()
        for side in self.a, self.b:
            side.assert_no_wrong_data()
        with contextlib.suppress(Exception):
            self.abandon() if self.sim else self.host.close(timeout=0)

    def abandon(self):
        self.host.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)  # This hardly waits for the peers.

    def close(self):
        a, b = self.workers
        assert_reaches(a.connect(b.address), b, 50_000, tag=1 << 40)
        self.host.close()


class AwaitingStage(Stage):
    """Each request has a task. The loop is run bare, since `asyncio.run` turns a first Ctrl-C into a cancellation."""

    def __init__(self, scene):
        self.loop, self.tasks = None, {}
        super().__init__(scene)

    def join(self):
        """On a new loop, so that the workers join one in each play."""
        if self.loop is not None:
            self.loop.close()
        self.loop = asyncio.new_event_loop()
        self.loop.set_exception_handler(lambda _, context: self.reported.append(context))
        super().join()

    def wait(self, requests):
        tasks = {self.loop.create_task(request): request for request in requests}
        self.tasks |= tasks
        self._wait_for_tasks(tasks)

    def _wait_for_tasks(self, tasks):
        waiting = self.loop.create_task(asyncio.wait(tasks, timeout=TIMEOUT))
        while not waiting.done():  # an earlier run that was struck may yet stop this one
            waiting.add_done_callback(lambda _: self.loop.stop())
            self.loop.run_forever()
        assert not (asleep := [tasks[task].explain() for task in waiting.result()[1]]), f"the loop sleeps on {asleep}"

    def check(self):
        """The loop alone, with no call of `progress`, must still serve descriptors, deferred work and timers."""
        a, b = self.workers
        alarms = [Promise(worker) for worker in self.workers]
        for worker, alarm in zip(self.workers, alarms, strict=True):
            ring = functools.partial(alarm.set_result, None)
            self.loop.call_later(2e-3, worker._driver.call_at, time.monotonic() + 4e-3, ring)
        self.wait(alarms)
        endpoint = a.connect(b.address)
        self.wait([b.tag_recv(bytearray(1), 0), endpoint.tag_send(b"x", 0, sync=True)])
        self.wait([endpoint.close()])
        super().check()
        self._wait_for_tasks({task: request for task, request in self.tasks.items() if request.done})
        self._end_tasks()
        assert not self.reported

    def _end_tasks(self):
        tasks = {*self.tasks, *asyncio.all_tasks(self.loop)}
        self.tasks.clear()
        for task in tasks:
            task.cancel()
        self.loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))

    def abandon(self):
        super().abandon()
        self.loop.close()

    def close(self):
        super().close()
        self.loop.close()


@pytest.mark.parametrize("route", ROUTES[1:])
def test_the_scenes_reach_each_way_of_a_large_tagged_message(route):
    ways = []
    for each in REAL:
        if each.route == route and each.layout == "plain" and (sizes := _LARGE_SIZES.get(each.family)):
            with pyucp.Context({"TLS": route, **each.config}) as context:
                endpoint = context.create_worker().connect(context.create_worker().address)
                ways += [why_protocol(endpoint, size).description for size in sizes]
    assert [way for way in ("long frame", "multi-frag", "rendezvous") if way not in str(ways)] == []


@functools.cache
def _package_of(file):
    return Path(file).parent.name


def is_in_a_protocol(callers):
    """Whether a strike came while a family's code was sending or handling a frame, where a guard fails the link.

    Nothing guards a deferred callback, a teardown or the setting up of a connection against every such strike.
    """
    names = [code.co_qualname for code in callers]
    in_family = any(_package_of(code.co_filename) in FAMILY_PACKAGES for code in callers)
    before_its_guard = names[0] == "TagReceiver._deliver"
    return in_family and not before_its_guard and not any(name.startswith(UNGUARDED) for name in names)


def sweep(scene, strike, make_stage=Stage, *, lossless, is_guarded=lambda: True):
    """Play a scene again and again. `strike(stage)` plays it once, and says where it struck, or None to stop."""
    faults = []
    while True:
        stage = make_stage(scene)
        for _ in range(_PLAYS_PER_STAGE):
            stage.join()
            where = strike(stage)
            if where is not None and not is_guarded():
                stage.check_data()
                stage.close = lambda: None
                break
            try:
                stage.check()
                if lossless:
                    stage.assert_nothing_failed()
            except Exception as error:
                faults.append(f"struck {where}: {error!r}"[:400])
                stage.close = stage.abandon
                break
            if where is None:
                break
        try:
            stage.close()
        except Exception as error:
            faults.append(f"struck {where} or earlier, and at the close: {error!r}")
        if where is None or len(faults) > 5:
            assert not faults, "\n".join(faults)
            return


def sweep_with(striker, scene, make_stage=Stage):
    def strike(stage):
        striker.run(stage.play)
        return striker.where

    if isinstance(striker, CtrlC):
        sweep(scene, strike, make_stage, lossless=True)
    else:
        sweep(scene, strike, make_stage, lossless=False, is_guarded=lambda: is_in_a_protocol(striker.callers))


class FailureInAProtocol(Failure):
    """Strikes only under a guard. Any other strike costs a new stage, which is too slow to do at every place."""

    def _wants(self, frame):
        return super()._wants(frame) and is_in_a_protocol([each.f_code for each, _ in traceback.walk_stack(frame)])


@pytest.mark.parametrize(
    ("kind", "stride"),
    [(CtrlC, 61), (Failure, 61), pytest.param(CtrlC, 1, marks=SLOW), pytest.param(FailureInAProtocol, 1, marks=SLOW)],
)
def test_a_strike_at_any_place(kind, stride):
    """A place that many scenes share is struck in the first of them."""
    met = set()
    for each in REAL + SIMULATED:
        sweep_with(kind(stride, met=met), each)
    assert len(met) > 1000


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=SLOW)])
@pytest.mark.parametrize("route", ROUTES)
def test_ctrl_c_at_any_place_under_asyncio(route, stride):
    """This strikes where the loop meets the driver. What lies below is the same as in a blocking wait."""
    striker = CtrlC(stride, only=("drivers", "proto/request.py"))
    sweep_with(striker, scene("tags", route, SPIN_TIME="0"), AwaitingStage)
    assert striker.strikes > 3


@pytest.mark.parametrize("stride", [29, pytest.param(1, marks=SLOW)])
@pytest.mark.parametrize("route", [*ROUTES, "listener", "tcp with a key", "listener with a key"])
def test_ctrl_c_at_any_place_of_a_connect_a_cancel_or_a_forced_close(route, stride):
    route, *keyed = route.split()
    config = {"TLS": "tcp" if route == "listener" else route, "KEY": "k" if keyed else "none"}

    def play():
        endpoints.append(a.connect(target))
        requests.append(endpoints[0].ready())
        requests[0].wait(TIMEOUT)
        requests.append(b.tag_recv(bytearray(1), 2))
        requests[1].cancel()
        requests.append(endpoints[0].stream_recv(bytearray(1)))
        endpoints[0].close(force=True)

    for _ in (striker := CtrlC(stride)):
        with striker.noting(), pyucp.Context(config) as context:
            a = context.create_worker()
            b = a if route == "self" else context.create_worker()
            target = b.address
            if route == "listener":
                listener = b.listen()
                target = listener.host, listener.port
                for _ in range(3):
                    listener.accept()
            endpoints, requests = [], []
            striker.run(play)
            if not endpoints[0].closed:
                assert_reaches(endpoints[0], b, 8)
                endpoints[0].close(force=True)
            assert not requests or requests[0].status is Status.OK
            assert all(request.done or request.cancel() for request in requests)
            assert_reaches(a.connect(target), b, 8)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.timeout(120, method="thread")  # The default method needs SIGALRM too.
@pytest.mark.parametrize("count", [8, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("scene", REAL, ids=str)
def test_ctrl_c_at_a_random_moment(scene, count):
    """A timer also strikes where a loop goes round, which a profile function cannot see."""
    moments, plays, sent = random.Random(7), itertools.count(), []

    def on_alarm(number, frame):
        if frame.f_globals["__name__"].startswith("pyucp."):
            sent.append(f"at {frame.f_code.co_qualname}:{frame.f_lineno}")
            signal.raise_signal(signal.SIGINT)

    def strike(stage):
        if next(plays) == count:
            return None
        try:
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 1.5e-3))
            stage.play()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            return sent.pop()
        assert not sent, "Ctrl-C was lost"
        return "nowhere"

    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, on_alarm))
        stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        sweep(scene, strike, lossless=True)
