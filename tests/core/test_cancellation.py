"""A task that is cancelled, as by a timeout, never costs the message that its receive had matched."""

import asyncio
import gc

import numpy as np
import pytest

import pyucp
from tests.am.routes import needs_posix
from tests.support import TIMEOUT, awaiting, pattern, progress_until

pytestmark = pytest.mark.parametrize("as_task", [True, False], ids=["as-task", "awaited"])

LARGE = 12 * 2**20  # This is more than the kernel's buffers take while the receiver does not read.


class Scene:
    """The sender has a context of its own, so it moves only when the test says."""

    def __init__(self, make_context, as_task, thread_mode="single", **config):
        self.reported = []
        self.a = make_context(**config).create_worker()
        self.b = make_context(**config).create_worker(on_exception=self.reported.append, thread_mode=thread_mode)
        self.near, self.far = self.a.connect(self.b.address), self.b.connect(self.a.address)
        self.wrap = (lambda request: request) if as_task else awaiting
        self.finish(self.near.tag_send(b"", 99, sync=True), self.b.tag_recv(bytearray(), 99))

    def finish(self, *requests):
        progress_until(lambda: all(request.done for request in requests), self.a, self.b)
        return requests[0].result()

    def cancel_when(self, request, step, condition):
        """A task awaits the request, `step` runs, and the task is cancelled as soon as the condition holds."""

        async def main():
            task = asyncio.ensure_future(self.wrap(request))
            await asyncio.sleep(0)
            step()
            progress_until(condition, self.b, self.a)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()

        asyncio.run(main())

    def assert_nothing_is_left(self):
        gc.collect()
        assert (self.reported, self.b.unexpected_messages(), self.b.pending_requests()) == ([], [], [])
        assert self.b._engine.budget.held == 0


WAYS = {
    "put": {},
    "data frames": {"RNDV_SCHEME": "am"},
    "eager fragments": {"RNDV_THRESH": "inf", "MAX_UNEXPECTED": "1G"},
    "shared memory": {"TLS": "posix"},
}
ways = pytest.mark.parametrize("way", [*list(WAYS)[:-1], pytest.param("shared memory", marks=needs_posix)])


@ways
@pytest.mark.parametrize("kind", ["contiguous", "strided"])
@pytest.mark.parametrize("then", ["new receive", "same request"])
def test_a_message_that_is_half_in_survives_and_the_buffer_is_free_at_once(make_context, as_task, way, kind, then):
    scene, data = Scene(make_context, as_task, **WAYS[way]), b"\1" + pattern(LARGE - 2) + b"\1"
    buffer = np.zeros(LARGE, "u1") if kind == "contiguous" else np.zeros(2 * LARGE, "u1")[::2]
    request = scene.b.tag_recv(buffer, 1)
    scene.cancel_when(request, lambda: scene.near.tag_send(data, 1), lambda: buffer[0])
    assert (request.status, buffer[-1]) == (pyucp.Status.CANCELED, 0)
    buffer[:] = 7
    scene.finish(scene.near.flush())
    assert (buffer == 7).all()
    if then == "new receive":
        request = scene.b.tag_recv(buffer, 1)
        scene.finish(request)
    else:
        progress_until(lambda: not scene.a.pending_requests(), scene.a, scene.b)
    assert (request.wait(TIMEOUT), buffer.tobytes() == data) == (pyucp.TagInfo(1, LARGE), True)
    scene.assert_nothing_is_left()


def test_a_long_frame_that_is_half_in_survives(make_context, as_task):
    scene, data = Scene(make_context, as_task, TCP_SNDBUF="64k", TCP_RCVBUF="64k"), b"\1" * 2**20
    buffer = bytearray(len(data))
    scene.cancel_when(scene.b.tag_recv(buffer, 1), lambda: scene.near.tag_send(data, 1), lambda: buffer[0])
    assert not buffer[-1]
    buffer[0] = 7
    assert scene.finish(scene.b.tag_recv_alloc(1)).data == data
    buffer.clear()  # This would fail if pyucp still had a view of it.


@pytest.mark.parametrize("allocating", [True, False])
def test_a_sender_that_stalls_can_be_timed_out_again_and_again(make_context, as_task, allocating):
    scene, buffer = Scene(make_context, as_task), bytearray(LARGE)
    scene.near.tag_send(pattern(LARGE), 1)
    progress_until(lambda: scene.b.tag_probe(1), scene.b)

    def receive():
        return scene.b.tag_recv_alloc(1) if allocating else scene.b.tag_recv(buffer, 1)

    async def main():
        kept = None
        for again in False, False, True, True, False:
            kept = kept if again else receive()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(scene.wrap(kept), 0.002)
        async with scene.a.running():
            return await asyncio.wait_for(kept, TIMEOUT)

    result = asyncio.run(main())
    assert (result.data if allocating else buffer) == pattern(LARGE)
    scene.assert_nothing_is_left()


