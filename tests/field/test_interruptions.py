"""Field case 7, inside the stack: an exception strikes at any moment, and the damage is bounded and loud."""

import inspect
import itertools
import random
import signal
import sys

import pytest

import pyucp
from tests.support import TIMEOUT, assert_reaches, pattern, run_idle

# Small segments give every protocol several frames in few steps.
SETTINGS = {"RNDV_THRESH": "40000", "TCP_RX_SEG_SIZE": "20000", "TCP_TX_SEG_SIZE": "20000"}
MESSAGES = [(8, False), (30_000, False), (8, True), (50_000, False), (30_000, True), (8, False)]

each_route = pytest.mark.parametrize("route", ["self", "tcp", "tcp on two sockets"])


class Struck(KeyboardInterrupt):
    pass


class Traffic:
    """Each message has its own tag. Half of them find their receive posted, and half are unexpected."""

    def __init__(self, context, route):
        self.a = context.create_worker(name="a")
        self.b = self.a if route == "self" else context.create_worker(name="b")
        self.errors = []
        if route == "tcp on two sockets":
            self.a.connect(self.b.address)  # the answers to the second endpoint then come on the first one's socket
        self.endpoint = self.a.connect(self.b.address, on_error=lambda _, error: self.errors.append(error))
        assert_reaches(self.endpoint, self.b, 50_000)
        self.endpoint.explain()  # builds the protocol tables, which would be most of the steps
        self.messages = [(pattern(size, tag), sync) for tag, (size, sync) in enumerate(MESSAGES * 2)]
        self.buffers = [bytearray(len(data)) for data, _ in self.messages]
        self.sends, self.receives = {}, {}

    def run(self):
        half = len(MESSAGES)
        self._post(range(half))
        for tag, (data, sync) in enumerate(self.messages):
            self.sends[tag] = self.endpoint.tag_send(data, tag, sync=sync)
        self.endpoint.flush().wait(TIMEOUT)
        self._post(reversed(range(half, 2 * half)))
        pyucp.wait_all([*self.sends.values(), *self.receives.values()], TIMEOUT)

    def _post(self, tags):
        for tag in tags:
            self.receives[tag] = self.b.tag_recv(self.buffers[tag], tag)

    def check(self):
        """Carry on as a program would. What is left pending must have a reason that the program can see."""
        a, b = self.a, self.b
        run_idle(a, b)
        for message in b.unexpected_messages():
            self._post([message.sender_tag])
        run_idle(a, b)
        for tag, send in self.sends.items():
            assert send.done, f"send {tag} hangs: {send.explain()}"
        for tag, receive in self.receives.items():
            if receive.status is pyucp.Status.OK:
                assert self.buffers[tag] == self.messages[tag][0], f"message {tag} has wrong data"
            elif not receive.done:
                assert self.errors or tag not in self.sends, f"message {tag} is lost, and nobody was told"
                assert receive in b.pending_requests(), f"receive {tag} is in no queue"
                assert receive.cancel(), f"receive {tag} hangs: {receive.explain()}"
        assert_reaches(a.connect(b.address), b, 50_000)


def strike_at_step(step):
    """Python runs signal handlers as a function starts and as a built-in returns, so strike there."""
    steps = itertools.count()

    def profile(frame, event, argument):
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # one that is being collected would swallow it
            return
        if event in ("call", "c_return") and "pyucp" in frame.f_globals.get("__name__", "") and next(steps) == step:
            raise Struck

    sys.setprofile(profile)


def sweep(make_context, route, stride):
    for step in itertools.count(0, stride):
        with make_context(TLS=route.split()[0], **SETTINGS) as context:
            traffic = Traffic(context, route)
            try:
                strike_at_step(step)
                traffic.run()
            except Struck:
                sys.setprofile(None)
                traffic.check()
            else:
                assert step > 500
                return
            finally:
                sys.setprofile(None)


@each_route
def test_an_exception_at_some_of_the_steps(make_context, route):
    sweep(make_context, route, stride=23)


@pytest.mark.slow
@pytest.mark.timeout(900)
@each_route
def test_an_exception_at_every_step(make_context, route):
    sweep(make_context, route, stride=1)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.timeout(120, method="thread")  # the default method needs SIGALRM too
@each_route
def test_an_exception_from_a_real_timer(make_context, route):
    def strike(number, frame):
        raise Struck

    moments, struck = random.Random(7), 0
    before = signal.signal(signal.SIGALRM, strike)
    try:
        for _ in range(50):
            with make_context(TLS=route.split()[0], **SETTINGS) as context:
                traffic = Traffic(context, route)
                try:
                    signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 1e-3))
                    traffic.run()
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except Struck:
                    struck += 1
                traffic.check()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert struck
