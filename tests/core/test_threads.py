"""Workers that threads share, and workers that pass from one thread to another."""

import select
import selectors
import sys
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import pytest

import pyucp
from tests.support import CONFIG, SIZES, TIMEOUT, TRANSPORTS, pattern, progress_until, run_idle

GRACE = 0.05  # seconds in which a call that should be blocked could show that it is not


@pytest.fixture
def pool():
    """Threads that are switched as often as can be."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(16) as executor:
        yield executor
    sys.setswitchinterval(interval)


def shared(make_context, transport="tcp"):
    """A sender, a receiver and an endpoint. Over tcp each has a context, so that no wait runs both."""
    a = make_context(**CONFIG, TLS=transport).create_worker(thread_mode="multi")
    b = a if transport == "self" else make_context(**CONFIG).create_worker(thread_mode="multi")
    return a, b, a.connect(b.address)


def until(condition):
    """Wait for other threads to bring a condition about, and make no progress meanwhile."""
    deadline = time.monotonic() + TIMEOUT / 2
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def until_asleep(worker, threads=1):
    """A thread joins the driver's watchers as it goes to sleep, after its last look for work."""
    until(lambda: len(worker._driver.watchers) == threads)


def promptly(future):
    """Its result, well before the timeout of its own wait would have made up for a lost wake-up."""
    return future.result(TIMEOUT / 2)


def test_rule_13_the_mode_asked_for_is_granted_and_single_mode_is_untouched(make_context):
    context = make_context()
    multi, single = context.create_worker(thread_mode="multi"), context.create_worker()
    assert (multi.thread_mode, single.thread_mode) == ("multi", "single")
    assert isinstance(multi, pyucp.Worker)
    assert (type(single), type(single.connect(multi.address))) == (pyucp.Worker, pyucp.Endpoint)
    with pytest.raises(pyucp.InvalidParam):
        context.create_worker(thread_mode="many")


@pytest.mark.parametrize("transport", [*TRANSPORTS, "tcp without epoll"])
def test_many_threads_send_and_receive_at_once(make_context, pool, monkeypatch, transport):
    if transport.endswith("epoll"):
        monkeypatch.delattr(select, "epoll", raising=False)
        monkeypatch.setattr(selectors, "DefaultSelector", selectors.SelectSelector)
    _, b, endpoint = shared(make_context, transport.split()[0])
    sizes = [*SIZES, *range(60)]

    def send(tag):
        for size in sizes:
            endpoint.tag_send(pattern(size, tag), tag, sync=size % 2 == 1).wait(TIMEOUT)

    def receive(tag):
        for size in sizes:
            buffer = bytearray(size)
            assert pyucp.wait_all([b.tag_recv(buffer, tag)], TIMEOUT) == [pyucp.TagInfo(tag, size)]
            assert buffer == pattern(size, tag)

    for future in [pool.submit(job, tag) for tag in range(4) for job in (send, receive)]:
        promptly(future)


def test_each_message_is_taken_once_by_threads_that_probe_cancel_and_add_callbacks(make_context, pool):
    _, b, endpoint = shared(make_context)
    count, taken, deadline = 400, [], time.monotonic() + TIMEOUT

    def take(probing):
        while len(taken) < count and time.monotonic() < deadline:
            b.progress()
            message = b.tag_probe(0, 0, remove=True) if probing else None
            request = message.recv(bytearray(1)) if message else b.tag_recv(bytearray(1), 0, 0)
            request.add_done_callback(lambda done: done.status < 0 or taken.append(done.result().sender_tag))
            request.cancel()

    takers = [pool.submit(take, index % 2) for index in range(4)]
    pyucp.wait_all([endpoint.tag_send(b"x", tag) for tag in range(count)], TIMEOUT)
    for taker in takers:
        taker.result()
    assert sorted(taken) == list(range(count))


def test_all_that_a_shared_worker_makes_waits_for_a_callback_in_another_thread(make_context, pool):
    context, knocks, active = make_context(TLS="self,tcp"), [], []
    worker = context.create_worker(thread_mode="multi")
    listener, deciding = worker.listen(), worker.listen(on_request=knocks.append)
    worker.set_am_handler(1, active.append)
    worker.connect(("127.0.0.1", deciding.port))
    worker.connect(("127.0.0.1", listener.port)).am_send(1, reply=True)
    accepted, endpoint = listener.accept().wait(TIMEOUT), worker.connect(worker.address)
    endpoint.tag_send(b"x", 1)
    progress_until(lambda: knocks and active and worker.tag_probe(1), worker)
    assert active[0].reply_ep is accepted
    message, promise = worker.tag_probe(1, remove=True), pyucp.Promise(worker)
    listed, trigger = worker.tag_recv(bytearray(1), 2), worker.tag_recv(bytearray(1), 3)
    calls = [endpoint.flush, lambda: message.recv(bytearray(1)), lambda: promise.set_result(1), listed.cancel]
    calls += [accepted.flush, listener.close, knocks[0].reject, active[0].decline, context.mem_map(8).unmap]
    futures, early = [], []

    def hold(_):
        futures.extend(pool.submit(call) for call in calls)
        pool.submit(worker.signal).result(TIMEOUT)  # which alone does not wait
        until(lambda: all(future.running() or future.done() for future in futures))
        wait(futures, GRACE, FIRST_COMPLETED)
        early.append([future.done() for future in futures])

    trigger.add_done_callback(hold)
    trigger.cancel()
    assert early == [[False] * len(calls)]
    for future in futures:
        promptly(future)