@pytest.mark.parametrize("thread_mode", ["single", "multi"])
@pytest.mark.parametrize("allocating", [True, False])
def test_a_message_that_came_as_the_task_was_cancelled_keeps_its_place(make_context, as_task, allocating, thread_mode):
    scene = Scene(make_context, as_task, thread_mode)
    request = scene.b.tag_recv_alloc(2) if allocating else scene.b.tag_recv(bytearray(1), 2)

    def send():
        for tag, data in (1, b"a"), (2, b"b"), (2, b"c"), (3, b"d"):
            scene.near.tag_send(data, tag)

    scene.cancel_when(request, send, lambda: scene.b.tag_probe(3))
    assert scene.b.tag_probe(2).length == 1
    assert [bytes(scene.b.tag_recv_alloc(0, 0).result().data) for _ in "abcd"] == [b"a", b"b", b"c", b"d"]
    with pytest.raises(pyucp.Canceled):
        request.wait(TIMEOUT)
    scene.assert_nothing_is_left()


def test_a_receive_that_was_posted_meanwhile_gets_the_message(make_context, as_task):
    scene, buffer = Scene(make_context, as_task), bytearray(1)
    first, second = scene.b.tag_recv(bytearray(1), 1), scene.b.tag_recv(buffer, 1)
    scene.cancel_when(first, lambda: scene.near.tag_send(b"x", 1), lambda: first.done)
    assert (second.result(), buffer) == (pyucp.TagInfo(1, 1), b"x")


def test_a_receive_that_is_too_short_does_not_destroy_the_message(make_context, as_task):
    scene = Scene(make_context, as_task)
    payload, trailer = scene.b.tag_recv(bytearray(7), 1), scene.b.tag_recv(bytearray(1), 1)
    scene.cancel_when(payload, lambda: scene.near.tag_send(b"payload", 1), lambda: payload.done)
    assert trailer.cancel()
    assert scene.b.tag_recv_alloc(1).result().data == b"payload"


def test_a_message_that_was_given_back_holds_no_sender_back(make_context, as_task):
    scene, buffer = Scene(make_context, as_task, MAX_UNEXPECTED="1M"), bytearray(LARGE)
    scene.cancel_when(scene.b.tag_recv(buffer, 1), lambda: scene.near.tag_send(b"\1" * LARGE, 1), lambda: buffer[0])
    scene.finish(scene.near.tag_send(b"unexpected", 2), scene.near.flush())
    assert scene.finish(scene.b.tag_recv_alloc(3), scene.near.tag_send(b"next", 3)).data == b"next"


@pytest.mark.parametrize("same", [True, False])
def test_timeouts_around_a_long_stream_receive_copy_its_bytes_once(make_context, as_task, same):
    scene, buffer = Scene(make_context, as_task), bytearray(10)
    request = scene.far.stream_recv(buffer, waitall=True)

    async def main():
        nonlocal request
        for digit in b"012345678":
            scene.finish(scene.near.stream_send(bytes([digit])), scene.near.flush())
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(scene.wrap(request), 0.001)
            assert not any(buffer[1:])  # All but the first byte have gone to a stash, and stayed there.
            request = request if same else scene.far.stream_recv(buffer, waitall=True)
        scene.finish(scene.near.stream_send(b"9"), scene.near.flush())
        return await request

    assert (asyncio.run(main()), buffer) == (10, b"0123456789")


def test_the_result_of_the_same_request_takes_the_message_again(make_context, as_task):
    scene, buffer = Scene(make_context, as_task), bytearray(1)
    request = scene.b.tag_recv(buffer, 1)
    scene.cancel_when(request, lambda: scene.near.tag_send(b"x", 1), lambda: request.done)
    assert (request.result(), buffer) == (pyucp.TagInfo(1, 1), b"x")
    scene.assert_nothing_is_left()


def test_polling_with_no_time_at_all_loses_nothing(make_context, as_task):
    scene = Scene(make_context, as_task)
    scene.finish(scene.near.tag_send(b"x", 1), scene.near.flush())
    request = scene.b.tag_recv(bytearray(1), 1)

    async def main():
        return await asyncio.wait_for(request, 0) if as_task else await request

    assert asyncio.run(main()) == pyucp.TagInfo(1, 1)


