"""pyucp and real libucp, over libucp's own rc_verbs."""

import pytest

import pyucp
from pyucp.transports.verbs.credits import WINDOW
from tests.interop import test_am, test_rma
from tests.interop.peers import Pair, noise
from tests.support import progress_until
from tests.verbs.device.support import BURST, LARGEST, TIMEOUT, over_verbs, registrations, verbs_channel

QUICK = [0, 8, 8247, 8248, 300_000]  # a frame holds 8247 bytes of a tagged message
FULL = [*QUICK, 1, 120, 8160, 8255, 8256, 8257, 20_000, 65_537, (2 << 20) + 1, LARGEST]


class Link:
    """`first` says who connects first. The other does so only when that has been answered, unless it is "both"."""

    def __init__(self, context, peer, first, error_mode=None):
        self.context, self.peer, self.error_mode = context, peer, error_mode
        self.pair = pair = Pair(context.create_worker(), peer)
        self.inboxes = [], peer.am_inbox(7)
        pair.worker.set_am_handler(7, self.inboxes[0].append)
        if first == "pyucp":
            self.ours = pair.connect_ours(error_mode)
            pair.to_libucp(self.ours, 8)
            self.theirs = pair.connect_theirs(error_mode)
        elif first == "libucp":
            self.theirs = pair.connect_theirs(error_mode)
            pair.to_pyucp(self.theirs, 8)
            self.ours = pair.connect_ours(error_mode)
        else:
            with peer.held():
                self.theirs, self.ours = pair.connect_theirs(error_mode), pair.connect_ours(error_mode)
        pair.to_libucp(self.ours, 8)
        pair.to_pyucp(self.theirs, 8)

    def tags(self, sizes):
        with over_verbs(2 * sum(sizes)):
            for number, size in enumerate(sizes):
                self.pair.to_libucp(self.ours, size, sync=number % 3 == 1, unexpected=number % 2 == 1)
                self.pair.to_pyucp(self.theirs, size, sync=number % 3 == 1, unexpected=number % 2 == 1)

    def active_messages(self, sizes):
        mail = test_am.Mail.__new__(test_am.Mail)  # its own constructor would connect again
        mail.pair, mail.ours, mail.theirs = self.pair, self.ours, self.theirs
        mail.our_inbox, mail.their_inbox = self.inboxes
        with over_verbs(2 * sum(sizes)):
            for size in sizes:
                mail.to_libucp(size, b"header", reply=True)
                mail.to_pyucp(size, b"header", reply=True)

    def streams(self, sizes):
        with over_verbs(2 * sum(sizes)):
            for size in filter(None, sizes):
                data, buffer = noise(size), bytearray(size)
                self.ours.stream_send(data).wait(TIMEOUT)
                assert self.pair.wait(self.theirs.stream_recv(size, waitall=True)).data == data
                received = self.ours.stream_recv(buffer, waitall=True)
                self.pair.wait(self.theirs.stream_send(data))
                assert (received.wait(TIMEOUT), buffer == data) == (size, True)

    def memory(self, sizes):
        theirs = self.peer.mem_map(max(sizes) + 2)
        with self.context.mem_map(bytearray(max(sizes) + 2)) as ours, over_verbs(4 * sum(sizes)):
            test_rma.check_our_puts_and_gets(self.ours, theirs, sizes)
            test_rma.check_their_puts_and_gets(self.pair, self.theirs, ours, sizes)
            test_rma.check_our_atomics(self.ours, theirs)
            if self.error_mode != "peer" or self.peer.install.release < (1, 22):  # which then finds no protocol
                test_rma.check_their_atomics(self.pair, self.theirs, ours)

    def bursts(self):
        """Each side runs out of credit, since the other reads nothing until all is posted."""
        data = noise(BURST * 8247)
        with self.peer.held():
            sends = [self.ours.stream_send(data[at : at + 8]) for at in range(0, BURST * 8, 8)]
            assert not sends[-1].done
        pyucp.wait_all(sends, TIMEOUT)
        assert self.pair.wait(self.theirs.stream_recv(BURST * 8, waitall=True)).data == data[: BURST * 8]
        sent, buffer = self.theirs.stream_send(data), bytearray(len(data))
        assert not sent.done
        self.ours.stream_recv(buffer, waitall=True).wait(TIMEOUT)
        assert buffer == data
        self.pair.wait(sent)

    def everything(self, sizes):
        assert set(self.ours.transports) == {"rc_verbs"}, self.ours.explain()
        assert "rc_verbs/" in self.theirs.explain()
        for family in self.tags, self.active_messages, self.streams, self.memory:
            family(sizes)

    def close(self):
        assert (self.pair.errors, self.theirs.errors) == ([], [])
        self.ours.close().wait(TIMEOUT)
        self.pair.wait(self.theirs.close())
        self.pair.worker.close()
        assert registrations(self.context) == 0


