"""posix between pyucp workers: its contract, its FIFO, waiting, and peers that go."""

import contextlib
import gc
import os
import random
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

import pyucp
from pyucp.base.errors import PeerClosed
from pyucp.config.reading import read_settings
from pyucp.testing import check_transport
from pyucp.transports.posix import PosixTransport, wire
from pyucp.transports.posix.channel import PosixChannel
from tests.support import TIMEOUT, Child, assert_reaches, connected, pattern, progress_until, run_idle
from tests.transports import shared_memory
from tests.transports.shared_memory import RawWriter, addresses_of, needs

pytestmark = needs("posix")

POSIX = {"UCX_TLS": "posix"}


@pytest.fixture
def worker(make_context):
    return make_context(TLS="posix").create_worker()


def receive_all(worker, tag, count, room=100_000):
    messages, buffer = [], bytearray(room)
    for _ in range(count):
        length = worker.tag_recv(buffer, tag).wait(TIMEOUT).length
        messages.append(bytes(buffer[:length]))
    return messages


@pytest.mark.parametrize("config", [{}, {"POSIX_FIFO_SIZE": "8"}])
def test_it_keeps_the_contract(config):
    report = check_transport(PosixTransport, config)
    for check in "flush", "sleeping_and_waking", "farewell", "lost_peer", "protocol_error":
        assert report[f"posix/memory: {check}"] == "passed"


