"""libucp as the peer that sends too much, or that dies with a message half sent."""

import sys

import pytest

import pyucp
from tests.interop.peers import TIMEOUT, Pair, noise
from tests.transports.shared_memory import needs


@pytest.mark.parametrize("transport", ["tcp", "posix"] if sys.platform == "linux" else ["tcp"])
def test_receives_get_what_was_kept_and_then_fail(start_worker, start_peer, caplog, transport):
    pair = Pair(start_worker(TLS=transport, MAX_UNEXPECTED="100k"), start_peer(TLS=transport, tolerate=[""]))
    theirs, buffer = pair.connect_theirs(), bytearray(4096)
    for tag in range(24):
        pair.wait(theirs.tag_send(noise(4096), tag))
    pair.until(lambda: caplog.messages)
    assert "PYUCP_MAX_UNEXPECTED=100k" in caplog.messages[0]
    for tag in range(23):
        assert (pair.worker.tag_recv(buffer, 0, 0).result().sender_tag, buffer) == (tag, noise(4096))
    with pytest.raises(pyucp.NoMemory, match=r"tag 0x17 .* was not kept"):
        pair.worker.tag_recv(buffer, 0, 0).result()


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
    monkeypatch.setattr("pyucp.transports.posix.libucp_writers._ROLL_CALL", 0.02)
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