def test_a_sender_that_dies_meanwhile_fails_the_next_receive(make_context, as_task):
    scene, buffer = Scene(make_context, as_task), bytearray(LARGE)

    def send_a_part_and_die():
        scene.near.tag_send(b"\1" * LARGE, 1)
        progress_until(lambda: buffer[0], scene.b, scene.a)
        scene.a._release()

    scene.cancel_when(scene.b.tag_recv(buffer, 1), send_a_part_and_die, lambda: True)
    with pytest.raises(pyucp.ConnectionReset):
        scene.b.tag_recv(buffer, 1).wait(TIMEOUT)


@pytest.mark.parametrize("size", [4, 10], ids=["ended", "part-filled"])
@pytest.mark.parametrize("then", ["new receive", "same request"])
def test_stream_bytes_go_back_to_the_front(make_context, as_task, size, then):
    scene, buffer = Scene(make_context, as_task), bytearray(size)
    request = scene.far.stream_recv(buffer, waitall=True)
    scene.cancel_when(request, lambda: scene.near.stream_send(b"012345"), lambda: buffer[0])
    buffer[:] = bytes(size)
    scene.finish(scene.near.stream_send(b"6789ab"), scene.near.flush())
    if then == "new receive":
        request = scene.far.stream_recv(buffer, waitall=True)
    rest = bytearray(12 - request.wait(TIMEOUT))
    scene.far.stream_recv(rest, waitall=True).wait(TIMEOUT)
    assert buffer + rest == b"0123456789ab"
    scene.assert_nothing_is_left()


@pytest.mark.parametrize("whole", [True, False])
def test_an_active_message_can_be_received_again(make_context, as_task, whole):
    scene, messages, buffer = Scene(make_context, as_task), [], bytearray(LARGE)
    scene.b.set_am_handler(1, messages.append)
    data = b"\1" + pattern(LARGE - 1)
    scene.near.am_send(1, data=data)
    progress_until(lambda: messages, scene.b)
    request = messages[0].recv(buffer)
    scene.cancel_when(request, lambda: None, lambda: request.done if whole else buffer[0])
    buffer[:] = bytes(LARGE)
    assert (scene.finish(messages[0].recv(buffer)), buffer == data) == (LARGE, True)


def test_a_promise_that_follows_a_receive_gives_its_message_back(make_context, as_task):
    scene, buffer = Scene(make_context, as_task), bytearray(1)
    receive = scene.b.tag_recv(buffer, 1)
    promise = pyucp.Promise(scene.b, on_cancel=receive.cancel)
    promise.follow(receive, lambda _: promise.set_result(bytes(buffer)) if receive.status >= 0 else None)
    scene.cancel_when(promise, lambda: scene.near.tag_send(b"x", 1), lambda: promise.done)
    assert scene.b.unexpected_messages() == [pyucp.TagInfo(1, 1)]
    assert promise.wait(TIMEOUT) == b"x"
    scene.assert_nothing_is_left()


@pytest.mark.parametrize("then", ["new accept", "same request"])
def test_a_client_is_left_for_the_next_accept(make_context, as_task, then):
    scene, clients, buffer = Scene(make_context, as_task), [], bytearray(2)
    with scene.b.listen() as listener:
        accept = listener.accept()

        def connect():
            clients.append(scene.a.connect(("127.0.0.1", listener.port)))

        scene.cancel_when(accept, connect, lambda: accept.done)
        endpoint = (listener.accept() if then == "new accept" else accept).wait(TIMEOUT)
    scene.finish(clients[0].stream_send(b"hi"), endpoint.stream_recv(buffer, waitall=True))
    assert (buffer, scene.reported) == (b"hi", [])


class Unpacker:
    def __init__(self):
        self.pieces = []

    def packed_size(self):
        return 1

    def pack(self, offset, view):
        raise NotImplementedError

    def unpack(self, offset, view):
        self.pieces.append(bytes(view))


def test_what_a_generic_buffer_has_unpacked_stays_there_and_is_reported(make_context, as_task):
    scene, unpacker = Scene(make_context, as_task), Unpacker()
    scene.cancel_when(scene.b.tag_recv(unpacker, 42), lambda: scene.near.tag_send(b"x", 42), lambda: unpacker.pieces)
    scene.b.close()
    assert (unpacker.pieces, ["tag 0x2a" in str(error) for error in scene.reported]) == ([b"x"], [True])
