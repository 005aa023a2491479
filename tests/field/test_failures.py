"""Field cases 1 and 2: peers that die, and peers that leave."""

import signal
import time
from contextlib import ExitStack

import pytest

import pyucp
from tests.am.routes import needs_posix
from tests.field import programs
from tests.support import (
    CONFIG,
    MULTI,
    RENDEZVOUS,
    SIZES,
    TIMEOUT,
    Child,
    assert_reaches,
    pattern,
    progress_until,
    run_idle,
)

LARGE = 64 * 2**20  # far more than two sockets hold


@pytest.mark.parametrize(
    ("victim", "threshold", "error_mode", "expected", "tls"),
    [
        pytest.param(victim, threshold, error_mode, expected, tls, marks=[needs_posix] * (tls == "posix"))
        for victim, threshold, expected in [
            ("sender", "inf", True),
            ("sender", "inf", False),
            ("sender", "1k", True),
            ("receiver", "inf", True),
            ("receiver", "1k", True),
        ]
        for error_mode, tls in [("none", "tcp"), ("peer", "tcp"), ("none", "posix")]  # mode peer rules out posix
    ],
)
def test_field_case_1_a_peer_is_killed_in_the_middle_of_a_message(
    make_context, victim, threshold, error_mode, expected, tls
):
    config = {"RNDV_THRESH": threshold, "TLS": tls}
    context, errors, buffer = make_context(**config), [], bytearray(LARGE)
    worker, bystander = context.create_worker(), context.create_worker()
    to_bystander, unmatched = worker.connect(bystander.address), worker.tag_recv(bytearray(1), 9)
    with Child(programs.stall_in_a_transfer, victim, LARGE, config, error_mode) as child:
        endpoint = worker.connect(child.meet(worker), error_mode=error_mode, on_error=lambda _, e: errors.append(e))
        worker.tag_recv(bytearray(), 0).wait(TIMEOUT)
        request = worker.tag_recv(buffer, 1) if victim == "sender" and expected else None
        child.hear(worker)
        child.say()
        child.hear()
        if victim == "receiver":
            request = endpoint.tag_send(b"\1" * LARGE, 1)
        for _ in range(1000):
            run_idle(worker)
            child.say()
            first_byte, _ = child.hear()
            if first_byte if victim == "receiver" else buffer[0] or worker.tag_probe(1):
                break
        assert request is None or not request.done
        child.kill()

    progress_until(lambda: errors, worker)
    with pytest.raises(pyucp.ConnectionReset, match=r"worker (at 127\.0\.0\.1:|in process )\d+"):
        (worker.tag_recv(buffer, 1) if request is None else request).wait(TIMEOUT)
    with pytest.raises(pyucp.ConnectionReset):
        endpoint.tag_send(b"later", 1).result()
    assert_reaches(to_bystander, bystander)
    assert len(errors) == 1
    assert unmatched.cancel()


@pytest.mark.parametrize(("size", "count", "how"), [(4096, 2000, "endpoint"), (4096, 2000, "with"), (MULTI, 9, "with")])
def test_field_case_2_all_that_was_sent_arrives_though_the_sender_has_gone(make_context, tls, size, count, how):
    worker = make_context(**CONFIG, TLS=tls).create_worker()
    with Child(programs.send_close_exit, size, count, how, env={"UCX_TLS": tls}) as child:
        endpoint = worker.connect(child.meet(worker))
        endpoint.tag_send(b"", 0)
        deadline = time.monotonic() + TIMEOUT
        while child.process.poll() is None and time.monotonic() < deadline:
            endpoint.tag_send(b"still sending", 2)
            worker.progress()
            time.sleep(0.002)
        child.finish()
    run_idle(worker)
    buffer = bytearray(size)
    for number in range(count):
        worker.tag_recv(buffer, 1).result()
        assert buffer == pattern(size, number)
    endpoint.stream_recv(buffer, waitall=True).result()
    assert buffer == pattern(size)
    with pytest.raises(pyucp.ConnectionReset):
        endpoint.stream_recv(buffer).result()


def test_field_case_2_four_processes_close_towards_each_other_at_once(tls):
    with ExitStack() as stack:
        children = [
            stack.enter_context(Child(programs.all_to_all_then_close, rank, SIZES, env={"UCX_TLS": tls}))
            for rank in range(4)
        ]
        addresses = [child.hear() for child in children]
        for child in children:
            child.say(addresses)
        assert [child.hear() for child in children] == [True] * 4
        for child in children:
            child.finish()


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs job control")
@pytest.mark.parametrize("fate", ["stopped", "dead"])
def test_field_case_2_closing_towards_a_stopped_or_dead_peer_ends(make_context, tls, fate):
    worker = make_context(**CONFIG, TLS=tls).create_worker()
    with Child(programs.wire_up_and_wait, env={"UCX_TLS": tls}) as child:
        endpoint = worker.connect(child.meet(worker))
        worker.tag_recv(bytearray(), 0).wait(TIMEOUT)
        child.hear(worker)
        child.kill() if fate == "dead" else child.stop()
        send = endpoint.tag_send(bytes(RENDEZVOUS), 1)
        with pytest.raises(pyucp.ConnectionReset if fate == "dead" else TimeoutError):
            endpoint.close().wait(TIMEOUT if fate == "dead" else 0.05)
        if fate == "dead":
            worker.close(timeout=None)
        else:
            with pytest.raises(TimeoutError, match="unconfirmed"):
                worker.close(timeout=0.05)
    assert send.status < 0
