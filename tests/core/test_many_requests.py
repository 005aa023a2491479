"""Waiting for many requests: `as_completed`, and costs that grow no faster than the work."""

import asyncio
import random
import threading

import pytest

import pyucp
from pyucp.testing import Simulation
from tests.limits.steps import assert_linear, count_steps
from tests.support import TIMEOUT


def collect(requests, timeout, style):
    if style == "for":
        return list(pyucp.as_completed(requests, timeout))

    async def iterate():
        return [request async for request in pyucp.as_completed(requests, timeout)]

    return asyncio.run(iterate())


def receives_that_end_in_turn(workers, order):
    """A receive for each tag, spread over the workers. Each one's end sets off the message for the next in `order`."""
    endpoints = [worker.connect(worker.address) for worker in workers]
    receives = [workers[tag % len(workers)].tag_recv(bytearray(1), tag) for tag in range(len(order))]
    tags = iter(order)

    def send_next(_=None):
        if (tag := next(tags, None)) is not None:
            endpoints[tag % len(workers)].tag_send(b"x", tag)

    for receive in receives:
        receive.add_done_callback(send_next)
    workers[0]._driver.call_soon(send_next)  # so that nothing ends before the wait has begun
    return receives


@pytest.fixture(params=["one worker", "one context", "two contexts", "shared", "simulated"])
def workers(request, make_context):
    if request.param == "simulated":
        sim = Simulation(seed=1)
        return [sim.create_worker(), sim.create_worker()]
    if request.param == "two contexts":
        return [make_context().create_worker(), make_context().create_worker()]
    context, mode = make_context(), "multi" if request.param == "shared" else "single"
    return [context.create_worker(thread_mode=mode) for _ in range(1 if request.param == "one worker" else 2)]


each_style = pytest.mark.parametrize("style", ["for", "async for"])


@each_style
@pytest.mark.parametrize("timeout", [None, TIMEOUT])
def test_as_completed_gives_each_request_once_in_the_order_of_ending(workers, style, timeout):
    order = random.Random(1).sample(range(50), 50)
    canceled = workers[0].tag_recv(bytearray(1), 99)
    canceled.cancel()
    receives = receives_that_end_in_turn(workers, order)
    assert collect([*receives, canceled, *receives], timeout, style) == [canceled, *(receives[tag] for tag in order)]


@each_style
def test_as_completed_times_out_and_leaves_the_requests_pending(workers, style):
    receives = [worker.tag_recv(bytearray(1), 1) for worker in workers]
    with pytest.raises(TimeoutError, match=r"after 0.02 s, still pending: \d of \d requests\n  tag_recv of tag 0x1"):
        collect(receives, 0.02, style)
    assert not any(receive.done for receive in receives)


def test_the_timeout_of_as_completed_covers_the_whole_iteration():
    sim = Simulation()
    worker = sim.create_worker()
    promises = [pyucp.Promise(worker) for _ in range(3)]
    for second, promise in enumerate(promises, 1):
        worker._driver.call_at(second, lambda promise=promise: promise.set_result(None))
    iterator = pyucp.as_completed(promises, 2.5)
    assert [next(iterator), next(iterator)] == promises[:2]
    with pytest.raises(TimeoutError, match="1 of 3 requests"):
        next(iterator)
    assert sim.now == 2.5


@each_style
def test_as_completed_checks_its_arguments_at_the_call(pair, style):
    assert collect([], 0, style) == []
    with pytest.raises(TypeError, match="only requests can be waited for, not int"):
        pyucp.as_completed([1])
    with pytest.raises(pyucp.InvalidParam, match="timeout"):
        pyucp.as_completed([], -1)
    with pytest.raises(pyucp.InvalidParam, match="simulat"):
        collect([pyucp.Promise(pair[0]), pyucp.Promise(Simulation().create_worker())], None, style)


@each_style
def test_as_completed_wakes_when_another_thread_ends_a_request(make_context, style):
    worker = make_context().create_worker(thread_mode="multi")
    receive = worker.tag_recv(bytearray(1), 1)
    thread = threading.Timer(0.05, receive.cancel)
    thread.start()
    assert collect([receive], None, style) == [receive]
    thread.join()


def test_cancelling_an_async_for_cancels_no_request(pair):
    a, b = pair
    receive = b.tag_recv(bytearray(1), 1)

    async def main():
        iterator = pyucp.as_completed([receive])
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(iterator), 0.01)
        a.connect(b.address).tag_send(b"x", 1)
        return await asyncio.wait_for(anext(iterator), TIMEOUT)

    assert asyncio.run(main()).result().length == 1


