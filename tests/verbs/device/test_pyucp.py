"""pyucp at both ends. The two workers share a context, so that a wait on either runs both."""

import asyncio
import gc
import logging
import mmap
import sys
import time

import attrs
import psutil
import pytest

import pyucp
from pyucp.transports.verbs.credits import WINDOW
from pyucp.transports.verbs.queues import RECEIVES, SENT
from pyucp.transports.verbs.wire import Notice
from tests.interop.peers import noise
from tests.interop.test_rma import atomic_cases
from tests.support import progress_until
from tests.verbs.device.support import (
    BURST,
    DEVICE,
    LARGEST,
    TIMEOUT,
    over_verbs,
    program,
    registrations,
    verbs_channel,
)

SIZES = [0, 8, 8247, 8248, 8256, 8257, 300_000]


class Ends:
    def __init__(self, context, at_once=True):
        self.context = context
        self.a, self.b = context.create_worker(), context.create_worker()
        self.ab = self.a.connect(self.b.address)
        if not at_once:
            self.ab.flush().wait(TIMEOUT)
        self.ba = self.b.connect(self.a.address)
        pyucp.wait_all([self.ab.flush(), self.ba.flush()], TIMEOUT)
        assert self.ab.transports == self.ba.transports == ("rc_verbs",), self.ab.explain()

    def tag(self, data):
        buffer = bytearray(len(data))
        pyucp.wait_all([self.b.tag_recv(buffer, 1), self.ab.tag_send(data, 1)], TIMEOUT)
        return buffer

    def stream(self, data):
        buffer = bytearray(len(data))
        pyucp.wait_all([self.ab.stream_recv(buffer, waitall=True), self.ba.stream_send(data)], TIMEOUT)
        return buffer

    def active_message(self, data):
        buffer, receives = bytearray(len(data)), []
        self.b.set_am_handler(7, lambda message: receives.append(message.recv(buffer)))
        pyucp.wait_all([self.ab.am_send(7, b"header", data), self.ab.flush()], TIMEOUT)
        assert pyucp.wait_all(receives, TIMEOUT) == [len(data)]
        return buffer

    def put_and_get(self, data):
        buffer = bytearray(len(data))
        with self.context.mem_map(bytearray(len(data) + 2)) as memory:
            rkey = self.ab.unpack_rkey(memory.pack_rkey())
            pyucp.wait_all([self.ab.put(data, memory.address + 1, rkey), self.ab.flush()], TIMEOUT)
            assert bytes(memory.view) == b"\0" + bytes(data) + b"\0"
            self.ab.get(buffer, memory.address + 1, rkey).wait(TIMEOUT)
        return buffer

    def every_family(self, sizes):
        for family in self.tag, self.stream, self.active_message, self.put_and_get:
            with over_verbs(sum(sizes)):
                assert [size for size in sizes if family(noise(size)) != noise(size)] == []


@pytest.fixture
def ends(start_context):
    ends = Ends(start_context())
    yield ends
    ends.context.close()
    assert registrations(ends.context) == 0


def test_every_family_arrives_whole(ends):
    ends.every_family(SIZES)
    with over_verbs(LARGEST):
        assert ends.tag(noise(LARGEST + 1)) == noise(LARGEST + 1)  # more than one read
    with ends.context.mem_map(bytearray(24)) as memory:
        rkey = ends.ab.unpack_rkey(memory.pack_rkey())
        for op, value, options, before, after, result in atomic_cases():
            memory.view[: len(before)] = before
            atomic = ends.ab.atomic(op, value, memory.address + options["size"], rkey, **options)
            assert pyucp.wait_all([atomic, ends.ab.flush()], TIMEOUT)[0] == result
            assert memory.view[: len(after)] == after


def test_bursts_beyond_the_credit_window_cross_in_order(ends):
    data, buffers = noise(4 * BURST), [bytearray(4 * BURST), bytearray(4 * BURST)]
    sends = [end.stream_send(data[at : at + 4]) for at in range(0, len(data), 4) for end in (ends.ab, ends.ba)]
    assert not sends[-1].done
    receives = [ends.ab.stream_recv(buffers[0], waitall=True), ends.ba.stream_recv(buffers[1], waitall=True)]
    pyucp.wait_all(sends + receives, TIMEOUT)
    assert buffers == [data, data]


