"""Endpoints that are dropped with no close give back their descriptors, and nothing that relied on them breaks."""

import gc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyucp
from tests.am.routes import needs_posix
from tests.support import CONFIG, RENDEZVOUS, SIZES, TIMEOUT, descriptors, pattern, progress_until, run_idle


class Scene:
    """Two workers, of which `b` drops whatever endpoint its listener gives it."""

    def __init__(self, make_context, route):
        self.context = make_context(**CONFIG, TLS="posix" if route == "posix" else "tcp")
        self.a, self.b = self.context.create_worker(name="a"), self.context.create_worker(name="b")
        self.route, self.target = route, self.b.address
        if route == "listener":
            self.target = "127.0.0.1", self.b.listen(on_request=lambda request: request.accept()).port
        self.descriptors = descriptors()

    def connect(self, **options):
        return self.a.connect(self.target, **options)

    def idle(self):
        gc.collect()
        run_idle(self.a, self.b)

    def assert_all_released(self):
        gc.collect()
        progress_until(lambda: not self.a._engine.links.values() and not self.b._engine.links.values(), self.a, self.b)
        progress_until(lambda: descriptors() <= self.descriptors, self.a, self.b)


@pytest.fixture(params=["address", "listener", pytest.param("posix", marks=needs_posix)])
def scene(request, make_context, caplog):
    yield Scene(make_context, request.param)
    assert caplog.get_records("call") == []


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_a_send_on_an_endpoint_that_nobody_keeps_arrives(scene, size, sync):
    sends = [scene.connect().tag_send(pattern(size, tag), tag, sync=sync) for tag in range(3)]
    scene.idle()
    for tag, send in enumerate(sends):
        pyucp.wait_all([scene.b.tag_recv(buffer := bytearray(size), tag), send], TIMEOUT)
        assert buffer == pattern(size, tag)
    scene.assert_all_released()


def test_an_endpoint_that_was_never_used_is_released(scene):
    scene.connect()
    scene.assert_all_released()


@needs_posix
def test_a_loop_whose_sends_all_end_at_once_still_releases_its_endpoints(make_context):
    a, b = (make_context(TLS="posix").create_worker() for _ in range(2))
    for _ in range(200):
        a.connect(b.address).tag_send(b"x", 1).wait(TIMEOUT)
        while b.progress():
            pass
        assert len(a._engine.links.values()) < 40


def test_stream_poll_names_an_endpoint_that_was_dropped_before_the_bytes_came(scene):
    if scene.route != "listener":
        scene.b.connect(scene.a.address)
    scene.idle()
    scene.connect().stream_send(b"question").wait(TIMEOUT)
    scene.idle()
    [endpoint] = scene.b.stream_poll()
    assert endpoint.stream_recv_data() == b"question"
    endpoint.stream_send(b"answer").wait(TIMEOUT)
    del endpoint
    scene.idle()
    assert [endpoint.stream_recv_data() for endpoint in scene.a.stream_poll()] == [b"answer"]
    scene.assert_all_released()


@pytest.mark.parametrize("polled", [False, True])
def test_unread_bytes_keep_no_descriptors_once_the_peer_has_closed(scene, polled):
    if scene.route != "listener":
        scene.b.connect(scene.a.address)
    endpoint = scene.connect()
    endpoint.stream_send(b"unread")
    endpoint.flush().wait(TIMEOUT)
    if polled:  # The program has then had its one chance to read the bytes.
        assert len(scene.b.stream_poll()) == 1
    endpoint.close().wait(TIMEOUT)
    scene.assert_all_released()
    if not polled:
        [back] = scene.b.stream_poll()
        assert back.stream_recv_data() == b"unread"
        with pytest.raises(pyucp.ConnectionReset):
            back.stream_recv_data()
    scene.idle()
    assert scene.b._engine.budget.held == 0


def test_endpoints_still_pair_after_links_with_unread_bytes_have_ended(make_context):
    scene = Scene(make_context, "address")
    for _ in range(3):
        endpoint, back = scene.connect(), scene.b.connect(scene.a.address)
        endpoint.stream_send(b"abcd")
        assert back.stream_recv(bytearray(2), waitall=True).wait(TIMEOUT) == 2
        endpoint.close().wait(TIMEOUT)
        del back
        scene.assert_all_released()


def test_a_receive_on_a_dropped_endpoint_goes_on(scene):
    if scene.route == "listener":
        accept = (listener := scene.b.listen()).accept()
        scene.target = "127.0.0.1", listener.port
    receive = scene.connect().stream_recv(buffer := bytearray(4))
    scene.idle()
    far = accept.wait(TIMEOUT) if scene.route == "listener" else scene.b.connect(scene.a.address)
    pyucp.wait_all([far.stream_send(b"late"), receive], TIMEOUT)
    assert buffer == b"late"


def test_on_error_is_called_for_an_endpoint_that_nobody_else_keeps(scene):
    errors = []
    scene.connect(on_error=lambda endpoint, error: errors.append(error)).ready().wait(TIMEOUT)
    scene.idle()
    scene.b.close()
    assert isinstance(progress_until(lambda: errors, scene.a)[0], pyucp.ConnectionReset)