def test_a_wait_that_has_ended_leaves_nothing_on_its_requests(pair):
    receives = [pair[0].tag_recv(bytearray(1), tag) for tag in range(100)]
    pyucp.as_completed(receives)
    keep_busy(pair[0], 100, lambda: None)
    with pytest.raises(TimeoutError, match="100 of 100 requests"):
        pyucp.wait_any(receives, 0.05)
    assert not any(receive._callbacks for receive in receives)


def keep_busy(worker, rounds, then, each=lambda: None):
    """Give the worker something to do in each of so many rounds of progress."""

    def step():
        each()
        keep_busy(worker, rounds - 1, then, each)

    worker._driver.call_soon(step if rounds else then)


def test_as_completed_is_linear(make_context):
    def cost(count):
        receives = receives_that_end_in_turn([make_context().create_worker()], range(count)[::-1])
        return count_steps(lambda: list(pyucp.as_completed(receives, TIMEOUT)))

    assert_linear(cost)


def test_a_long_wait_any_looks_at_each_request_only_a_few_times(pair):
    class Watched(pyucp.Promise):
        looks = 0

        def __getattribute__(self, name):
            Watched.looks += name == "done"
            return super().__getattribute__(name)

    promises = [Watched(pair[0]) for _ in range(100)]
    keep_busy(pair[0], 1000, lambda: promises[70].set_result(None))
    assert pyucp.wait_any(promises, TIMEOUT) is promises[70]
    assert Watched.looks < 50 * len(promises)


@pytest.mark.parametrize("fails", [False, True])
def test_wait_all_is_linear_while_other_requests_fail(make_context, fails):
    def cost(count):
        worker = make_context().create_worker()
        promises = [pyucp.Promise(worker) for _ in range(count)]

        def end():
            for promise in [] if fails else promises:
                promise.set_result(1)
            promises[-1].set_error(pyucp.Rejected("no"))

        def wait():
            try:
                outcome = sum(pyucp.wait_all(promises, TIMEOUT))
            except pyucp.Rejected:
                outcome = None
            assert outcome == (None if fails else count)

        keep_busy(worker, count, end, lambda: worker.tag_recv(bytearray(1), 1).cancel())
        return count_steps(wait)

    assert_linear(cost)


def timeout_text(request):
    with pytest.raises(TimeoutError) as caught:
        request.wait(0)
    return str(caught.value)


def test_a_timeout_costs_the_same_beside_any_number_of_messages_and_matches(make_context, tmp_path):
    def cost(count):
        worker = make_context(TLS="self", TRACE=str(tmp_path / str(count))).create_worker()
        endpoint = worker.connect(worker.address)
        pyucp.wait_all([*(endpoint.tag_send(b"x", 1) for _ in range(2 * count)), endpoint.flush()], TIMEOUT)
        pyucp.wait_all([worker.tag_recv(bytearray(1), 1) for _ in range(count)], TIMEOUT)
        stop = worker.tag_recv(bytearray(1), 2)
        return min(count_steps(lambda: timeout_text(stop)) for _ in range(3))

    assert cost(800) == cost(100)


def test_a_timeout_finds_a_near_miss_at_either_end_of_a_deep_queue_and_explain_finds_any(pair):
    a, b = pair
    endpoint, far = a.connect(b.address), [0xFFFF0000] * 100
    pyucp.wait_all([*(endpoint.tag_send(b"x", tag) for tag in [3, *far, 0x11, *far, 5]), endpoint.flush()], TIMEOUT)
    receive = b.tag_recv(bytearray(1), 1)
    brief, full = timeout_text(receive), receive.explain()
    assert "of 203 queued the nearest among the 64 oldest and newest" in brief
    assert [f"differs in bit {bit}" in brief for bit in (1, 4, 2)] == [True, False, True]
    assert [f"differs in bit {bit}" in full for bit in (1, 4, 2)] == [True, True, True]


def test_a_timeout_does_not_search_a_deep_queue_of_sends(make_context):
    silent = make_context().create_worker()
    endpoint = make_context().create_worker().connect(silent.address)
    sends = [endpoint.tag_send(b"x", 1, sync=True) for _ in range(1000)]  # Each waits for wireup.
    assert "its endpoint has 1000 operations queued, waiting for" in timeout_text(sends[500])
    assert "0 bytes sent; waiting for" in timeout_text(sends[-1])
    assert "0 bytes sent; waiting for" in sends[500].explain()