def test_a_paused_origin_stops_no_other_and_what_it_sent_before_closing_arrives(ends):
    origin, data = verbs_channel(ends.b)._origin, noise(4 * BURST)
    origin.pause()
    origin.pause()
    sends = [ends.ab.stream_send(data[at : at + 4]) for at in range(0, len(data), 4)]
    other = ends.context.create_worker().connect(ends.b.address)
    pyucp.wait_all([other.tag_send(noise(300_000), 1), ends.b.tag_recv(bytearray(300_000), 1)], TIMEOUT)
    ends.ba.stream_recv(bytearray(4 * (WINDOW - 20)), waitall=True).wait(TIMEOUT)
    with pytest.raises(TimeoutError):
        sends[-1].wait(0.5)
    assert sum(send.done for send in sends) <= WINDOW
    origin.resume()
    origin.resume()
    origin.pause()
    pyucp.wait_all([*sends, ends.ab.close()], TIMEOUT)
    ends.ba.stream_recv(rest := bytearray(4 * (BURST - WINDOW + 20)), waitall=True).wait(TIMEOUT)
    assert rest == data[-len(rest) :]
    ends.b.close()
    origin.resume()
    origin.pause()


def test_the_device_says_which_gids_work(ends):
    queues = verbs_channel(ends.a)._queues
    (chosen,) = (gid for gid in queues._domain.port.gids() if gid.index == queues.attachment.gid_index)
    if chosen.roce is not None:
        assert (queues._works(chosen), queues._works(attrs.evolve(chosen, index=200))) == (True, False)
        assert queues.attachment.network_device in psutil.net_if_addrs()


def test_a_put_and_a_get_need_no_progress_at_the_target(start_context):
    near, far = start_context().create_worker(), (context := start_context()).create_worker()
    endpoint, buffer = near.connect(far.address), bytearray(50_000)
    pyucp.wait_all([endpoint.ready(), far.connect(near.address).ready()], TIMEOUT)
    pyucp.wait_all([endpoint.flush(), far.connect(near.address).flush()], TIMEOUT)
    with context.mem_map(bytearray(50_000)) as memory:
        rkey = endpoint.unpack_rkey(memory.pack_rkey())
        pyucp.wait_all([endpoint.put(noise(50_000), memory.address, rkey), endpoint.flush()], TIMEOUT)
        endpoint.get(buffer, memory.address, rkey).wait(TIMEOUT)
    assert buffer == noise(50_000)


def test_a_put_past_the_end_changes_nothing_and_says_why(start_context):
    ends = Ends(start_context(), at_once=False)
    with ends.context.mem_map(bytearray(100)) as memory:
        ends.ab.put(b"trespass", memory.address + 93, ends.ab.unpack_rkey(memory.pack_rkey()))
        with pytest.raises(pyucp.InvalidParam, match="outside the memory that is mapped"):
            ends.ab.flush().wait(TIMEOUT)
        assert memory.view == bytes(100)


def test_a_read_only_file_is_sent_though_it_cannot_be_registered(ends, tmp_path):
    (path := tmp_path / "data").write_bytes(noise(100_000))
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    assert ends.tag(mapping) == ends.put_and_get(mapping) == noise(100_000)


def test_an_event_loop_sleeps_and_is_woken(ends):
    async def main():
        buffer = bytearray(100_000)
        asyncio.get_running_loop().call_later(0.05, ends.ab.tag_send, noise(100_000), 1)
        await asyncio.wait_for(ends.b.tag_recv(buffer, 1), TIMEOUT)
        return buffer

    assert asyncio.run(main()) == noise(100_000)


