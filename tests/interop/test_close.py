"""How a connection between pyucp and real libucp ends: flush, both kinds of close, a closed worker, a killed peer."""

import pytest

import pyucp
from tests.interop.peers import FRAGMENTED, LARGEST, LOST, RENDEZVOUS, SINGLE, TIMEOUT, Pair, noise

both_modes = pytest.mark.parametrize("error_mode", ["none", "peer"])
wired_or_not = pytest.mark.parametrize("wired", [False, True], ids=["eager", "wired"])


def test_our_flush_ends_when_libucp_has_the_message(pair):
    """Rule 65: over tcp, a flush needs the peer's progress."""
    ours = pair.connect_ours()
    ours.ready().wait(TIMEOUT)
    for flush in (ours.flush, pair.worker.flush):
        with pair.peer.held():
            ours.tag_send(b"flushed", 1)
            flushed = flush()
            pair.run_for(0.03)
            assert not flushed.done
        flushed.wait(TIMEOUT)
        assert pair.wait(pair.peer.tag_probe(1, remove=True).recv()).data == b"flushed"


def test_the_flush_of_libucp_ends_when_we_have_the_message(pair):
    theirs = pair.connect_theirs()
    pair.to_pyucp(theirs, SINGLE)
    theirs.tag_send(b"flushed", 1)
    flushed = theirs.flush()  # its worker flush would end once the socket had the bytes
    with pytest.raises(TimeoutError):
        pair.peer.wait(flushed, timeout=0.03)
    pair.wait(flushed)
    assert pair.worker.tag_probe(1, remove=True).recv(bytearray(7)).result().length == 7
    pair.wait(pair.peer.flush())


@both_modes
@wired_or_not
def test_our_close_delivers_what_was_sent_and_a_new_endpoint_works(pair, wired, error_mode):
    for _ in range(2):
        ours = pair.connect_ours(error_mode)
        pair.to_libucp(ours, SINGLE, sync=wired)
        ours.tag_send(noise(10_000), 1)
        ours.close().wait(TIMEOUT)
        assert pair.wait(pair.peer.tag_probe(1, remove=True).recv()).data == noise(10_000)
    assert pair.errors == []


@both_modes
@wired_or_not
def test_the_close_of_libucp_delivers_what_was_sent_and_a_new_endpoint_works(pair, wired, error_mode):
    for _ in range(2):
        theirs, buffer = pair.connect_theirs(error_mode), bytearray(10_000)
        pair.to_pyucp(theirs, SINGLE, sync=wired)
        theirs.tag_send(noise(10_000), 1)
        pair.wait(theirs.close())
        pair.worker.tag_recv(buffer, 1).wait(TIMEOUT)
        assert buffer == noise(10_000)


@both_modes
@wired_or_not
def test_libucp_can_still_send_after_we_close(pair, wired, error_mode):
    """Rule 83: closing an endpoint made from a worker address ends one direction only."""
    ours, theirs = pair.connect_ours(error_mode), pair.connect_theirs(error_mode)
    pair.to_libucp(ours, SINGLE, sync=wired)
    ours.close().wait(TIMEOUT)
    pair.run_for(0.02)
    for size in (SINGLE, FRAGMENTED, RENDEZVOUS):
        pair.to_pyucp(theirs, size)
    pair.wait(theirs.close())
    assert theirs.errors == []


@both_modes
@wired_or_not
def test_we_can_still_send_after_libucp_closes(pair, wired, error_mode):
    ours, theirs = pair.connect_ours(error_mode), pair.connect_theirs(error_mode)
    pair.to_libucp(ours, SINGLE)
    pair.to_pyucp(theirs, SINGLE, sync=wired)
    pair.wait(theirs.close())
    pair.run_for(0.02)
    pair.to_libucp(ours, SINGLE)
    if not wired:  # through an endpoint that was wired up and closed, libucp answers nothing
        pair.to_libucp(ours, RENDEZVOUS)
    ours.close().wait(TIMEOUT)
    assert pair.errors == []


@both_modes
def test_both_sides_close_at_once(pair, error_mode):
    ours, theirs = pair.connect_ours(error_mode), pair.connect_theirs(error_mode)
    pair.exchange(ours, theirs)
    with pair.peer.held():
        our_close, their_close = ours.close(), theirs.close()
    our_close.wait(TIMEOUT)
    pair.wait(their_close)
    assert (pair.errors, theirs.errors) == ([], [])


@both_modes
def test_our_forced_close_cancels_a_rendezvous_and_spares_other_endpoints(pair, error_mode):
    doomed, spared = pair.connect_ours(error_mode), pair.connect_ours(error_mode)
    pair.to_libucp(spared, SINGLE, sync=True)
    sent = doomed.tag_send(noise(RENDEZVOUS), 1, sync=True)
    message = pair.until(lambda: pair.peer.tag_probe(1, remove=True))
    doomed.close(force=True).wait(TIMEOUT)
    with pytest.raises(pyucp.Canceled):
        sent.result()
    pair.run_for(0.05)  # libucp hears of the close while it holds the message
    received = message.recv()
    pair.to_libucp(spared, RENDEZVOUS)
    assert received.status != pyucp.Status.OK
    pair.peer.kill()  # it would warn of a receive that can never end


