"""Field case 7 for active messages, streams and RMA: after an exception at any moment, nothing is wrong or hangs."""

import itertools
import sys

import pytest

import pyucp
from pyucp import Status
from tests.am.routes import connect, needs_posix
from tests.field.test_interruptions import SETTINGS, Struck, strike_at_step
from tests.support import TIMEOUT, assert_reaches, pattern

SIZES = [8, 30_000, 50_000]


def active_messages(ends, requests, outcomes):
    def handler(message):
        buffer = bytearray(message.length)
        requests.append(received := message.recv(buffer))
        outcomes.append((received, buffer, pattern(message.length)))

    ends.b.set_am_handler(1, handler)
    for size in SIZES:
        requests.append(ends.near.am_send(1, b"head", pattern(size), reply=size > 8))


def streams(ends, requests, outcomes):
    data, start = pattern(sum(SIZES) + 8), 0
    for size in [8, *SIZES[::-1]]:
        buffer = bytearray(size)
        requests.append(received := ends.far.stream_recv(buffer, waitall=True))
        outcomes.append((received, buffer, data[start : start + size]))
        start += size
    for piece in data[:8], data[8:20_000], data[20_000:]:
        requests.append(ends.near.stream_send(piece))


def remote_memory(ends, requests, outcomes):
    for argument in bytearray(50_008), 50_008:
        (memory, rkey), buffer = ends.region(argument), bytearray(50_000)
        requests.append(ends.near.put(pattern(50_000), memory.address + 8, rkey))
        requests.append(ends.near.atomic("add", 1, memory.address, rkey))
        ends.a.fence()
        requests.append(got := ends.near.get(buffer, memory.address + 8, rkey))
        outcomes.append((got, buffer, pattern(50_000)))
        ends.a.fence()
        requests.append(ends.near.put(b"later", memory.address + 8, rkey))


def run(ends, family, requests, outcomes):
    family(ends, requests, outcomes)
    ends.near.flush().wait(TIMEOUT)
    pyucp.wait_all(requests, TIMEOUT)
    pyucp.wait_all(requests, TIMEOUT)  # and those that handlers have added


def check(ends, requests, outcomes):
    ends.idle()
    requests.append(ends.near.flush())
    ends.idle()
    for request in requests:
        # Only a stream receive may be left, for bytes that the program never came to send.
        assert request.done or (request in ends.b.pending_requests() and "stream_recv" in request.explain())
    for request, buffer, expected in outcomes:
        assert request.status is not Status.OK or buffer == expected
    assert_reaches(ends.a.connect(ends.b.address), ends.b, 50_000)


@pytest.mark.parametrize("stride", [37, pytest.param(3, marks=[pytest.mark.slow, pytest.mark.timeout(900)])])
@pytest.mark.parametrize("route", ["address", "self", pytest.param("posix", marks=needs_posix)])
@pytest.mark.parametrize("family", [active_messages, streams, remote_memory])
def test_an_exception_at_any_step(make_context, family, route, stride):
    for step in itertools.count(0, stride):
        ends, requests, outcomes = connect(make_context, route, **SETTINGS), [], []
        with ends.context:
            run(ends, family, [], [])  # builds the protocol tables, which would be most of the steps
            try:
                strike_at_step(step)
                run(ends, family, requests, outcomes)
                sys.setprofile(None)
                assert step > 200
                return
            except Struck:
                pass
            finally:
                sys.setprofile(None)
            check(ends, requests, outcomes)
