"""Field case 7: Ctrl-C is prompt, and gets on with callbacks, finalizers, event loops, threads and other handlers."""

import asyncio
import contextlib
import cProfile
import os
import signal
import sys
import threading
import time

import pytest

import pyucp
from pyucp.drivers import interrupts
from tests.field.scenes import Packed
from tests.support import TIMEOUT, Child, assert_reaches, say

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def press():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@contextlib.contextmanager
def pressed_soon():
    timer = threading.Timer(0.05, press)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


@contextlib.contextmanager
def handled_by(handler):
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class PressedInPack(Packed):
    """Ctrl-C comes while the stack is in the middle of sending this buffer."""

    def pack(self, offset, view):
        press()
        return super().pack(offset, view)


@pytest.fixture
def ends(pair):
    a, b = pair
    endpoint = a.connect(b.address)
    assert_reaches(endpoint, b, 8)
    yield endpoint, b
    assert interrupts.held is None


@pytest.fixture
def long_grace(monkeypatch):
    """An interrupt that the timer would have to deliver then fails the test."""
    monkeypatch.setattr(interrupts, "GRACE", 10 * TIMEOUT)


def assert_ctrl_c_in_a_send_costs_nothing(endpoint, peer):
    sends = []

    def send():
        sends.append(endpoint.tag_send(PressedInPack(b"whole"), 5))

    with pytest.raises(KeyboardInterrupt):
        send()
    assert peer.tag_recv_alloc(5).wait(TIMEOUT).data == b"whole"
    sends[0].wait(TIMEOUT)


@pytest.mark.usefixtures("long_grace")
@pytest.mark.parametrize("siblings", [0, 1])
@pytest.mark.parametrize("thread_mode", ["single", "multi"])
@pytest.mark.parametrize("spin_time", ["0", "1000s"])
def test_ctrl_c_ends_a_wait_that_sleeps_or_spins(make_context, siblings, thread_mode, spin_time):
    context = make_context(SPIN_TIME=spin_time)
    worker, *_ = (context.create_worker(thread_mode=thread_mode) for _ in range(1 + siblings))
    receive, started = worker.tag_recv(bytearray(1), 1), time.monotonic()
    for wait in receive.wait, worker.wait:
        with pytest.raises(KeyboardInterrupt), pressed_soon():
            wait(TIMEOUT)
    assert time.monotonic() < started + TIMEOUT
    worker.connect(worker.address).tag_send(b"x", 1)
    receive.wait(TIMEOUT)


@pytest.mark.usefixtures("long_grace")
def test_a_posting_call_finishes_and_the_caller_gets_its_request(ends):
    assert_ctrl_c_in_a_send_costs_nothing(*ends)


@pytest.mark.usefixtures("long_grace")
def test_a_callback_is_allowed_to_finish(ends):
    (endpoint, peer), seen = ends, []
    peer.set_am_handler(1, lambda message: (press(), seen.append(bytes(message.header))))
    endpoint.am_send(1, b"kept")
    with pytest.raises(KeyboardInterrupt):
        peer.tag_recv(bytearray(1), 1).wait(TIMEOUT)
    assert seen == [b"kept"]


@pytest.mark.usefixtures("long_grace")
def test_a_close_that_is_interrupted_in_its_wait_loses_nothing(make_context):
    sender, receiver = make_context().create_worker(), make_context().create_worker()
    data = bytes(range(256)) * 40_000
    send = sender.connect(receiver.address).tag_send(data, 1)
    with pytest.raises(KeyboardInterrupt), pressed_soon():
        sender.close()
    received, _ = pyucp.wait_all([receiver.tag_recv_alloc(1), send], TIMEOUT)
    assert received.data == data


def spin(worker):
    while True:
        pass


def call_the_stack_for_ever(worker):
    while True:
        worker.tag_recv(bytearray(1), 2).cancel()


@pytest.mark.parametrize("endless", [spin, call_the_stack_for_ever, lambda _: time.sleep(1000)])
def test_a_callback_that_never_returns_is_interrupted(ends, endless, monkeypatch):
    monkeypatch.setattr(interrupts, "GRACE", 0.02)
    endpoint, peer = ends
    peer.set_am_handler(1, lambda _: (press(), endless(peer)))
    endpoint.am_send(1)
    with pytest.raises(KeyboardInterrupt):
        peer.tag_recv(bytearray(1), 1).wait(TIMEOUT)
    assert_reaches(endpoint, peer, 8, tag=9)


def test_callbacks_that_keep_each_other_going_are_interrupted(ends, monkeypatch):
    monkeypatch.setattr(interrupts, "GRACE", 0.02)
    _, worker = ends
    stop = threading.Event()

    def again(_):
        if not stop.is_set():
            receive = worker.tag_recv(bytearray(1), 2)
            receive.add_done_callback(again)
            receive.cancel()

    with pytest.raises(KeyboardInterrupt), pressed_soon():
        again(None)
    stop.set()


