"""Field cases 7, 8 and 12: Ctrl-C, an idle server, and two sends that wait for each other."""

import re
import signal
import sys
import time

import pytest

import pyucp
from tests.field import programs
from tests.support import CONFIG, RENDEZVOUS, SIZES, TIMEOUT, Child, connected, pattern, run_idle

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@posix_only
@pytest.mark.parametrize("size", SIZES)
def test_field_case_7_ctrl_c_ends_any_wait_and_the_program_can_wait_again(make_context, tls, size):
    worker, echo = make_context(**CONFIG, TLS=tls).create_worker(), bytearray(size)
    with Child(programs.wait_through_ctrl_c, size, tls == "tcp", env={"UCX_TLS": tls}) as child:
        address = child.meet(worker)

        def interrupt():
            assert child.hear() == "waiting"
            child.wait_until_asleep()
            child.process.send_signal(signal.SIGINT)
            assert child.hear() == "interrupted"

        releases = {
            "connect": lambda: None,
            "receive": lambda: worker.connect(address).tag_send(pattern(size), 1),
            "send": lambda: worker.tag_recv(echo, 2),
            "flush": lambda: None,
            "close": lambda: None,
        }
        if tls != "tcp":
            del releases["connect"]
        for name, release in releases.items():
            interrupt()
            release()
            assert child.hear(worker) == "done", name
            child.say()
        interrupt()  # This is in the worker's close.
        assert child.hear(worker) == "done"
        child.finish()
    run_idle(worker)
    assert echo == pattern(size)
    assert [info.sender_tag for info in worker.unexpected_messages()][:2] == [3, 4]


def test_field_case_7_no_signal_handler_is_installed():
    with Child(programs.report_signal_handlers) as child:
        assert child.hear() == [signal.SIGINT]
        assert child.hear() == [True, -1]


@pytest.mark.parametrize("worker_count", [1, 3])
def test_field_case_8_an_idle_wait_uses_under_two_percent_of_a_core(make_context, tls, worker_count):
    worker = make_context(TLS=tls).create_worker()
    with Child(programs.wait_idly, worker_count, env={"UCX_TLS": None}) as child:
        endpoint = worker.connect(child.meet(worker))
        worker.tag_recv(bytearray(), 0).wait(TIMEOUT)
        assert child.hear(worker) == "waiting"
        time.sleep(0.7)
        endpoint.tag_send(b"x", 1)
        assert child.hear(worker) < 0.02
        child.finish(worker)


@pytest.mark.parametrize(
    ("threshold", "size", "complaint"),
    [
        (None, 1024, None),
        (None, 2**22, r"4194304 bytes.*rendezvous.*post a matching receive.* \d+ bytes up.*the default"),
        ("0", 8, r"8 bytes.*rendezvous.* 0 bytes up.*UCX_RNDV_THRESH=0, from the environment"),
        ("inf", RENDEZVOUS, None),
    ],
)
def test_field_case_12_two_sends_that_wait_for_each_other_say_why(threshold, size, complaint):
    arguments, env = (programs.send_then_receive, size, 0.3 if complaint else TIMEOUT), {"UCX_RNDV_THRESH": threshold}
    with Child(*arguments, env=env) as first, Child(*arguments, env=env) as second:
        addresses = first.hear(), second.hear()
        first.say(addresses[1])
        second.say(addresses[0])
        for heard in (first.hear(), second.hear()):
            assert re.search(complaint, heard) if complaint else heard is None
        first.say()
        second.say()
        assert (first.hear(), second.hear()) == (True, True)
        first.finish()
        second.finish()


def test_field_case_12_the_protocol_that_is_announced_is_the_one_used(make_context):
    a, b, endpoint = connected(make_context, RNDV_THRESH="auto")
    threshold = int(re.search(r"(\d+)\.\.\w+ +tag/rndv", endpoint.explain())[1])
    below, at = endpoint.tag_send(bytes(threshold - 1), 1), endpoint.tag_send(bytes(threshold), 1)
    endpoint.flush().wait(TIMEOUT)
    run_idle(a, b)
    assert below.status is pyucp.Status.OK
    with pytest.raises(TimeoutError, match=f"from {threshold} bytes up"):
        at.wait(0)
