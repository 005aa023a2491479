"""Ten times the work takes ten times the steps and the memory. Steps are counted, since times would flake."""

import cProfile
import os
import pstats
import random
import time
import tracemalloc

import numpy as np
import psutil
import pytest

import pyucp
from tests.am.routes import connect, join, needs_posix
from tests.limits.usage import assert_no_leak, usage
from tests.support import CONFIG, SIZES, TIMEOUT, pattern, run_idle

ROUTES = ["address", "listener", pytest.param("posix", marks=needs_posix)]


def unexpected_in_reverse(ends, count):
    pyucp.wait_all([*(ends.near.tag_send(b"x", tag) for tag in range(count)), ends.near.flush()], TIMEOUT)
    return [ends.b.tag_recv(bytearray(1), tag) for tag in reversed(range(count))]


def posted_in_reverse(ends, count):
    receives = [ends.b.tag_recv(bytearray(1), tag, 2**32 - 1) for tag in reversed(range(count))]
    return receives + [ends.near.tag_send(b"x", tag, sync=True) for tag in range(count)]


def rendezvous(ends, count):
    kept = ends.inbox()
    sends = [ends.near.am_send(1, data=b"x", protocol="rndv") for _ in range(count)]
    ends.near.flush().wait(TIMEOUT)
    return sends + [message.recv(bytearray(1)) for message in reversed(kept)]


def stream_pieces(ends, count):
    pyucp.wait_all([*(ends.near.stream_send(b"xy") for _ in range(count)), ends.near.flush()], TIMEOUT)
    return [ends.far.stream_recv(bytearray(1)) for _ in range(2 * count)]


def stream_receives_canceled(ends, count):
    receives = [ends.far.stream_recv(bytearray(1)) for _ in range(count)]
    random.Random(0).shuffle(receives)
    assert all(receive.cancel() for receive in receives)
    return []


def accesses_and_flushes(ends, count):
    memory, key = ends.region(bytearray(8))
    return [each for _ in range(count) for each in (ends.near.atomic("add", 1, memory.address, key), ends.near.flush())]


