"""Connecting and closing, again and again, leaves nothing behind."""

import pytest

import pyucp
from tests.am.routes import connect, join, needs_posix
from tests.limits.usage import assert_no_leak, usage
from tests.support import CONFIG, MULTI, RENDEZVOUS, TIMEOUT, assert_reaches, pattern, run_idle

every_route = pytest.mark.parametrize("route", ["address", "listener", pytest.param("posix", marks=needs_posix)])
by_address = pytest.mark.parametrize("route", ["address", pytest.param("posix", marks=needs_posix)])


def both_sides_close(context, a, b, route):
    ends = join(context, a, b, route)
    pyucp.wait_all([ends.near.stream_send(b"x"), ends.far.stream_recv(bytearray(1))], TIMEOUT)
    assert_reaches(ends.far, a, 8)
    pyucp.wait_all([ends.near.close(), ends.far.close()], TIMEOUT)


def one_after_the_other(context, a, b, route):
    ends = join(context, a, b, route)
    assert_reaches(ends.near, b, 8)
    ends.near.close().wait(TIMEOUT)
    ends.far.close(force=True)


def by_force(context, a, b, route):
    ends = join(context, a, b, route)
    assert_reaches(ends.near, b, 8)
    ends.near.close(force=True)
    ends.far.close(force=True)


def with_nothing_sent(context, a, b, route):
    ends = join(context, a, b, route)
    pyucp.wait_all([ends.near.close(), ends.far.close()], TIMEOUT)


def eager_only(context, a, b, route):
    near = a.connect(b.address)
    pyucp.wait_all([near.tag_send(b"x", 1), b.tag_recv(bytearray(1), 1), near.close()], TIMEOUT)


def the_peer_makes_no_endpoint(context, a, b, route):
    near = a.connect(b.address)
    assert_reaches(near, b, 8)
    near.close().wait(TIMEOUT)


def before_a_rendezvous_is_matched(context, a, b, route):
    near = a.connect(b.address)
    sent = near.am_send(1, data=b"late", protocol="rndv")
    b.set_am_handler(1, (kept := []).append)
    near.close().wait(TIMEOUT)
    pyucp.wait_all([kept[0].recv(bytearray(4)), sent], TIMEOUT)


def a_reply_after_the_close(context, a, b, route):
    near = a.connect(b.address)
    b.set_am_handler(1, (kept := []).append)
    near.am_send(1, reply=True)
    near.close().wait(TIMEOUT)
    far = kept[0].reply_ep
    pyucp.wait_all([far.tag_send(b"r", 2), a.tag_recv(bytearray(1), 2), far.close()], TIMEOUT)


def a_stream_to_an_endpoint_that_has_gone(context, a, b, route):
    a.connect(b.address).close().wait(TIMEOUT)
    far = b.connect(a.address)
    pyucp.wait_all([far.stream_send(b"for nobody"), far.close()], TIMEOUT)


def new_workers(context, a, b, route):
    with context.create_worker() as visitor:
        ends = join(context, visitor, b, route)
        assert_reaches(ends.near, b, 8)
    ends.far.close(force=True)


def repeat(make_context, route, cycle, count):
    context = make_context(**CONFIG, TLS="posix" if route == "posix" else "tcp")
    a, b = context.create_worker(), context.create_worker()

    def usage_after(cycles):
        for _ in range(cycles):
            cycle(context, a, b, route)
        run_idle(a, b)
        return usage()

    before = usage_after(10)
    # For each worker that it has ever met, a worker may keep two counts, by which their endpoints pair up.
    assert_no_leak(before, usage_after(count), objects=150 + count * (8 if cycle is new_workers else 0.5))


counts = pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.slow)])


@counts
@every_route
@pytest.mark.parametrize("cycle", [both_sides_close, one_after_the_other, by_force, with_nothing_sent, new_workers])
def test_cycles_leak_nothing(make_context, route, cycle, count):
    repeat(make_context, route, cycle, count)


@counts
@by_address
@pytest.mark.parametrize(
    "cycle",
    [
        eager_only,
        the_peer_makes_no_endpoint,
        before_a_rendezvous_is_matched,
        a_reply_after_the_close,
        a_stream_to_an_endpoint_that_has_gone,
    ],
)
def test_cycles_with_an_endpoint_on_one_side_leak_nothing(make_context, route, cycle, count):
    repeat(make_context, route, cycle, count)


@by_address
@pytest.mark.parametrize("force", [False, True])
def test_a_link_lasts_while_the_peer_has_its_endpoint(make_context, route, force):
    ends = connect(make_context, route)
    assert_reaches(ends.near, ends.b)
    ends.near.close(force=force).wait(TIMEOUT)
    ends.idle()
    assert_reaches(ends.far, ends.a, RENDEZVOUS)
    assert ends.far_errors == []


@by_address
def test_a_peer_that_connects_only_after_the_close_is_served(make_context, route):
    context = make_context(**CONFIG, TLS="posix" if route == "posix" else "tcp")
    a, b = context.create_worker(), context.create_worker()
    for rounds in range(6):  # so that the close has got to each of its steps
        the_peer_makes_no_endpoint(context, a, b, route)
        for worker in [b, a, b, a, b][:rounds]:
            worker.progress()
        assert_reaches(b.connect(a.address), a)


@by_address
def test_stream_bytes_wait_for_an_endpoint_that_is_made_after_the_close(make_context, route):
    context = make_context(**CONFIG, TLS="posix" if route == "posix" else "tcp")
    a, b = context.create_worker(), context.create_worker()
    near = a.connect(b.address)
    pyucp.wait_all([near.stream_send(pattern(MULTI)), near.close()], TIMEOUT)
    run_idle(a, b)
    far = b.connect(a.address)
    far.stream_recv(buffer := bytearray(MULTI), waitall=True).wait(TIMEOUT)
    assert buffer == pattern(MULTI)
    assert_reaches(far, a)
