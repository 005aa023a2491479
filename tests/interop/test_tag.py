"""Tagged messages between pyucp and real libucp: every protocol of each side, at its boundaries."""

import itertools
import re

import pytest

import pyucp
from tests.interop.peers import FRAGMENTED, LARGEST, RENDEZVOUS, SINGLE, SIZES, TIMEOUT, Pair, noise, thirds

SEGMENTS = (8192, 65536)
HEADERS = (8, 16, 24, 40)  # of the frames that carry a payload
FULL_FRAMES = {segment - header for segment in SEGMENTS for header in HEADERS}
RANGE_END = re.compile(r"(\d+)([KM]?)(?=\.\.)|(?<=\.\.)(\d+)([KM]?)")
UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20}

WAYS = list(itertools.product([False, True], repeat=3))  # sync, iov, unexpected

SETTINGS = [
    {},
    {"RNDV_THRESH": "0"},
    {"RNDV_THRESH": "inf"},
    {"RNDV_THRESH": "inf", "ZCOPY_THRESH": "0"},
    {"RNDV_THRESH": "1000", "ZCOPY_THRESH": "inf"},
]


def named(settings):
    return ",".join(f"{name}={value}" for name, value in settings.items()) or "defaults"


def boundary_sizes(explanation):
    """The sizes on each side of every change of protocol in an endpoint's tables, and of every full frame."""
    ends = {int(match[1] or match[3]) * UNITS[match[2] or match[4] or ""] for match in RANGE_END.finditer(explanation)}
    assert ends, f"no ranges in:\n{explanation}"
    sizes = {end + step for end in ends for step in (-1, 0, 1)} | FULL_FRAMES | {size + 1 for size in FULL_FRAMES}
    return sorted(size for size in sizes | {0, 1, 1 << 20} if 0 <= size <= 4 << 20)


def sweep_to_libucp(pair):
    ours = pair.connect_ours()
    ours.ready().wait(TIMEOUT)
    for size, (sync, iov, unexpected) in itertools.product(boundary_sizes(ours.explain()), WAYS):
        pair.to_libucp(ours, size, sync=sync, iov=iov, unexpected=unexpected)


def sweep_to_pyucp(pair):
    theirs = pair.connect_theirs()
    for sync, iov, unexpected in WAYS:  # 1.22 builds each of its tables on first use
        pair.to_pyucp(theirs, 1, sync=sync, iov=iov, unexpected=unexpected)
    for size, (sync, iov, unexpected) in itertools.product(boundary_sizes(theirs.explain()), WAYS):
        pair.to_pyucp(theirs, size, sync=sync, iov=iov, unexpected=unexpected)


@pytest.fixture
def pair_256k(start_worker, start_peer):
    return Pair(start_worker(RNDV_THRESH="256k"), start_peer(RNDV_THRESH="256k"))


@pytest.mark.parametrize("settings", SETTINGS, ids=named)
@pytest.mark.parametrize("sweep", [sweep_to_libucp, sweep_to_pyucp])
def test_messages_arrive_whole_at_every_boundary(start_worker, start_peer, sweep, settings):
    sweep(Pair(start_worker(**settings), start_peer(**settings, options={"features": ["tag", "wakeup"]})))