def test_only_a_second_ctrl_c_stops_a_buffer_that_never_finishes_packing(ends, monkeypatch):
    monkeypatch.setattr(interrupts, "GRACE", 0.02)
    presses = []

    class Stuck(Packed):
        def pack(self, offset, view):
            while True:
                presses.append(None)
                press()
                time.sleep(0.11)

    with pytest.raises(KeyboardInterrupt):
        ends[0].tag_send(Stuck(b"x"), 1)
    assert len(presses) > 1


@pytest.mark.usefixtures("long_grace")
def test_ctrl_c_is_not_lost_in_a_finalizer(make_context):
    """The report of an error that nobody took comes from a finalizer."""
    reports = []
    worker = make_context().create_worker(on_exception=lambda error: (press(), reports.append(error)))
    promises = [pyucp.Promise(worker)]
    promises[0].set_error(pyucp.UcpError("never looked at"))
    with pytest.raises(KeyboardInterrupt):
        promises.clear()
    assert len(reports) == 1


def test_asyncio_run_still_cancels_its_main_task_and_leaves_us_the_handler(ends):
    endpoint, peer = ends
    receive = peer.tag_recv(bytearray(1), 1)

    async def main():
        asyncio.get_running_loop().call_soon(press)
        try:
            await receive
        except asyncio.CancelledError:
            return "cancelled"

    assert asyncio.run(main()) == "cancelled"
    assert_ctrl_c_in_a_send_costs_nothing(endpoint, peer)


def test_asyncio_run_cancels_its_main_task_after_the_program_has_put_pythons_handler_back(ends):
    async def main():
        press()
        try:
            await asyncio.sleep(TIMEOUT)
        except asyncio.CancelledError:
            return "cancelled"

    with handled_by(interrupts._PYTHON_HANDLER):
        assert asyncio.run(main()) == "cancelled"


@pytest.mark.parametrize("ignored", [False, True])
def test_a_handler_of_the_programs_own_is_left_alone(make_context, ignored):
    calls = []
    handler = signal.SIG_IGN if ignored else lambda *_: calls.append(None)
    with handled_by(handler):
        worker = make_context().create_worker()
        worker.connect(worker.address).tag_send(PressedInPack(b"whole"), 5)
        assert worker.tag_recv_alloc(5).wait(TIMEOUT).data == b"whole"
        assert signal.getsignal(signal.SIGINT) is handler
    assert len(calls) == (not ignored)


def test_a_wait_takes_the_handler_back_when_pythons_own_has_been_restored(ends):
    """A Jupyter kernel restores it before each cell."""
    with handled_by(interrupts._PYTHON_HANDLER):
        assert_reaches(*ends, 8)
        assert_ctrl_c_in_a_send_costs_nothing(*ends)


@pytest.mark.usefixtures("long_grace")
def test_only_the_main_thread_is_interrupted(ends, make_context):
    (endpoint, peer), other, results = ends, make_context().create_worker(), []

    def wait_in_another_thread(_):
        press()
        thread = threading.Thread(target=lambda: results.append((other.progress(), other.wait(0.01))))
        thread.start()
        thread.join()

    peer.set_am_handler(1, wait_in_another_thread)
    endpoint.am_send(1)
    with pytest.raises(KeyboardInterrupt):
        peer.tag_recv(bytearray(1), 1).wait(TIMEOUT)
    assert len(results) == 1


def test_a_profiler_goes_on_afterwards(ends):
    def marker():
        pass

    with cProfile.Profile() as profile:
        assert_ctrl_c_in_a_send_costs_nothing(*ends)
        marker()
    assert marker.__code__ in [entry.code for entry in profile.getstats()]


def fork_while_ctrl_c_is_held():
    def use_a_new_worker():
        with pyucp.Context() as context:
            worker = context.create_worker()
            assert_reaches(worker.connect(worker.address), worker, 8)

    def fork(_):
        press()
        if not (pid := os.fork()):
            try:
                use_a_new_worker()
                os._exit(0)
            finally:
                os._exit(1)
        say(os.waitpid(pid, 0)[1])

    interrupts.GRACE = TIMEOUT
    with pyucp.Context() as context:
        receive = context.create_worker().tag_recv(bytearray(1), 1)
        receive.add_done_callback(fork)
        try:
            say(receive.cancel())
        except KeyboardInterrupt:
            say("interrupted")


def test_a_forked_child_does_not_inherit_its_parents_ctrl_c():
    with Child(fork_while_ctrl_c_is_held) as child:
        assert [child.hear(), child.hear()] == [0, "interrupted"]
