"""posix and cma against real libucp, whose releases assume FIFOs of different sizes. RMA is in test_rma.py."""

import collections
import contextlib
import select

import pytest

import pyucp
from pyucp.proto.am_id import AmId
from tests.interop.peers import LARGEST, TIMEOUT, Pair, noise
from tests.transports.shared_memory import needs, schemes_used

pytestmark = [needs("posix"), needs("cma")]

BOTH = "posix,cma"
COUNT = 1100  # more than the largest FIFO
EDGES = [0, 1, 84, 85, 92, 93, 4000, 8232, 8240, 8248, 8249, 20_000, 65_473, 300_000]


def message(number, salt=0):
    """Mostly small, in a slot and in a buffer by turns. Now and then at the edge of a limit."""
    return noise(EDGES[number // 40 % len(EDGES)] if number % 40 == 0 else 1 + number * 7 % 180, number + salt)


MESSAGES = [message(number) for number in range(COUNT)]


@pytest.fixture
def start(start_worker, start_peer):
    def start(tls=BOTH, theirs=None, **ours):
        peer = start_peer(TLS=tls, **(theirs or {}))
        return Pair(start_worker(**{"TLS": tls, "CMA_ALLOW_PTRACE": "y", **ours}), peer)

    return start


def wired(pair, transports=("posix", "cma")):
    ours, theirs = pair.connect_ours(), pair.connect_theirs()
    assert ours.transports == transports
    assert f"{transports[0]}/memory" in theirs.explain()
    return ours, theirs


def count_frames(worker):
    """By id, from now on."""
    counts, handlers = collections.Counter(), worker._engine.handlers

    def counting(am_id, handler):
        return lambda frame, origin: counts.update([am_id]) or handler(frame, origin)

    handlers[:] = [counting(am_id, handler) for am_id, handler in enumerate(handlers)]
    return counts


def receive(worker, tag, length):
    buffer = bytearray(length + 1)
    return buffer[: worker.tag_recv(buffer, tag).wait(TIMEOUT).length]


def test_tags_each_way(start):
    pair = start()
    ours, theirs = wired(pair)
    # Nothing is received until all is sent: each FIFO fills, and libucp swaps its buffers for new segments.
    sent = [ours.tag_send(data, 1, sync=number % 100 == 7) for number, data in enumerate(MESSAGES)]
    theirs_sent = [theirs.tag_send(data, 2, sync=number % 100 == 7) for number, data in enumerate(MESSAGES)]
    ours.flush().wait(TIMEOUT)
    assert [receive(pair.worker, 2, len(data)) for data in MESSAGES] == MESSAGES
    received = [pair.peer.tag_recv(len(data) + 1, 1) for data in MESSAGES]
    assert [pair.wait(each).data for each in received] == MESSAGES
    pyucp.wait_all(sent, TIMEOUT)
    pair.wait(theirs_sent[-1])
    for size in 64, 100_000:
        pair.to_libucp(ours, size, iov=True, unexpected=True, sync=True)
        pair.to_pyucp(theirs, size, iov=True, unexpected=True, sync=True)
    assert (pair.errors, theirs.errors) == ([], [])


def test_active_messages_each_way(start):
    pair = start()
    ours, theirs = wired(pair)
    arrived, inbox = [], pair.peer.am_inbox(5)
    pair.worker.set_am_handler(5, arrived.append)
    for number, data in enumerate(MESSAGES):
        ours.am_send(5, b"%d" % number, data, reply=number % 3 == 0)
        theirs.am_send(5, b"%d" % number, data, reply=number % 3 == 0)
    pair.until(lambda: len(arrived) == COUNT)
    for ours_got in arrived:
        ours_got.recv(buffer := bytearray(ours_got.length)).wait(TIMEOUT)
        number = int(ours_got.header)
        assert (buffer, ours_got.reply_ep is ours) == (MESSAGES[number], number % 3 == 0)
        theirs_got = pair.until(inbox.take)
        data = pair.wait(theirs_got.recv()).data if theirs_got.data is None else theirs_got.data
        assert data == MESSAGES[int(theirs_got.header)]


def test_streams_each_way(start):
    pair = start()
    ours, theirs = wired(pair)
    whole, frames = b"".join(MESSAGES), count_frames(pair.worker)
    for data in filter(None, MESSAGES):
        ours.stream_send(data)
        theirs.stream_send(data)
    ours.stream_recv(buffer := bytearray(len(whole)), waitall=True).wait(TIMEOUT)
    assert buffer == whole
    assert pair.wait(theirs.stream_recv(len(whole), waitall=True)).data == whole
    assert frames[AmId.STREAM_DATA] > 1024


@pytest.mark.parametrize(
    ("tls", "scheme", "sends", "receives", "ending"),
    [
        (BOTH, "auto", set(), {"rndv/get/zcopy"}, AmId.RNDV_ATS),
        (BOTH, "put_zcopy", {"rndv/put/zcopy"}, {"rndv/rtr"}, AmId.RNDV_ATP),
        (BOTH, "am", {"rndv/am/bcopy"}, {"rndv/rtr"}, AmId.RNDV_DATA),
        ("posix", "auto", {"rndv/am/bcopy"}, {"rndv/rtr"}, AmId.RNDV_DATA),
    ],
)
def test_each_scheme_of_rendezvous(start, install, tls, scheme, sends, receives, ending):
    known = scheme != "am" or install.release >= (1, 16)
    pair = start(
        tls, {"RNDV_THRESH": "64k", "RNDV_SCHEME": scheme if known else "auto"}, RNDV_THRESH="64k", RNDV_SCHEME=scheme
    )
    ours, theirs = wired(pair, tuple(tls.split(",")))
    frames = count_frames(pair.worker)
    for size in 65_536, 1_000_003, LARGEST // 4:
        with schemes_used() as used:
            pair.to_libucp(ours, size)
        assert used == {"tag/rndv", *sends}
        with schemes_used() as used:
            pair.to_pyucp(theirs, size, unexpected=True)
        assert used == receives
    assert frames[ending]
    assert bool(frames[AmId.RNDV_DATA]) == (ending is AmId.RNDV_DATA)


def test_a_process_that_libucp_may_not_read_does_the_copying_both_ways(start, monkeypatch):
    monkeypatch.setattr("pyucp.transports.cma._yama_scope", lambda: 1)
    pair = start(RNDV_THRESH="64k", CMA_ALLOW_PTRACE="n")
    ours, theirs = wired(pair)
    with schemes_used() as used:
        pair.to_libucp(ours, 1 << 20)
        pair.to_pyucp(theirs, 1 << 20)
    assert used == {"tag/rndv", "rndv/put/zcopy", "rndv/get/zcopy"}


def test_many_writers_of_both_kinds_into_each_kind_of_fifo(start_worker, start_peer):
    peers, workers = [start_peer(TLS=BOTH) for _ in range(3)], [start_worker(TLS=BOTH) for _ in range(3)]
    writers, count, longest = [*peers[1:], *workers[1:]], 300, 140_000

    def progress():
        for worker in workers:
            worker.progress()

    def message(number, tag):
        long_frame = writers[tag] in workers and number % 60 == 59  # a run of slots, among libucp's single ones
        return noise(longest if long_frame else number % 150, number + tag)

    endpoints = [[writer.connect(reader.address) for reader in (workers[0], peers[0])] for writer in writers]
    with contextlib.ExitStack() as stack:
        for peer in peers[1:]:
            stack.enter_context(peer.held())  # so that their queued sends race once they are let go
        for number in range(count):
            for tag, each in enumerate(endpoints):
                for endpoint in each:
                    endpoint.tag_send(message(number, tag), tag)
    peers[0].wait_until(lambda: len(workers[0].unexpected_messages()) == count * len(writers), progress)
    for tag in range(len(writers)):
        expected = [message(number, tag) for number in range(count)]
        assert [receive(workers[0], tag, longest) for _ in expected] == expected
        received = [peers[0].tag_recv(max(len(each), 150), tag) for each in expected]
        assert [peers[0].wait(each, progress).data for each in received] == expected


def test_writers_that_assume_64_and_256_slots_may_burst_into_one_worker(start_worker, start_peer):
    """These are the defaults of releases up to 1.15 and from 1.16. The worker has no endpoint, so it knows neither."""
    worker = start_worker(TLS="posix")
    endpoints = [start_peer(TLS="posix", POSIX_FIFO_SIZE=slots).connect(worker.address) for slots in ("64", "256")]
    for counts in (1, 1), (60, 100), (40, 200), (60, 250), (300, 300):
        for tag, (endpoint, count) in enumerate(zip(endpoints, counts, strict=True)):
            for data in MESSAGES[1 : count + 1]:
                endpoint.tag_send(data[:200], tag)
        for tag, count in enumerate(counts):
            assert [receive(worker, tag, 200) for _ in range(count)] == [data[:200] for data in MESSAGES[1 : count + 1]]


def test_a_paused_libucp_waits_for_room_and_holds_up_no_pyucp_peer(start, start_worker):
    pair, origins = start("posix"), []
    handlers = pair.worker._engine.handlers
    handler = handlers[AmId.EAGER_ONLY]
    handlers[AmId.EAGER_ONLY] = lambda frame, origin: origins.append(origin) or handler(frame, origin)
    theirs = pair.connect_theirs()
    theirs.tag_send(b"first", 1)
    assert receive(pair.worker, 1, 8) == b"first"
    origins[0].pause()
    last = [theirs.tag_send(b"%d" % number, 1) for number in range(600)][-1]
    start_worker(TLS="posix").connect(pair.worker.address).tag_send(b"pyucp", 2)
    assert receive(pair.worker, 2, 8) == b"pyucp"
    assert (last.done, pair.worker.unexpected_messages()) == (False, [])
    origins[0].resume()
    assert [receive(pair.worker, 1, 8) for _ in range(600)] == [b"%d" % number for number in range(600)]


def test_each_side_wakes_the_other(start):
    pair = start(theirs={"options": {"features": ["tag", "wakeup"]}})
    ours, theirs = wired(pair)
    for _ in range(20):
        received = pair.peer.tag_recv(8, 1)
        ours.tag_send(b"wake up", 1)
        assert pair.peer.wait(received).data == b"wake up"
        while not pair.worker.arm():
            pair.worker.progress()
        assert not select.select([pair.worker], [], [], 0)[0]
        theirs.tag_send(b"you too", 1)
        assert select.select([pair.worker], [], [], TIMEOUT)[0]
        assert receive(pair.worker, 1, 8) == b"you too"


def test_with_default_settings_shared_memory_is_preferred_to_tcp(start):
    pair = start("all")
    pair.exchange(*wired(pair))


def test_in_error_mode_peer_both_sides_take_tcp(start):
    pair = start("all")
    ours, theirs = pair.connect_ours("peer"), pair.connect_theirs("peer")
    pair.exchange(ours, theirs)
    assert ours.transports == ("tcp",)


@pytest.mark.parametrize("tls", ["posix", "all"])
@pytest.mark.parametrize("name", ["POSIX_ERROR_HANDLING", "MM_ERROR_HANDLING"])
def test_with_error_handling_both_sides_take_posix_in_error_mode_peer(start, tls, name):
    pair = start(tls, {name: "y"}, **{name: "y"})
    ours, theirs = pair.connect_ours("peer"), pair.connect_theirs("peer")
    pair.exchange(ours, theirs)
    pair.to_libucp(ours, 1 << 20)
    pair.to_pyucp(theirs, 1 << 20)
    assert ours.transports == ("posix",)
    assert "posix/memory" in theirs.explain()
    pair.peer.kill()
    with pytest.raises(pyucp.ConnectionReset):
        ours.tag_send(b"", 1, sync=True).wait(TIMEOUT)
    assert len(pair.errors) == 1


@pytest.mark.parametrize(
    "settings",
    [{"POSIX_FIFO_SIZE": "16"}, {"POSIX_FIFO_SIZE": "1024"}, {"POSIX_SEG_SIZE": "32k"}, {"POSIX_USE_PROC_LINK": "n"}],
)
def test_a_libucp_with_other_settings_is_served(start, settings):
    pair = start("posix", settings)
    ours, theirs = wired(pair, ("posix",))
    data = noise(10 << 20)  # more than 1024 frames, unless they are large
    ours.stream_send(data)
    theirs.stream_send(data)
    ours.stream_recv(buffer := bytearray(len(data)), waitall=True).wait(TIMEOUT)
    assert buffer == data == pair.wait(theirs.stream_recv(len(data), waitall=True)).data


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("FIFO_ELEM_SIZE", "64"),
        ("FIFO_ELEM_SIZE", "192"),
        ("FIFO_ELEM_SIZE", "256"),
        ("SEG_SIZE", "4k"),
        ("FIFO_SIZE", "2048"),
    ],
)
def test_a_fifo_of_another_geometry_is_refused_by_name(start, name, value):
    pair = start("posix", {f"POSIX_{name}": value})
    with pytest.raises(pyucp.Unreachable, match=f"UCX_POSIX_{name}"):
        pair.connect_ours()


def test_a_writer_of_another_geometry_is_reported(start_peer):
    peer, reports = start_peer(TLS="posix", POSIX_FIFO_ELEM_SIZE="256"), []
    with pyucp.Context({"TLS": "posix", "FIFO_STALL_TIMEOUT": "100ms"}) as context:
        worker = context.create_worker(on_exception=reports.append)
        theirs = peer.connect(worker.address)
        for tag in range(3):
            theirs.tag_send(b"", tag)
        assert "UCX_POSIX_FIFO_ELEM_SIZE" in str(peer.wait_until(lambda: reports, worker.progress)[0])
        assert [info.sender_tag for info in worker.unexpected_messages()] == [0]


def test_a_dead_libucp_fails_the_sends_that_wait_for_room(start):
    pair = start()
    ours, _ = wired(pair)
    pair.peer.hold()
    blocked = [ours.tag_send(b"", 1) for _ in range(300)][-1]
    assert not blocked.done
    pair.peer.kill()
    with pytest.raises(pyucp.ConnectionReset, match=f"process {pair.peer.pid}"):
        blocked.wait(TIMEOUT)
    assert len(pair.errors) == 1