@pytest.mark.parametrize(
    ("protocols", "sync", "sizes"),
    [
        ("egr/short", False, [0, 1, 8000]),
        ("egr/single/bcopy", False, [0, 1, 8184]),
        ("egr/single/zcopy", False, [1, 8185, 65000]),
        ("egr/multi/bcopy", False, [0, 1, 8168, 8169, 8168 + 8176, 8168 + 8177, RENDEZVOUS]),
        ("egr/multi/zcopy", False, [1, 65512, 65513, 65512 + 65520, 65512 + 65521, RENDEZVOUS]),
        ("egrsnc/multi/bcopy", True, [0, 1, 8152, 8153, RENDEZVOUS]),
        ("tag/rndv,rndv/rtr,rndv/ats,rndv/am/bcopy", False, [0, 1, 8176, 8177, RENDEZVOUS]),
        ("tag/rndv,rndv/rtr,rndv/ats,rndv/am/zcopy", True, [0, 1, 65520, 65521, RENDEZVOUS]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_libucp_takes_each_protocol_where_it_is_the_only_one(start_worker, start_peer, protocols, sync, sizes):
    pair = Pair(start_worker(PROTOS=protocols), start_peer())
    ours = pair.connect_ours()
    for size, late in itertools.product(sizes, [False, True]):
        pair.to_libucp(ours, size, sync=sync, iov=late, unexpected=late)


@pytest.mark.parametrize("engine", ["y", "n"])
def test_both_protocol_engines_of_libucp_are_understood(install, start_worker, start_peer, engine):
    if engine == "y" and install.release < (1, 16):
        pytest.skip("the newer engine was still an experiment")
    pair = Pair(start_worker(), start_peer(PROTO_ENABLE=engine))
    pair.exchange(pair.connect_ours(), pair.connect_theirs())


@pytest.mark.parametrize("threshold", ["auto", "inf"])
def test_32_mib_go_each_way(start_worker, start_peer, threshold):
    pair = Pair(start_worker(RNDV_THRESH=threshold), start_peer(RNDV_THRESH=threshold))
    pair.to_libucp(pair.connect_ours(), LARGEST, unexpected=True)
    pair.to_pyucp(pair.connect_theirs(), LARGEST, unexpected=True)


def test_large_messages_cross_on_one_socket(pair):
    ours, theirs, buffer = pair.connect_ours(), pair.connect_theirs(), bytearray(16 << 20)
    their_receive, our_receive = pair.peer.tag_recv(len(buffer), 1), pair.worker.tag_recv(buffer, 2)
    their_send, our_send = theirs.tag_send(noise(len(buffer), salt=2), 2), ours.tag_send(noise(len(buffer)), 1)
    pair.until(lambda: all(each.done for each in (their_receive, our_receive, their_send, our_send)))
    assert (their_receive.data == noise(len(buffer)), buffer == noise(len(buffer), salt=2)) == (True, True)
    assert (our_send.status, their_send.status) == (pyucp.Status.OK, pyucp.Status.OK)


def test_libucp_truncates_and_our_send_succeeds(pair_256k):
    """Rule 22: the receiver alone fails, learns the full length, and the next message is unharmed."""
    pair, ours = pair_256k, pair_256k.connect_ours()
    for size, sync, iov in itertools.product(SIZES, [False, True], [False, True]):
        received = pair.peer.tag_recv(thirds(size - 1) if iov else size - 1, 7)
        ours.tag_send(noise(size), 7, sync=sync).wait(TIMEOUT)
        pair.wait(received, check=False)
        assert (received.status, received.length) == (pyucp.Status.MESSAGE_TRUNCATED, size)
        pair.to_libucp(ours, SINGLE, tag=7)


def test_we_truncate_and_the_send_of_libucp_succeeds(pair_256k):
    pair, theirs = pair_256k, pair_256k.connect_theirs()
    for size, sync, unexpected in itertools.product(SIZES, [False, True], [False, True]):
        memory = bytearray(size)
        received = None if unexpected else pair.worker.tag_recv(memoryview(memory)[:-8], 7)
        sent = theirs.tag_send(noise(size), 7, sync=sync)
        if unexpected:
            pair.until(lambda: pair.worker.tag_probe(7) is not None)
            received = pair.worker.tag_recv(memoryview(memory)[:-8], 7)
        with pytest.raises(pyucp.MessageTruncated) as caught:
            received.wait(TIMEOUT)
        assert (caught.value.sender_tag, caught.value.length, memory[-8:]) == (7, size, bytes(8))
        pair.wait(sent)
        pair.to_pyucp(theirs, SINGLE, tag=7)


BURST = [(size, index % 4 == 3) for index, size in enumerate([SINGLE, RENDEZVOUS, 0, FRAGMENTED, SINGLE] * 4)]


def test_libucp_matches_our_messages_in_the_order_sent(pair_256k):
    """Rule 18: whatever their protocols, and though they were posted before the connection was up."""
    pair, ours = pair_256k, pair_256k.connect_ours()
    sends = [ours.tag_send(noise(size, index), index, sync=sync) for index, (size, sync) in enumerate(BURST)]
    receives = [pair.peer.tag_recv(RENDEZVOUS, 0, mask=0) for _ in BURST]
    for index, (size, _) in enumerate(BURST):
        received = pair.wait(receives[index])
        assert (received.sender_tag, received.data == noise(size, index)) == (index, True)
    pyucp.wait_all(sends, TIMEOUT)


def test_we_match_the_messages_of_libucp_in_the_order_sent(pair_256k):
    pair, theirs = pair_256k, pair_256k.connect_theirs()
    sends = [theirs.tag_send(noise(size, index), index, sync=sync) for index, (size, sync) in enumerate(BURST)]
    pair.until(lambda: pair.worker.tag_probe(len(BURST) - 1) is not None)
    buffers = [bytearray(RENDEZVOUS) for _ in BURST]
    infos = pyucp.wait_all([pair.worker.tag_recv(buffer, 0, mask=0) for buffer in buffers], TIMEOUT)
    for index, (size, _) in enumerate(BURST):
        assert (infos[index].sender_tag, buffers[index][: infos[index].length] == noise(size, index)) == (index, True)
        pair.wait(sends[index])


@pytest.mark.parametrize("size", SIZES)
def test_a_sync_send_outlasts_a_probe_that_removes_its_message(pair_256k, size):
    """Rule 27, each way."""
    pair, ours, theirs = pair_256k, pair_256k.connect_ours(), pair_256k.connect_theirs()
    our_send, their_send = ours.tag_send(noise(size), 1, sync=True), theirs.tag_send(noise(size), 2, sync=True)
    their_message = pair.until(lambda: pair.peer.tag_probe(1, remove=True))
    our_message = pair.until(lambda: pair.worker.tag_probe(2, remove=True))
    ours.flush().wait(TIMEOUT)
    pair.wait(theirs.flush())
    assert (our_send.done, their_send.done) == (False, False)
    buffer = bytearray(size)
    our_message.recv(buffer).wait(TIMEOUT)
    assert (buffer == noise(size), pair.wait(their_message.recv()).data == noise(size)) == (True, True)
    our_send.wait(TIMEOUT)
    pair.wait(their_send)


def test_sends_wait_for_a_peer_that_does_not_read_and_none_is_lost(start_worker, start_peer):
    pair = Pair(start_worker(RNDV_THRESH="inf"), start_peer())
    ours = pair.connect_ours()
    ours.ready().wait(TIMEOUT)
    with pair.peer.held():
        sends = [ours.tag_send(noise(FRAGMENTED, index), 1) for index in range(300)]
        pair.run_for(0.05)
        assert not sends[-1].done
    for index in range(len(sends)):
        assert pair.wait(pair.peer.tag_recv(FRAGMENTED, 1)).data == noise(FRAGMENTED, index)
    pyucp.wait_all(sends, TIMEOUT)
