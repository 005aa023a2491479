"""libucp as the peer that sends too much, or that dies with a message half sent."""

import sys

import pytest

import pyucp
from tests.interop.peers import TIMEOUT, Pair, noise
from tests.transports.shared_memory import needs

LIMIT = 2**20
SMALL_SOCKETS = {"TCP_SNDBUF": "64k", "TCP_RCVBUF": "64k"}
transports = pytest.mark.parametrize("transport", ["tcp", "posix"] if sys.platform == "linux" else ["tcp"])


def flooded(start_worker, start_peer, transport, **theirs):
    ours = start_worker(TLS=transport, MAX_UNEXPECTED=str(LIMIT), **SMALL_SOCKETS)
    return Pair(ours, start_peer(TLS=transport, **(SMALL_SOCKETS if transport == "tcp" else {}), **theirs))


def until_held_back(pair, last_send):
    pair.until(lambda: "holds back" in pair.worker.explain())
    pair.run_for(0.2)
    assert not last_send.done
    assert pair.worker._engine.budget.held < 3 * LIMIT  # A round may read a whole FIFO before any handler runs.


@transports
@pytest.mark.parametrize("family", ["tag", "fragments", "stream", "am"])
def test_a_libucp_sender_is_held_back_and_loses_nothing(start_worker, start_peer, caplog, transport, family):
    pair, kept = flooded(start_worker, start_peer, transport, RNDV_THRESH="inf"), []
    ours, theirs = pair.connect_ours(), pair.connect_theirs()
    pair.worker.set_am_handler(1, kept.append)
    size, count = (3 * LIMIT, 3) if family == "fragments" else (7000, 900)
    send = {"stream": theirs.stream_send, "am": lambda data: theirs.am_send(1, b"", data)}.get(family)
    pair.to_pyucp(theirs, 8, sync=True)
    sends = [send(noise(size, n)) if send else theirs.tag_send(noise(size, n), 1) for n in range(count)]
    until_held_back(pair, sends[-1])
    buffer = bytearray(size)
    for n in range(count):
        if family == "am":
            pair.until(lambda: kept)
            kept.pop(0).recv(buffer).wait(TIMEOUT)
        else:
            request = ours.stream_recv(buffer, waitall=True) if family == "stream" else pair.worker.tag_recv(buffer, 1)
            request.wait(TIMEOUT)
        assert buffer == noise(size, n)
    pair.wait(theirs.flush())
    assert (pair.errors, caplog.messages) == ([], [])


@transports
@pytest.mark.parametrize("operation", ["rendezvous receive", "sync send", "flush"])
def test_an_answer_from_behind_the_pause_still_comes(start_worker, start_peer, transport, operation):
    pair = flooded(start_worker, start_peer, transport, RNDV_THRESH="256k")
    ours, theirs, buffer = pair.connect_ours(), pair.connect_theirs(), bytearray(LIMIT)
    pair.to_pyucp(theirs, 8, sync=True)
    theirs.tag_send(noise(LIMIT), 2)
    sends = [theirs.tag_send(noise(7000), 1) for _ in range(900)]
    until_held_back(pair, sends[-1])
    if operation == "rendezvous receive":
        pair.worker.tag_recv(buffer, 2).wait(TIMEOUT)
    else:
        pair.peer.tag_recv(1, 3)
        sent = ours.tag_send(b"x", 3, sync=operation == "sync send")
        pyucp.wait_all([sent, ours.flush()], TIMEOUT)
        pair.worker.tag_recv(buffer, 2).wait(TIMEOUT)
    assert buffer == noise(LIMIT)
    pyucp.wait_all([pair.worker.tag_recv(bytearray(7000), 1) for _ in sends], TIMEOUT)


@transports
def test_waiting_for_another_peer_does_not_let_the_flood_in(start_worker, start_peer, transport):
    pair, sink = flooded(start_worker, start_peer, transport), start_worker(TLS=transport)
    theirs = pair.connect_theirs()
    unmatched = pair.worker.connect(sink.address).tag_send(b"x", 1, sync=True)
    sends = [theirs.tag_send(noise(4000), 1) for _ in range(1500)]
    until_held_back(pair, sends[-1])
    received = sink.tag_recv(bytearray(1), 1)
    pair.until(lambda: sink.progress() >= 0 and received.done and unmatched.done)
    pyucp.wait_all([pair.worker.tag_recv(bytearray(4000), 1) for _ in sends], TIMEOUT)


def send_half(worker, peer, tag):
    """The FIFO takes only a part, and the sender makes no progress. Gives the receive, and its buffer."""
    theirs, buffer = peer.connect(worker.address), bytearray(8 << 20)
    peer.wait(theirs.flush(), worker.progress, TIMEOUT)
    peer.hold()
    theirs.tag_send(noise(len(buffer)), tag)
    receive = worker.tag_recv(buffer, tag)
    peer.wait_until(lambda: receive.matched, worker.progress, TIMEOUT)
    return receive, buffer


@needs("posix")
def test_half_a_message_in_shared_memory_fails_once_its_sender_is_known_to_be_dead(
    start_worker, start_peer, monkeypatch
):
    monkeypatch.setattr("pyucp.transports.posix.libucp_writers._LIVENESS_INTERVAL", 0.02)
    worker = start_worker(TLS="posix")
    victim, survivor = (start_peer(TLS="posix", RNDV_THRESH="inf") for _ in range(2))
    (lost, _), (slow, buffer) = send_half(worker, victim, 1), send_half(worker, survivor, 2)
    victim.kill()
    with pytest.raises(TimeoutError, match="does not say which libucp process sent it"):
        lost.wait(0.1)
    survivor.hold(False)
    assert (slow.wait(TIMEOUT).length, buffer == noise(len(buffer))) == (len(buffer), True)
    survivor.kill()
    with pytest.raises(pyucp.ConnectionReset, match=r"libucp worker .* its process has ended"):
        lost.wait(TIMEOUT)
    pair = Pair(worker, start_peer(TLS="posix", RNDV_THRESH="inf"))
    pair.to_pyucp(pair.connect_theirs(), 100_000)