def endpoints(ends, count):
    many = [ends.a.connect(ends.b.address) for _ in range(count // 10)]
    receives = [ends.b.tag_recv(bytearray(1), 1) for _ in many]
    pyucp.wait_all([*receives, *(endpoint.tag_send(b"x", 1, sync=True) for endpoint in many)], TIMEOUT)
    return [endpoint.close() for endpoint in many]


WORK = [
    unexpected_in_reverse,
    posted_in_reverse,
    rendezvous,
    stream_pieces,
    stream_receives_canceled,
    accesses_and_flushes,
    endpoints,
]


@pytest.mark.parametrize("route", ["address", ROUTES[2]])
@pytest.mark.parametrize("work", WORK)
def test_calls_and_memory_are_linear(make_context, work, route):
    def cost(count):
        ends = connect(make_context, route, SPIN_TIME="0s")
        pyucp.wait_all(work(ends, 10), TIMEOUT)
        tracemalloc.start()
        try:
            with cProfile.Profile() as profile:
                pyucp.wait_all(work(ends, count), TIMEOUT)
            return pstats.Stats(profile).total_calls, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (few_calls, little), (many_calls, much) = cost(50), cost(500)
    assert many_calls < 15 * few_calls
    assert much < 15 * little


@pytest.mark.slow
@pytest.mark.parametrize("route", ["address", ROUTES[2]])
@pytest.mark.parametrize("work", WORK)
def test_cpu_time_is_nowhere_near_quadratic(make_context, work, route):
    """A count of calls would miss a scan inside one call."""

    def cost(count):
        ends, started = connect(make_context, route, SPIN_TIME="0s"), time.process_time()
        pyucp.wait_all(work(ends, count // 10 if work is endpoints else count), 10 * TIMEOUT)
        return time.process_time() - started

    assert cost(20_000) < 40 * cost(2000)


def mixed_round(context, a, b, route, draw):
    ends, data = join(context, a, b, route), pattern(draw.choice(SIZES), draw.random())
    (memory, key), kept, buffers = ends.region(len(data)), ends.inbox(), [bytearray(len(data)) for _ in range(4)]
    near = ends.near
    requests = [near.tag_send(data, 1, sync=draw.random() < 0.5), near.stream_send(data), near.am_send(1, b"h", data)]
    pyucp.wait_all([near.put(data, memory.address, key), near.flush()], TIMEOUT)
    requests += [b.tag_recv(buffers[0], 1), ends.far.stream_recv(buffers[1], waitall=True), kept[0].recv(buffers[2])]
    pyucp.wait_all([*requests, near.get(buffers[3], memory.address, key)], TIMEOUT)
    assert buffers == [data] * 4
    near.atomic("add", 1, memory.address, key).wait(TIMEOUT)
    assert b.tag_recv(buffers[0], draw.getrandbits(64), draw.getrandbits(64)).cancel()
    force = draw.random() < 0.3
    pyucp.wait_all([near.close(force=force), ends.far.close(force=force)], TIMEOUT)
    b.set_am_handler(1, None)
    memory.unmap()


@pytest.mark.slow
@needs_posix
@pytest.mark.timeout(0)  # each wait in it has a limit
def test_a_mixed_soak_leaks_nothing(make_context):
    """For SOAK_SECONDS, asleep nine tenths of the time."""
    seconds, draw, places = float(os.environ.get("SOAK_SECONDS", 600)), random.Random(0), []
    for route, transports in ("address", "tcp"), ("listener", "tcp"), ("posix", "all"):
        context = make_context(**CONFIG, TLS=transports)
        places.append((context, context.create_worker(), context.create_worker(), route))

    def soak(duration):
        deadline, rounds = time.monotonic() + duration, 0
        while (started := time.monotonic()) < deadline or rounds < 60:
            mixed_round(*draw.choice(places), draw)
            rounds += 1
            time.sleep(9 * (time.monotonic() - started) * (started < deadline))
        for _, a, b, _ in places:
            run_idle(a, b)
        return usage(), psutil.Process().memory_info().rss

    (before, resident), (after, later) = soak(0.1 * seconds), soak(0.9 * seconds)
    assert_no_leak(before, after, objects=1000)
    assert later - resident < 32 * 2**20


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_message_of_over_4_gib_arrives_with_no_second_copy(make_context):
    """One test, so that no two of its cases run at once. The source's pages are untouched but for some marks."""
    size, marks = 2**32 + 4097, slice(None, None, 2**27 + 4099)
    if psutil.virtual_memory().available < 1.5 * size:
        pytest.skip("it needs 6 GiB of free memory")
    source, target = np.zeros(size, np.uint8), np.ones(size, np.uint8)
    source[marks], source[-1] = range(2, 2 + len(source[marks])), 99
    peak = psutil.Process().memory_info().rss + size // 4
    for transports, threshold, by_tag in ("tcp", "inf", True), ("tcp", "1m", False), ("all", "1m", True):
        ends, target[:] = connect(make_context, "address", TLS=transports, RNDV_THRESH=threshold), 1
        if by_tag:
            requests = [ends.b.tag_recv(target, 1), ends.near.tag_send(source, 1)]
        else:
            kept, sent = ends.inbox(), ends.near.am_send(1, data=source)
            requests = [ends.until(kept.copy)[0].recv(target), sent]
        ends.until(lambda: target[0] != 1)
        assert psutil.Process().memory_info().rss < peak
        received, _ = pyucp.wait_all(requests, 10 * TIMEOUT)
        assert (received.length if by_tag else received) == size
        assert (list(target[marks]), target[-1]) == (list(source[marks]), 99)
        assert np.count_nonzero(target) == len(source[marks]) + 1
        assert psutil.Process().memory_info().rss < peak