def test_a_reply_ep_that_a_handler_keeps_outlasts_the_senders_endpoint(scene):
    kept = []
    scene.b.set_am_handler(1, lambda message: kept.append(message.reply_ep))
    scene.connect().am_send(1, reply=True).wait(TIMEOUT)
    scene.idle()
    receive = scene.a.tag_recv(buffer := bytearray(RENDEZVOUS), 2)
    pyucp.wait_all([kept[0].tag_send(pattern(RENDEZVOUS), 2), receive], TIMEOUT)
    assert buffer == pattern(RENDEZVOUS)
    kept.clear()
    scene.assert_all_released()


@pytest.mark.parametrize("close", [False, True])
@pytest.mark.parametrize("size", SIZES)
def test_a_handler_that_answers_on_reply_ep_and_never_closes_it_leaks_nothing(scene, size, close):
    def answer(message):
        message.recv(buffer := bytearray(size)).add_done_callback(lambda _: message.reply_ep.tag_send(buffer, 1))

    scene.b.set_am_handler(1, answer)
    for seed in range(3):
        endpoint, buffer = scene.connect(), bytearray(size)
        pyucp.wait_all(
            [endpoint.am_send(1, data=pattern(size, seed), reply=True), scene.a.tag_recv(buffer, 1)], TIMEOUT
        )
        assert buffer == pattern(size, seed)
        if close:
            endpoint.close().wait(TIMEOUT)
    del endpoint
    scene.assert_all_released()


def test_a_message_that_is_kept_can_be_answered_after_its_senders_endpoint_has_gone(scene):
    scene.b.set_am_handler(1, (kept := []).append)
    scene.connect().am_send(1, reply=True).wait(TIMEOUT)
    scene.idle()
    pyucp.wait_all([kept.pop().reply_ep.tag_send(b"r", 2, sync=True), scene.a.tag_recv(bytearray(1), 2)], TIMEOUT)
    scene.assert_all_released()


def test_a_remote_key_keeps_its_endpoint_in_use(make_context):
    worker = (context := make_context(TLS="self")).create_worker()
    memory = context.mem_map(bytearray(b"data"))
    key = worker.connect(worker.address).unpack_rkey(memory.pack_rkey())
    run_idle(worker)
    assert key.view(memory.address, 4) == b"data"
    del key
    progress_until(lambda: not worker._engine.links.values(), worker)


def test_the_collector_does_not_steer_a_simulation():
    from pyucp.testing import Simulation

    with Simulation(seed=1) as simulation:
        a, b = simulation.create_worker(), simulation.create_worker()
        pyucp.wait_all([a.connect(b.address).tag_send(b"x", 1), b.tag_recv(bytearray(1), 1)])
        gc.collect()
        a.flush().wait()
        assert len(a._engine.links.values()) == 1


steps = st.tuples(
    st.sampled_from(["connect", "eager", "sync", "ask", "drop", "close", "progress", "progress", "progress"]),
    st.integers(0, 1),
    st.integers(0, 3),
)


@settings(max_examples=100)
@given(
    st.lists(steps, min_size=4, max_size=50), st.sampled_from(["tcp", "posix"] if not needs_posix.args[0] else ["tcp"])
)
def test_nothing_is_lost_or_left_however_drops_and_replies_interleave(steps, transport):
    with pyucp.Context({"TLS": transport}) as context:
        workers, endpoints, requests = (context.create_worker(), context.create_worker()), ([], []), []
        for worker, own in zip(workers, endpoints, strict=True):
            worker.set_am_handler(1, lambda message, own=own: message.reply_ep in own or own.append(message.reply_ep))
        for tag, (step, side, index) in enumerate(steps):
            worker, peer, own = workers[side], workers[1 - side], endpoints[side]
            if step == "progress":
                worker.progress()
                continue
            if step == "connect" or not own:
                own.append(worker.connect(peer.address))
                own[:] = dict.fromkeys(own)
            if step == "drop":
                del own[index % len(own)]
            elif step == "close":
                requests.append(own.pop(index % len(own)).close())
            elif step == "ask":
                requests.append(own[index % len(own)].am_send(1, reply=True))
            elif step != "connect":
                requests.append(own[index % len(own)].tag_send(b"x", tag, sync=step == "sync"))
                requests.append(peer.tag_recv(bytearray(1), tag))
        pyucp.wait_all(requests, TIMEOUT)

        def all_released():
            for own in endpoints:
                own.clear()
            return not any(worker._engine.links.values() for worker in workers)

        progress_until(all_released, *workers)


def test_dropped_endpoints_with_on_error_keep_one_link_between_them_and_every_handler_is_called_once(scene):
    heard = []
    for number in range(10):
        scene.connect(
            on_error=lambda _, error, number=number: heard.append((number, isinstance(error, pyucp.ConnectionReset)))
        ).ready().wait(TIMEOUT)
    scene.idle()
    progress_until(lambda: len(scene.a._engine.links.values()) == 1, scene.a, scene.b)
    assert heard == []
    scene.b.close()
    progress_until(lambda: heard, scene.a)
    assert sorted(heard) == [(number, True) for number in range(10)]
