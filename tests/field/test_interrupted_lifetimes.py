"""Field case 7 at a worker's two ends: Ctrl-C strikes while it is made, or while it is closed."""

import contextlib
import gc
import os
import sys

import pytest

import pyucp
from tests.field.strikes import CtrlC
from tests.support import CONFIG, MULTI, RENDEZVOUS, TIMEOUT, assert_reaches, progress_until
from tests.transports.lingering import wait_for_closing_sockets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")

STRIDES = [23, pytest.param(1, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]
ROUTES = ["self", "tcp with a key", "posix,cma"]


def settings(route):
    return {**CONFIG, "TLS": route.split()[0], "KEY": "k" if "key" in route else "none"}


def count_descriptors():
    """But for mappings, which last as long as any traceback holds a view of them."""
    count = 0
    for entry in os.scandir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            count += "memfd:" not in os.readlink(entry)
    return count


@contextlib.contextmanager
def no_descriptor_leaked():
    """A socket may linger a moment after its close, and a traceback may hold others until it is collected."""
    before = count_descriptors()
    yield
    if count_descriptors() > before:
        wait_for_closing_sockets()
        gc.collect()
    assert count_descriptors() <= before


@pytest.mark.parametrize("stride", STRIDES)
def test_ctrl_c_at_any_place_in_making_a_context(stride):
    expected = repr(pyucp.Context())
    for _ in (striker := CtrlC(stride)):
        with striker.noting(), no_descriptor_leaked():
            striker.run(pyucp.Context)
            assert repr(pyucp.Context()) == expected


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize(("route", "thread_mode"), [*zip(ROUTES, ["multi", "single", "single"], strict=True)])
def test_ctrl_c_at_any_place_in_making_a_worker_or_a_listener(route, thread_mode, stride):
    def make():
        made.append(context.create_worker(thread_mode=thread_mode))
        if "tcp" in route:
            made[0].listen()  # The listener is dropped at once, so that its finalizer is struck too.

    for _ in (striker := CtrlC(stride)):
        with striker.noting(), no_descriptor_leaked(), pyucp.Context(settings(route)) as context:
            earlier, made = context.create_worker(), []
            striker.run(make)
            peer = made[0] if route == "self" else earlier
            assert_reaches(made[0].connect(peer.address), peer, 8)
            context.close()
            assert context._drivers == []


def keep_busy(worker, peer, route):
    """Gives the worker work of each kind that a close must end, and the peer some that depends on it."""
    theirs = peer.connect(worker.address)
    ours = worker.connect(peer.address)
    assert_reaches(ours, peer, 8)
    requests = [worker.tag_recv(bytearray(1), 1), ours.stream_recv(bytearray(1)), ours.tag_send(bytes(RENDEZVOUS), 2)]
    requests.append(theirs.tag_send(b"never received", 3, sync=True))
    if "tcp" in route:
        listener = worker.listen()
        requests.append(peer.connect((listener.host, listener.port)).stream_recv(bytearray(1)))
        requests.append(listener.accept().wait(TIMEOUT).stream_recv(bytearray(1)))
        requests.append(listener.accept())
    theirs.flush().wait(TIMEOUT)
    return [*requests, ours.tag_send(bytes(MULTI), 4)]


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize(("route", "closed"), [*zip(ROUTES, ["context", "worker", "worker"], strict=True)])
def test_ctrl_c_at_any_place_of_a_close_leaves_the_rest_to_a_second(route, closed, stride):
    for _ in (striker := CtrlC(stride)):
        with striker.noting(), no_descriptor_leaked(), pyucp.Context(settings(route)) as context:
            worker = context.create_worker()
            peer = worker if route == "self" else context.create_worker()
            requests = keep_busy(worker, peer, route)
            close = (worker if closed == "worker" else context).close
            striker.run(close)
            close()
            assert worker.pending_requests() == []
            progress_until(lambda: all(request.done for request in requests), peer)  # noqa: B023
            if closed == "worker" and peer is not worker:
                assert_reaches(context.create_worker().connect(peer.address), peer, 8)
            context.close()
            assert context._drivers == []
            assert "closed" in repr(context)
