"""An error that nobody took is reported, once, and one that somebody took is not."""

import asyncio
import contextlib
import gc
import subprocess
import sys

import pytest

import pyucp
from pyucp import Status
from pyucp.testing import Simulation
from tests.support import RENDEZVOUS, ROOT, TIMEOUT, awaiting, progress_until, run_idle


class Scene:
    """Worker `a`, whose reports are collected, with an endpoint each way to worker `b`."""

    def __init__(self, context, thread_mode):
        self.reports = []
        self.a = context.create_worker(name="a", thread_mode=thread_mode, on_exception=self.reports.append)
        self.b = context.create_worker(name="b")
        self.back = self.b.connect(self.a.address)

    def too_short(self, tag=1):
        """A receive on `a` that is about to fail."""
        receive = self.a.tag_recv(bytearray(1), tag)
        self.back.tag_send(b"too long", tag)
        return receive

    def truncated(self, tag=1):
        receive = self.too_short(tag)
        progress_until(lambda: receive.done, self.a, self.b)
        return receive

    def stuck_sends(self, count, **options):
        """An endpoint from `a`, and sends on it that wait for a receive."""
        endpoint = self.a.connect(self.b.address, **options)
        sends = [endpoint.tag_send(b"x", 2, sync=True) for _ in range(count)]
        endpoint.flush().wait(TIMEOUT)
        return endpoint, sends

    def lose_b(self):
        self.b.close()
        progress_until(lambda: not self.a.pending_requests(), self.a)

    def final_reports(self):
        gc.collect()
        self.a.close()
        return [str(report) for report in self.reports]


@pytest.fixture(params=["single", "multi"])
def scene(request, make_context):
    return Scene(make_context(), request.param)


def test_an_untaken_error_is_reported_when_its_request_is_dropped(scene):
    receive = scene.truncated()
    assert "MESSAGE_TRUNCATED" in repr(receive)
    assert not scene.reports
    del receive
    [report] = scene.reports
    assert str(report).startswith("nobody took the error of tag_recv of tag 0x1 on a: the message with tag 0x1 has 8")
    assert report.status is Status.MESSAGE_TRUNCATED
    assert isinstance(report.__cause__, pyucp.MessageTruncated)
    assert len(scene.final_reports()) == 1


def test_the_error_of_a_request_that_is_kept_is_reported_when_its_worker_closes(scene):
    receive = scene.truncated()
    assert len(scene.final_reports()) == 1
    with pytest.raises(pyucp.MessageTruncated):
        receive.result()
    del receive
    assert len(scene.reports) == 1


def test_an_untaken_error_is_logged_once_when_the_program_ends_and_not_by_a_forked_child():
    program = """if True:
        import os, sys, pyucp
        worker = pyucp.Context({"TLS": "self"}).create_worker()
        kept = worker.tag_recv(bytearray(1), 1)
        worker.connect(worker.address).tag_send(b"too long", 1)
        while not kept.done:
            worker.progress()
        if hasattr(os, "fork"):
            os.wait() if os.fork() else sys.exit()
    """
    ended = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=TIMEOUT)
    assert ended.returncode == 0
    assert ended.stderr.count("nobody took the error of tag_recv") == 1


def test_a_simulation_logs_an_untaken_error_and_runs_on(caplog):
    sim = Simulation()
    a, b = sim.create_worker(), sim.create_worker()
    b.tag_recv(bytearray(1), 1)
    a.connect(b.address).tag_send(b"too long", 1)
    sim.run()
    assert caplog.text.count("nobody took the error of tag_recv") == 1


WAYS_TO_TAKE = {
    "result": lambda request: request.result(),
    "wait": lambda request: request.wait(),
    "await": lambda request: asyncio.run(awaiting(request)),
    "status": lambda request: request.status,
    "callback": lambda request: request.add_done_callback(lambda _: None),
    "wait_all": lambda request: pyucp.wait_all([request]),
    "as_completed": lambda request: list(pyucp.as_completed([request])),
    "wait_any": lambda request: pyucp.wait_any([request]),
}


@pytest.mark.parametrize("way", WAYS_TO_TAKE)
def test_an_error_that_was_taken_is_not_reported(scene, way):
    with contextlib.suppress(pyucp.MessageTruncated):
        WAYS_TO_TAKE[way](scene.truncated())
    assert scene.final_reports() == []


def test_a_look_at_the_status_before_the_failure_takes_nothing(scene):
    receive = scene.too_short()
    assert receive.status is Status.INPROGRESS
    progress_until(lambda: receive.done, scene.a, scene.b)
    assert len(scene.final_reports()) == 1


def test_a_callback_that_was_added_in_time_answers_for_the_error(scene):
    ended = []
    scene.too_short().add_done_callback(ended.append)
    progress_until(lambda: ended, scene.a, scene.b)
    assert scene.final_reports() == []


def test_the_error_that_wait_all_raises_stands_for_the_others(scene):
    with pytest.raises(pyucp.MessageTruncated):
        pyucp.wait_all([scene.truncated(tag) for tag in range(3)])
    assert scene.final_reports() == []


def test_what_the_program_cancels_or_closes_is_not_reported(scene):
    assert scene.a.tag_recv(bytearray(1), 1).cancel()
    endpoint, _ = scene.stuck_sends(2)
    endpoint.stream_recv(bytearray(1))
    endpoint.close(force=True)
    scene.stuck_sends(2)
    scene.a.tag_recv(bytearray(1), 1)
    assert scene.final_reports() == []


def test_a_send_that_the_peer_declines_as_canceled_is_reported(scene):
    scene.b.set_am_handler(1, lambda message: message.decline(Status.CANCELED))
    send = scene.a.connect(scene.b.address).am_send(1, data=bytes(RENDEZVOUS), protocol="rndv")
    progress_until(lambda: send.done, scene.a, scene.b)
    assert len(scene.final_reports()) == 1


def test_a_thousand_sends_to_a_lost_peer_make_one_report(scene):
    endpoint, sends = scene.stuck_sends(1000)
    del sends
    scene.lose_b()
    for _ in range(1000):
        endpoint.tag_send(b"later", 1)
    [report] = scene.final_reports()
    assert "and of 999 more with the same cause" in report


def test_taking_a_lost_peers_error_from_one_request_settles_it_for_all(scene):
    _, sends = scene.stuck_sends(10)
    del sends[1:]
    scene.lose_b()
    assert sends[0].status is Status.CONNECTION_RESET
    assert scene.final_reports() == []


def test_the_error_that_on_error_gets_is_not_reported(scene):
    errors = []
    endpoint, _ = scene.stuck_sends(0, on_error=lambda _, error: errors.append(error))
    endpoint.stream_recv(bytearray(1))
    endpoint.tag_send(b"x", 2, sync=True)
    scene.lose_b()
    endpoint.tag_send(b"later", 1)
    assert len(errors) == 1
    assert scene.final_reports() == []


def test_a_long_run_of_like_errors_is_thinned_out_and_all_are_counted(scene):
    for _ in range(150):
        scene.too_short()
    scene.back.flush().wait(TIMEOUT)
    run_idle(scene.a, scene.b)
    assert len(scene.reports) == 5  # the first three, the 10th and the 100th
    left_out = [int(report.split("(")[1].split()[0]) for report in scene.final_reports()[3:]]
    assert left_out == [6, 89, 49]


def test_an_error_that_a_layer_passes_on_to_its_promise_is_reported(scene):
    promise = pyucp.Promise(scene.a)
    try:
        scene.truncated().result()
    except pyucp.UcpError as error:
        promise.set_error(error)
    assert len(scene.final_reports()) == 1