def test_a_forced_close_takes_its_buffer_back_and_the_peer_hears(start_context):
    ends = Ends(start_context(KEEPALIVE_INTERVAL="100ms", RC_TIMEOUT="100ms"))
    waiting, buffer = ends.ba.stream_recv(bytearray(1)), bytearray(1 << 20)
    with ends.context.mem_map(bytearray(len(buffer))) as memory:
        getting = ends.ab.get(buffer, memory.address, ends.ab.unpack_rkey(memory.pack_rkey()))
        ends.ab.close(force=True).wait(TIMEOUT)
        assert getting.status is pyucp.Status.CANCELED
        assert registrations(ends.context) == 2 * 3 + 1  # each worker's queues and two slabs, and the mapping
        with pytest.raises(pyucp.ConnectionReset):
            waiting.wait(TIMEOUT)


def assert_both_fail_and_fall_idle(ends, far, near):
    for receive in far, near:
        with pytest.raises(pyucp.ConnectionReset):
            receive.wait(TIMEOUT)
    assert any(ends.a.progress() + ends.b.progress() == 0 for _ in range(200)), "a worker has work for ever"


def test_an_exception_as_a_frame_is_handled_fails_both_ends(start_context):
    def strike(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "on_message":
            raise SystemExit

    ends = Ends(start_context())
    far, near = ends.ba.stream_recv(bytearray(1)), ends.ab.stream_recv(bytearray(1))
    ends.ab.stream_send(b"!")
    sys.setprofile(strike)
    try:
        with pytest.raises(SystemExit):
            far.wait(TIMEOUT)
    finally:
        sys.setprofile(None)
    assert_both_fail_and_fall_idle(ends, far, near)


def test_a_peer_that_vanishes_with_no_word_is_found_by_the_probe(start_context):
    ends = Ends(start_context(KEEPALIVE_INTERVAL="100ms", RC_TIMEOUT="100ms"))
    waiting = ends.ab.stream_recv(bytearray(1))
    with pytest.raises(TimeoutError):
        waiting.wait(0.5)  # a live one answers
    verbs_channel(ends.b)._halt()  # as when its host loses power: tcp says nothing either
    with pytest.raises(pyucp.ConnectionReset, match="does not answer"):
        waiting.wait(TIMEOUT)


@pytest.mark.parametrize("interval", ["50ms", "inf"])
def test_an_idle_channel_is_probed_once_in_each_keepalive_interval(start_context, monkeypatch, interval):
    ends, probes = Ends(start_context(KEEPALIVE_INTERVAL=interval)), []
    queues = verbs_channel(ends.a)._queues
    post = queues.post_access
    monkeypatch.setattr(queues, "post_access", lambda *words, **more: probes.append(post(*words, **more)))
    started, wanted = time.monotonic(), 3 * (interval != "inf")
    progress_until(lambda: len(probes) >= wanted and time.monotonic() > started + 0.2, ends.a, ends.b)
    assert len(probes) <= (2 + (time.monotonic() - started) / 0.05 if wanted else 0)
    assert ends.tag(b"alive") == b"alive"


def test_a_peer_that_keeps_asking_and_reads_no_answer_is_dropped(start_context, monkeypatch):
    monkeypatch.setattr("pyucp.transports.verbs.channel._LONGEST_BACKLOG", 20)
    ends = Ends(start_context())
    asker, waiting = verbs_channel(ends.a), ends.ba.stream_recv(bytearray(1))

    def ask():
        """`a` takes note of its sends and of nothing else. So its receive queue fills, and then `b`'s send queue."""
        for completion in asker._queues.poll(4096)[1]:
            if completion.wr_id == SENT:
                asker.on_sent()
            else:
                asker._interface._completions.append(completion)
        while asker._has_room():
            asker._send_control(Notice.FLUSH.pack())
        return waiting.done

    progress_until(ask, ends.b)
    with pytest.raises(pyucp.ProtocolError, match="keeps asking, and reads no answer"):
        waiting.result()


def test_an_exception_as_a_frame_is_posted_fails_both_ends(start_context):
    def strike(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "post_send":
            raise SystemExit

    ends = Ends(start_context())
    far, near = ends.ba.stream_recv(bytearray(1)), ends.ab.stream_recv(bytearray(1))
    sys.setprofile(strike)
    try:
        with pytest.raises(SystemExit):
            ends.ab.stream_send(b"!")
    finally:
        sys.setprofile(None)
    assert_both_fail_and_fall_idle(ends, far, near)


def test_a_wrong_device_port_or_gid_lists_the_valid_ones(start_context):
    name = DEVICE.split(":")[0]
    for wrong in "mlx9_9:1", f"{name}:9":
        with pytest.warns(pyucp.ConfigWarning, match=f"'{wrong}' matches nothing.*Available: .*{DEVICE}"):
            start_context(NET_DEVICES=f"{wrong},lo")
    with pytest.raises(pyucp.ConfigError, match=rf"UCX_IB_GID_INDEX=999.*no GID of {DEVICE}. It has 0 \(fe80:"):
        (context := start_context(IB_GID_INDEX="999")).create_worker()
    assert registrations(context) == 0


def test_the_device_is_opened_only_on_request_and_needs_tcp(monkeypatch, start_context):
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    with pyucp.Context() as context:
        assert "rc_verbs" not in repr(context)
    context = start_context(TLS="rc", NET_DEVICES=DEVICE)
    with pytest.raises(pyucp.Unreachable, match="needs an auxiliary lane, such as tcp"):
        context.create_worker().connect(context.create_worker().address)
    assert logging.getLogger().level == logging.WARNING  # pyverbs would set it


@pytest.mark.slow
def test_a_killed_process_fails_its_requests(start_context):
    worker = start_context().create_worker()
    with program("greet_and_stall", worker.address.hex()) as peer:
        worker.tag_recv(address := bytearray(len(worker.address)), 1).wait(TIMEOUT)
        endpoint = worker.connect(address)
        requests = [endpoint.tag_send(noise(1 << 20), 2)]
        requests += [endpoint.tag_send(b"unread", 2) for _ in range(2 * RECEIVES)] + [endpoint.flush()]
        peer.kill()
    for request in requests[0], requests[-1]:
        with pytest.raises(pyucp.ConnectionReset):
            request.wait(TIMEOUT)
    assert all(request.done for request in requests)


def test_a_locked_memory_limit_says_how_to_raise_it_and_loses_nothing():
    with program("run_short_of_locked_memory") as process:
        refusal, warning, outcome = process.communicate(timeout=TIMEOUT)[0].splitlines()
    assert refusal.startswith("NoMemory: cannot register")
    assert warning.startswith("large transfers will be slow")
    assert all("ulimit -l unlimited" in line for line in (refusal, warning))
    assert (outcome, process.returncode) == ("arrived", 0)  # though it leaves its workers open


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["auto", "put_zcopy", "am"])
@pytest.mark.parametrize("at_once", [False, True])
def test_every_family_at_every_size(start_context, scheme, at_once):
    Ends(start_context(RNDV_SCHEME=scheme), at_once).every_family([*SIZES, 65_537, (2 << 20) + 1, LARGEST])


@pytest.mark.slow
def test_an_idle_wait_sleeps(ends):
    started = time.process_time()
    with pytest.raises(TimeoutError):
        (request := ends.b.tag_recv(bytearray(1), 1)).wait(3)
    assert time.process_time() - started < 1
    request.cancel()


@pytest.mark.slow
def test_20000_messages_grow_neither_memory_nor_registrations(start_context):
    ends = Ends(start_context(RNDV_THRESH="16k"))

    def send(count):
        for number in range(count):
            size = 100 if number % 10 else 20_000
            assert ends.tag(noise(size, number)) == noise(size, number)
        gc.collect()
        return psutil.Process().memory_info().rss, len(gc.get_objects()), registrations(ends.context)

    before, after = send(2000), send(20_000)
    print("resident bytes, objects and registrations:", before, after)
    assert after[0] - before[0] < 256 << 10  # a leaked work request for each would be 1.2 MB
    assert after[1] - before[1] < 100
    assert after[2] == before[2]