@pytest.mark.parametrize("slots", ["auto", "2", "2048"])
def test_messages_of_every_size_go_round_the_fifo_many_times(make_context, slots):
    a, b, endpoint = connected(make_context, "posix", POSIX_FIFO_SIZE=slots)
    edges = [0, 1, 91, 92, 93, 8247, 8248, 8249, 49_143, 49_144, 49_145, 99_999]
    messages = [pattern(edges[n // 100 % len(edges)] if n % 100 == 0 else n % 120, n) for n in range(2500)]
    for message in messages:
        endpoint.tag_send(message, 1)
    assert receive_all(b, 1, len(messages)) == messages
    assert endpoint.transports == ("posix",)
    assert_reaches(b.connect(a.address), a)


def test_many_processes_write_into_one_fifo(worker):
    ranks, count = range(3), 1200
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(Child(shared_memory.send_many, rank, count, env=POSIX)) for rank in ranks]
        for child in children:
            child.meet(worker)
        for child in children:
            child.say()
        for rank in ranks:
            assert receive_all(worker, rank, count) == [shared_memory.sized(rank, number) for number in range(count)]
        for child in children:
            child.finish(worker)


@pytest.mark.parametrize("counts", [[16], [64], [256], [1024], [64, 256], [256, 64, 128, 4]])
def test_libucp_writers_may_each_assume_another_slot_count_and_fill_the_fifo(worker, counts):
    writers, rng, sent = [RawWriter(worker.address, slots) for slots in counts], random.Random(0), []
    for _ in range(30):
        received = len(sent)
        progress_until(lambda: all(writer.has_room() for writer in writers), worker)
        for writer in rng.sample(writers, len(writers)):
            for _ in range(rng.choice([1, 20, 60, 1100])):
                if writer.has_room():
                    sent.append(b"%d" % len(sent))
                    writer.send(1, sent[-1])
        assert receive_all(worker, 1, len(sent) - received, 20) == sent[received:]


def test_a_later_frame_is_not_taken_for_one_that_is_still_being_written(worker):
    narrow, wide = RawWriter(worker.address, 256), RawWriter(worker.address, 1024)
    for _ in range(512):  # the reader now expects frame 512 in slot 0, where the wide writer will put frame 1024
        narrow.send(0)
        if not narrow.has_room():
            receive_all(worker, 0, 256)
    slow = wide.claim()
    for number in range(1, 600):
        wide.send(1, b"%d" % number)
    run_idle(worker)
    assert worker.unexpected_messages() == []
    wide.publish(slow, (1).to_bytes(8, "little") + b"0")
    assert receive_all(worker, 1, 600) == [b"%d" % number for number in range(600)]


def test_a_libucp_writer_has_half_its_slots_after_any_poll(worker):
    writer = RawWriter(worker.address, 64)
    for _ in range(200):
        writer.send(1)
        receive_all(worker, 1, 1)
        assert writer.words[wire.HEAD_WORD] - writer.words[wire.TAIL_WORD] <= 32


@pytest.mark.parametrize("how", ["receive", "full FIFO"])
def test_a_wait_sleeps_and_is_woken(worker, how):
    with Child(shared_memory.idle, how, 0.5, env=POSIX) as child:
        address = child.meet(worker)
        assert child.hear() < 0.02
        child.wait_until_asleep()
        if how == "receive":
            worker.connect(address).tag_send(b"wake up", 1).wait(TIMEOUT)
        else:
            receive_all(worker, 1, 300)
        child.finish(worker)


@pytest.mark.parametrize("error_mode", ["none", "peer"])
@pytest.mark.parametrize("threshold", ["inf", "1k"], ids=["eager", "rendezvous"])
def test_a_killed_peer_fails_all_that_waits_on_it_and_leaves_nothing(worker, error_mode, threshold):
    env, size, errors = {**POSIX, "UCX_RNDV_THRESH": threshold}, 3 << 20, []
    files = set(os.listdir("/dev/shm"))
    with Child(shared_memory.send_and_stop, size, error_mode, env=env) as child:
        address = child.meet(worker)
        endpoint = worker.connect(address, error_mode=error_mode, on_error=lambda _, error: errors.append(error))
        assert receive_all(worker, 1, 1) == [b"first"]
        child.hear()
        blocked = [endpoint.tag_send(b"", 3) for _ in range(300)][-1]
        waiting = [worker.tag_recv(bytearray(size), 2), blocked, endpoint.flush()]
        run_idle(worker)
        assert not any(request.done for request in waiting)
        child.kill()
    for request in waiting:
        with pytest.raises(pyucp.ConnectionReset, match=f"process {child.process.pid}.*has ended"):
            request.wait(TIMEOUT)
    assert len(errors) == 1
    assert not any("pyucp" in name for name in set(os.listdir("/dev/shm")) - files)
    nonce = wire.FifoAddress.parse(addresses_of(address, "posix")[1]).mark.nonce
    gc.collect()
    assert not any(f"{nonce:016x}" in mapping.path for mapping in psutil.Process().memory_maps())


def test_what_a_peer_sent_before_it_died_is_received(worker):
    with Child(shared_memory.send_and_die, 50, env=POSIX) as child:
        child.meet(worker)
        assert child.process.wait(TIMEOUT) == -signal.SIGKILL
    assert receive_all(worker, 1, 50) == [pattern(200, number) for number in range(50)]


def test_a_flush_that_the_peer_covered_ends_well_though_the_peer_has_closed(make_context):
    a, b = (make_context(TLS="posix").create_worker() for _ in range(2))
    errors = []
    endpoint = a.connect(b.address, on_error=lambda _, error: errors.append(error))
    endpoint.tag_send(b"last", 1)
    flush = endpoint.flush()
    assert receive_all(b, 1, 1) == [b"last"]
    b.close()
    flush.wait(TIMEOUT)
    assert [type(error) for error in progress_until(lambda: errors, a)] == [PeerClosed]


def test_the_address_of_a_closed_worker_does_not_lead_to_the_one_that_has_its_descriptor(make_context):
    context = make_context(TLS="posix")
    gc.collect()  # or an earlier test's garbage might free a lower one
    a, closed = context.create_worker(), context.create_worker()
    closed.close()
    heir = context.create_worker()
    old, new = (wire.FifoAddress.parse(addresses_of(each.address, "posix")[1]) for each in (closed, heir))
    assert old.mark.segment_id == new.mark.segment_id
    with pytest.raises(pyucp.Unreachable, match="shared memory has gone"):
        a.connect(closed.address)


def test_libucp_which_checks_no_nonce_is_given_a_descriptor_that_no_recent_worker_had(make_context):
    context, ids = make_context(TLS="posix"), set()
    for _ in range(50):
        with context.create_worker() as worker:
            ids.add(wire.FifoAddress.parse(addresses_of(worker.address, "posix")[1]).segment_id)
    assert len(ids) == 50


def test_closing_gives_back_every_descriptor(make_context):
    gc.collect()
    before = psutil.Process().num_fds()
    a, b, endpoint = connected(make_context, "posix")
    assert_reaches(endpoint, b)
    for _ in range(50):
        a.connect(b.address).close().wait(TIMEOUT)
    run_idle(a, b)
    assert psutil.Process().num_fds() < before + 40
    a.close()
    b.close()
    assert psutil.Process().num_fds() == before


def test_writers_that_close_or_die_leave_no_descriptor_and_no_mapping(worker):
    def held():
        gc.collect()
        maps = psutil.Process().memory_maps(grouped=False)
        return psutil.Process().num_fds(), sum("memfd:pyucp" in mapping.path for mapping in maps)

    before = held()
    for dies in False, True, False:
        with Child(shared_memory.send_and_wait, env=POSIX) as child:
            child.meet(worker)
            receive_all(worker, 1, 1)
            child.hear(worker)
            assert held() > before  # the answer to a synchronous send took a channel
            if not dies:
                child.say()
                child.finish(worker)
        progress_until(lambda: held() == before, worker)


def test_a_region_that_its_owner_has_unmapped_is_let_go_by_an_idle_peer(make_context, monkeypatch):
    monkeypatch.setattr("pyucp.transports.posix.interface.CHECK_INTERVAL", 0.01)
    a, b, endpoint = connected(make_context, "posix")
    assert_reaches(endpoint, b, 8)

    def files():
        gc.collect()
        return {mapping.path for mapping in psutil.Process().memory_maps() if "memfd:pyucp" in mapping.path}

    before = files()
    allocation = PosixTransport(read_settings({})).allocate(1 << 20)
    endpoint._link.am.put(b"data", allocation.region.address, allocation.region.key, None)
    assert allocation.view[:4] == b"data"
    allocation.region.deregister()
    del allocation
    assert files() > before
    progress_until(lambda: files() == before, a)


class Struck(KeyboardInterrupt):
    pass


def fifo_is_whole(sender, receiver, endpoint):
    """The link may have failed. But every claimed slot is published, and a new endpoint gets through."""
    words = RawWriter(receiver.address, libucp=False).words
    run_idle(sender, receiver)
    assert words[wire.TAIL_WORD] == words[wire.HEAD_WORD] & wire.COUNT
    return sender.connect(receiver.address)


@pytest.mark.timeout(120, method="thread")  # the default method needs SIGALRM too
def test_a_signal_never_comes_between_a_claim_and_its_frame(make_context, caplog):
    _, b, endpoint = connected(make_context, "posix")
    channel, words, strikes = endpoint._link.am, RawWriter(b.address, libucp=False).words, []
    b._engine.handlers[31] = lambda frame, origin: None

    def strike(number, frame):
        strikes.append(frame.f_globals["__name__"] == PosixChannel.__module__)
        if strikes[-1]:
            raise Struck

    before, deadline = signal.signal(signal.SIGALRM, strike), time.monotonic() + TIMEOUT
    try:
        signal.setitimer(signal.ITIMER_REAL, 3e-4, 3e-4)
        while (len(strikes) < 2000 or not any(strikes)) and time.monotonic() < deadline:
            for size in [8, 200] * 30:
                try:
                    channel.am_send(31, b"", bytes(size), None)
                except Struck:
                    pass
            b.progress()
            assert words[wire.TAIL_WORD] == words[wire.HEAD_WORD]
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert any(strikes)
    assert caplog.messages == []


@pytest.mark.parametrize("size", [8, 200])
def test_an_exception_at_any_line_of_a_send_leaves_the_fifo_whole(make_context, size):
    a, b, endpoint = connected(make_context, "posix")
    for line in range(100):
        lines = iter(range(100))

        def trace(frame, event, argument, lines=lines, line=line):
            if frame.f_code.co_name not in ("am_send", "_send_in_buffers"):
                return None
            if event == "line" and next(lines) == line:
                raise Struck
            return trace

        tracer = sys.gettrace()
        try:
            sys.settrace(trace)
            endpoint.tag_send(bytes(size), 1)
            break
        except Struck:
            sys.settrace(tracer)
            endpoint = fifo_is_whole(a, b, endpoint)
        finally:
            sys.settrace(tracer)
    assert 15 < line < 99
    assert_reaches(endpoint, b)


@pytest.mark.parametrize(
    ("what", "reason"),
    [("libatomic", "libatomic1"), ("memfd", "memfd_create"), ("ctypes", "ctypes"), ("large files", "too large")],
)
def test_tcp_serves_where_shared_memory_cannot(what, reason):
    with Child(shared_memory.without, what, env={"UCX_TLS": None}) as child:
        transports, absent = child.hear()
        child.finish()
    assert transports[0] == "tcp"
    assert reason in absent["posix"]


def unshared(*arguments):
    prefix = ["unshare", "--map-current-user", "--keep-caps", *arguments] if os.geteuid() else ["unshare", *arguments]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True, timeout=TIMEOUT)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this user cannot make namespaces")
    return prefix


def test_a_full_dev_shm_does_not_matter(worker):
    fill = 'mount -t tmpfs -o size=4k tmpfs /dev/shm && head -c 4096 /dev/zero > /dev/shm/full && exec "$@"'
    if os.geteuid():
        pytest.skip("a process in a user namespace cannot open the memory of one outside it")
    with Child(shared_memory.tell_route, env=POSIX, prefix=unshared("--mount", "sh", "-c", fill, "sh")) as child:
        child.meet(worker)
        assert receive_all(worker, 1, 1, 1 << 20) == [pattern(1 << 20)]
        assert child.hear(worker) == ["posix"]
        child.finish(worker)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--ipc", "another IPC namespace"),
        ("--pid --kill-child --mount-proc", "another pid namespace"),
        ("--net", "another network namespace|cannot be mapped"),
    ],
)
def test_a_peer_in_another_namespace_is_out_of_reach(worker, flags, reason):
    with Child(shared_memory.tell_route, env=POSIX, prefix=unshared(*flags.split())) as child:
        child.meet(worker)
        assert re.search(reason, child.hear())
