"""Ctrl-C at any line of a collective's call leaves the ranks in step."""

import itertools
import signal
import sys

import numpy as np
import pytest

import pyucp
from pyucp.drivers import interrupts
from tests.cluster.test_collectives import simulate


@pytest.fixture
def pyucps_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
    interrupts.install()
    yield
    signal.signal(signal.SIGINT, previous)


def is_interrupted(call, line):
    """Call `call`, with a real SIGINT at that line of those that it runs in the collectives and messages."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith(("pyucp.cluster.collectives", "pyucp.cluster.messages")):
            return None
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
        sys.gettrace()  # Python runs a pending handler after a call of a built-in.
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.usefixtures("pyucps_handler")
@pytest.mark.parametrize("length", [1, 3000])
def test_an_interrupted_call_goes_on_and_the_next_collective_works(length):
    for line in itertools.count():
        _, (first, second) = simulate(2)
        if not is_interrupted(lambda first=first: first.allreduce(np.ones(length)), line):
            break
        theirs = second.allreduce(np.ones(length))
        assert pyucp.wait_all([first.allreduce(1), second.allreduce(2)], timeout=60) == [3, 3]
        assert set(theirs.wait(60)) == {2}
    assert line > 20


@pytest.mark.usefixtures("pyucps_handler")
def test_an_interrupted_recv_still_gives_its_request():
    for line in itertools.count():
        _, (first, second) = simulate(2)
        buffer, receives = bytearray(1), []

        def post(first=first, buffer=buffer, receives=receives):
            receives += (first.recv(buffer, 1),)

        if not is_interrupted(post, line):
            break
        pyucp.wait_all([second.send(b"x", 0), receives[0]], timeout=60)
        assert buffer == b"x"
    assert line > 3