def test_threads_mix_active_messages_streams_and_atomics(make_context, pool):
    context, answers = make_context(), []
    a, b = (context.create_worker(thread_mode="multi") for _ in "ab")
    memory, endpoint, back = context.mem_map(8), a.connect(b.address), b.connect(a.address)
    rkey = endpoint.unpack_rkey(memory.pack_rkey())
    b.set_am_handler(1, lambda message: message.reply_ep.tag_send(message.data, message.header[0]))

    def work(tag):
        for turn in range(50):
            echo = bytearray(1)
            endpoint.am_send(1, bytes([tag]), bytes([turn]), reply=True)
            a.tag_recv(echo, tag).wait(TIMEOUT)
            assert echo[0] == turn
            endpoint.stream_send(b"12345678")
            assert back.stream_recv(bytearray(8), waitall=True).wait(TIMEOUT) == 8
            answers.append(endpoint.atomic("add", 1, memory.address, rkey).wait(TIMEOUT))

    for future in [pool.submit(work, tag) for tag in range(4)]:
        promptly(future)
    assert sorted(answers) == list(range(200))


@pytest.mark.parametrize("how", ["send", "cancel", "close"])
def test_sleepers_wake_when_another_thread_ends_their_request(make_context, pool, how):
    worker, _, endpoint = shared(make_context, "self")  # no descriptor stirs
    request = worker.tag_recv(bytearray(1), 1)
    sleepers = [pool.submit(pyucp.wait_any, [request], TIMEOUT) for _ in range(3)]
    until_asleep(worker, 3)
    {"send": lambda: endpoint.tag_send(b"x", 1), "cancel": request.cancel, "close": worker.close}[how]()
    assert [promptly(sleeper) for sleeper in sleepers] == [request] * 3


def test_a_sleeper_does_the_work_that_another_thread_leaves(make_context, pool):
    a, b, endpoint = shared(make_context)
    run_idle(a, b)
    stop = pyucp.Promise(a)
    sleeper = pool.submit(stop.wait, TIMEOUT)
    until_asleep(a)
    for _ in range(20):
        endpoint.tag_send(b"x", 1)  # all but the first are held for a round
    pyucp.wait_all([b.tag_recv(bytearray(1), 1) for _ in range(20)], TIMEOUT / 2)
    stop.set_result("stopped")
    assert promptly(sleeper) == "stopped"


@pytest.mark.parametrize("sleep", ["wait", "descriptor"])
def test_a_loop_of_ones_own_misses_nothing_that_another_thread_finishes(make_context, pool, sleep):
    worker, _, endpoint = shared(make_context, "self")
    posted = threading.Semaphore(0)

    def loop():
        for _ in range(300):
            request = worker.tag_recv(bytearray(1), 1)
            posted.release()
            while not request.done:
                if worker.progress():
                    continue
                if sleep == "wait":
                    worker.wait(TIMEOUT)
                elif worker.arm():
                    select.select([worker], [], [], TIMEOUT)

    future = pool.submit(loop)
    for _ in range(300):
        assert posted.acquire(timeout=TIMEOUT / 2)
        endpoint.tag_send(b"x", 1)
    promptly(future)


def test_idle_threads_sleep(make_context, pool):
    worker = make_context().create_worker(thread_mode="multi")
    rounds = []
    worker._driver.add_poller(lambda: rounds.append(1) or 0, lambda: True)
    stop = pyucp.Promise(worker)
    sleepers = [pool.submit(stop.wait, TIMEOUT) for _ in range(8)]
    deadline = time.monotonic() + TIMEOUT / 2
    while rounds or len(worker._driver.watchers) < 8:
        assert time.monotonic() < deadline, "the threads keep waking each other"
        rounds.clear()
        time.sleep(0.1)
    stop.set_result(1)
    assert [promptly(sleeper) for sleeper in sleepers] == [1] * 8


@pytest.mark.parametrize("attempt", range(5))
def test_threads_close_while_others_are_busy(make_context, pool, attempt):
    context = make_context()
    a, b = (context.create_worker(thread_mode="multi") for _ in "ab")
    endpoint = a.connect(b.address)

    def talk(tag):
        while True:
            pyucp.wait_all([b.tag_recv(bytearray(8), tag), endpoint.tag_send(b"x", tag)], TIMEOUT)

    talkers = [pool.submit(talk, tag) for tag in range(3)]
    time.sleep(0.005 * attempt)
    for closer in [pool.submit(close) for close in (context.close, b.close, a.close, context.close)]:
        promptly(closer)
    for talker in talkers:
        with pytest.raises(pyucp.UcpError):
            promptly(talker)


def test_a_wait_on_a_single_worker_runs_a_shared_sibling(make_context):
    context = make_context()
    single, multi = context.create_worker(), context.create_worker(thread_mode="multi")
    received = multi.tag_recv(bytearray(1), 1)
    single.connect(multi.address).tag_send(b"x", 1, sync=True).wait(TIMEOUT)
    assert received.done


def test_a_worker_that_is_handed_over_is_never_run_by_two_threads(pair, pool):
    a, b = pair
    threads, inside, in_round = [], [], threading.Event()

    def slow_round():
        inside.append(True)
        in_round.set()
        time.sleep(GRACE)
        inside.clear()

    def take_over():
        assert in_round.wait(TIMEOUT)  # of the main thread's wait on the sibling
        request = b.tag_recv(bytearray(1), 2)
        assert not inside
        b._driver.add_poller(lambda: threads.append(threading.get_ident()) or 0, lambda: True)
        b.connect(a.address).tag_send(b"x", 1, sync=True).wait(TIMEOUT)
        request.cancel()
        return threading.get_ident()

    b._driver.call_soon(slow_round)
    future = pool.submit(take_over)
    a.tag_recv(bytearray(1), 1).wait(TIMEOUT)
    while not future.done():
        a.wait(0.01), a.progress()
    assert set(threads) == {future.result()}