def test_a_forced_close_fails_the_send_of_libucp_that_it_cuts_short(start_worker, start_peer):
    pair = Pair(start_worker(), start_peer(RNDV_THRESH="256k"))
    ours, theirs = pair.connect_ours("peer"), pair.connect_theirs("peer")
    pair.exchange(ours, theirs)
    sent = theirs.tag_send(noise(RENDEZVOUS), 1)
    message = pair.until(lambda: pair.worker.tag_probe(1, remove=True))
    with pair.peer.held():
        received = message.recv(bytearray(RENDEZVOUS))
        ours.close(force=True).wait(TIMEOUT)
    assert received.status is pyucp.Status.CANCELED
    assert pair.until(lambda: theirs.errors)[0] in LOST
    pair.wait(sent, check=False)
    pair.exchange(pair.connect_ours("peer"), pair.connect_theirs("peer"))


def test_the_forced_close_of_libucp_leaves_our_worker_usable(pair):
    theirs = pair.connect_theirs("peer")
    sent = theirs.tag_send(noise(RENDEZVOUS), 1)
    pair.until(lambda: pair.worker.tag_probe(1) is not None)
    pair.wait(theirs.close(force=True))
    assert pair.wait(sent, check=False).status == pyucp.Status.CANCELED
    received = pair.worker.tag_recv(bytearray(RENDEZVOUS), 1)
    pair.to_pyucp(pair.connect_theirs("peer"), RENDEZVOUS)
    pair.peer.close()
    with pytest.raises(pyucp.ConnectionReset):
        received.wait(TIMEOUT)


@both_modes
@wired_or_not
def test_libucp_ignores_the_goodbye_of_a_closing_worker(start_worker, start_peer, wired, error_mode):
    """A closing pyucp worker sends a tcp KEEPALIVE with a body, which libucp never does."""
    pair = Pair(start_worker(), start_peer())
    ours, theirs = pair.connect_ours(error_mode), pair.connect_theirs(error_mode)
    pair.to_pyucp(theirs, SINGLE, sync=wired)
    ours.tag_send(b"last words", 1)
    pair.worker.close(TIMEOUT)
    assert pair.peer.wait(pair.peer.tag_recv(10, 1)).data == b"last words"
    if error_mode == "peer":
        assert pair.peer.wait_until(lambda: theirs.errors)[0] in LOST
    successor = Pair(start_worker(), pair.peer)
    successor.exchange(successor.connect_ours(), successor.connect_theirs())
    assert pair.peer.complaints() == []


@both_modes
@pytest.mark.parametrize("threshold", ["0", "inf"], ids=["rendezvous", "eager"])
def test_a_libucp_killed_mid_message_fails_our_receive(start_worker, start_peer, threshold, error_mode):
    """Rule 80, where libucp itself would wait for ever."""
    pair = Pair(start_worker(), start_peer(RNDV_THRESH=threshold))
    theirs, buffer = pair.connect_theirs(error_mode), bytearray(LARGEST)
    pair.to_pyucp(theirs, SINGLE, sync=True)
    received, unrelated = pair.worker.tag_recv(buffer, 1), pair.worker.tag_recv(bytearray(1), 2)
    pair.peer.hold()
    theirs.tag_send(noise(LARGEST), 1)

    def begun():
        pair.peer.progress()  # stops at a full socket, far short of the whole message
        return buffer[:64] == start

    start = noise(LARGEST)[:64]
    pair.until(begun)
    pair.peer.kill()
    with pytest.raises(pyucp.ConnectionReset):
        received.wait(TIMEOUT)
    assert unrelated.cancel()


@both_modes
def test_a_killed_libucp_fails_all_that_waits_on_it_and_nothing_else(start_worker, start_peer, error_mode):
    worker = start_worker(RNDV_THRESH="256k")
    pair, other = Pair(worker, start_peer()), Pair(worker, start_peer())
    ours, spared = pair.connect_ours(error_mode), other.connect_ours(error_mode)
    pair.to_libucp(ours, SINGLE, sync=True)
    pair.peer.hold()
    waiting = [ours.tag_send(noise(RENDEZVOUS), 1), ours.tag_send(b"x", 2, sync=True), ours.flush()]
    pair.peer.kill()
    for request in waiting:
        with pytest.raises(pyucp.ConnectionReset):
            request.wait(TIMEOUT)
    other.to_libucp(spared, RENDEZVOUS)
    assert ([type(error) for error in pair.errors], other.errors) == ([pyucp.ConnectionReset], [])