def test_every_family_goes_each_way_and_a_killed_peer_fails_its_requests(start_peer, start_context):
    peer = start_peer()
    for first in "pyucp", "libucp":
        link = Link(start_context(), peer, first)
        link.tags([300_000])
        link.close()
    link = Link(start_context(), peer, "both")
    link.everything(QUICK)
    link.bursts()
    unmatched = [link.ours.tag_send(noise(1 << 20), 1), link.ours.tag_send(b"", 1, sync=True)]
    link.ours.flush().wait(TIMEOUT)
    peer.kill()
    for request in unmatched:
        with pytest.raises(pyucp.ConnectionReset):
            request.wait(TIMEOUT)
    assert len(link.pair.errors) == 1


def test_a_paused_libucp_is_held_back_loses_nothing_and_is_not_taken_for_dead(start_peer, start_context):
    peer = start_peer(KEEPALIVE_INTERVAL="200ms", RC_TIMEOUT="100ms")
    link = Link(start_context(KEEPALIVE_INTERVAL="200ms"), peer, "both", "peer")
    origin, data, arrived = verbs_channel(link.pair.worker)._origin, noise(BURST * 8247), bytearray()

    def read():
        while piece := link.ours.stream_recv_data():
            arrived.extend(piece)
        return len(arrived)

    origin.pause()
    sent = link.theirs.stream_send(data)
    progress_until(lambda: read() > (WINDOW - 20) * 8247, link.pair.worker)
    link.pair.to_libucp(link.ours, 8)  # sending goes on, and the frame must carry no grant
    link.pair.run_for(1.5)
    assert (read() <= WINDOW * 8247, sent.done) == (True, False)
    origin.resume()
    progress_until(lambda: read() == len(data), link.pair.worker)
    link.pair.wait(sent)
    assert arrived == data
    assert (link.pair.errors, link.theirs.errors) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("first", ["pyucp", "libucp", "both"])
def test_every_family_at_every_size(start_peer, start_context, first):
    link = Link(start_context(), start_peer(), first)
    link.everything(FULL)
    link.bursts()
    link.close()


@pytest.mark.slow
@pytest.mark.parametrize("first", ["pyucp", "libucp"])
@pytest.mark.parametrize(
    ("settings", "error_mode"),
    [({}, "peer"), ({"RNDV_SCHEME": "put_zcopy"}, None), ({"ADDRESS_VERSION": "v2"}, None)],
    ids=["peer-mode", "put", "v2"],
)
def test_other_settings(start_peer, start_context, first, settings, error_mode):
    link = Link(start_context(**settings), start_peer(**settings), first, error_mode)
    link.everything(QUICK)
    link.close()


@pytest.mark.slow
@pytest.mark.parametrize("first", ["pyucp", "libucp"])
def test_beside_shared_memory(start_peer, start_context, first):
    tls = "rc_verbs,tcp,posix,cma,self"
    link = Link(start_context(TLS=tls), start_peer(TLS=tls), first)
    link.pair.exchange(link.ours, link.theirs)
    test_rma.check_our_puts_and_gets(link.ours, link.peer.mem_map(300_002), QUICK)
    with link.context.mem_map(bytearray(300_002)) as memory:
        test_rma.check_their_puts_and_gets(link.pair, link.theirs, memory, QUICK)
    link.close()


@pytest.mark.slow
def test_libucp_reaches_mapped_memory_and_a_sent_buffer_while_pyucp_makes_no_progress(start_peer, start_context):
    link = Link(start_context(), peer := start_peer(), "both")
    with link.context.mem_map(bytearray(100_000)) as memory:
        rkey = test_rma.their_key(link.pair, link.theirs, memory)
        link.theirs.put(noise(100_000), memory.address, rkey)
        assert peer.wait(link.theirs.get(100_000, memory.address, rkey)).data == noise(100_000)
    sent = link.ours.tag_send(noise(1 << 20), 1)
    assert peer.wait(peer.tag_recv(1 << 20, 1)).data == noise(1 << 20)
    sent.wait(TIMEOUT)
    link.close()
