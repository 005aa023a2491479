"""Active messages against real libucp, each way."""

import pytest

import pyucp
from pyucp import Status
from tests.interop.peers import FRAGMENTED, LARGEST, RENDEZVOUS, SINGLE, TIMEOUT, Pair, noise, thirds
from tests.interop.routes import SWEEP, every_route, wired


class Mail:
    """Both sides have a handler for id 7, since old releases crash without one."""

    def __init__(self, pair, route):
        self.pair, self.our_inbox, self.their_inbox = pair, [], pair.peer.am_inbox(7)
        pair.worker.set_am_handler(7, self.our_inbox.append)
        self.ours, self.theirs = wired(pair, route)

    def at_pyucp(self):
        return self.pair.until(lambda: self.our_inbox).pop()

    def at_libucp(self):
        return self.pair.until(self.their_inbox.take)

    def to_libucp(self, size, header=b"", reply=False, iov=False, **options):
        data = noise(size)
        sent = self.ours.am_send(7, header, [data[:5], b"", data[5:]] if iov else data, reply=reply, **options)
        message = self.at_libucp()
        received = message.data
        if received is None:
            received = self.pair.wait(message.recv(thirds(size) if iov else size)).data
        assert (message.header, message.length, received == data) == (header, size, True)
        assert message.reply_ep is (self.theirs if reply else None)
        sent.wait(TIMEOUT)
        return message

    def to_pyucp(self, size, header=b"", reply=False, iov=False, **options):
        data, buffer = noise(size), bytearray(size)
        sent = self.theirs.am_send(7, header, [data[:5], b"", data[5:]] if iov else data, reply=reply, **options)
        message = self.at_pyucp()
        assert message.recv(buffer).wait(TIMEOUT) == size
        assert (message.header, message.length, buffer == data) == (header, size, True)
        assert message.reply_ep is (self.ours if reply else None)
        self.pair.wait(sent)
        return message


@every_route
def test_rules_45_and_48_every_size_goes_each_way_with_any_header(pair, route):
    mail = Mail(pair, route)
    longest = noise(min(pair.worker.max_am_header, pair.peer.max_am_header), 1)
    for send in mail.to_libucp, mail.to_pyucp:
        for size in SWEEP:
            send(size)
            if size < LARGEST:
                send(size, b"header", reply=True)
        for size in 0, SINGLE, FRAGMENTED, RENDEZVOUS:
            send(size, longest, reply=bool(size))
            send(size, b"h", iov=True)
    assert (pair.errors, mail.theirs.errors) == ([], [])


@pytest.mark.parametrize("protocol", ["rndv", "eager"])
def test_rule_52_either_protocol_serves_any_size(start_worker, start_peer, protocol):
    peer = start_peer(tolerate=["ucp_am_bufs"])  # 1.13 leaks the descriptor of an empty rendezvous
    mail = Mail(Pair(start_worker(), peer), "address")
    for size in 0, 8, FRAGMENTED, RENDEZVOUS:
        messages = [send(size, b"header", protocol=protocol) for send in (mail.to_libucp, mail.to_pyucp)]
        assert [message.data is None for message in messages] == [protocol == "rndv"] * 2


def test_rule_50_a_rendezvous_is_declined_refused_or_truncated(pair):
    mail = Mail(pair, "address")
    answers = [
        (lambda message: message.decline(), Status.OK),
        (lambda message: message.decline(Status.REJECTED), Status.REJECTED),
        (lambda message: message.recv(bytearray(1)), Status.OK),
        (lambda message: None, Status.OK),
    ]
    for answer, status in answers:
        sent = mail.theirs.am_send(7, data=noise(RENDEZVOUS))
        answer(mail.at_pyucp())
        assert pair.wait(sent, check=False).status == status
    sent = mail.ours.am_send(7, data=noise(LARGEST))
    message = mail.at_libucp()
    assert not sent.done
    message.decline()
    assert sent.wait(TIMEOUT) is None
    mail.to_libucp(RENDEZVOUS)


def test_rule_53_a_rendezvous_with_no_handler_fails_its_sender(start_worker, start_peer, install):
    pair = Pair(start_worker(RNDV_THRESH="0"), start_peer(tolerate=["id : 8"]))
    mail = Mail(pair, "address")
    assert pair.wait(mail.theirs.am_send(8, data=noise(RENDEZVOUS)), check=False).status == Status.INVALID_PARAM
    if install.release >= (1, 22):  # the older ones crash
        with pytest.raises(pyucp.InvalidParam, match="refused"):
            mail.ours.am_send(8, data=b"x").wait(TIMEOUT)


def test_rule_48_libucp_replies_on_an_endpoint_that_its_user_never_made(pair):
    inbox, answers = pair.peer.am_inbox(7), []
    pair.worker.set_am_handler(7, answers.append)
    ours = pair.connect_ours()
    ours.am_send(7, b"ping", reply=True)
    pair.wait(pair.until(inbox.take).reply_ep.am_send(7, b"pong", reply=True))
    assert [(message.header, message.reply_ep) for message in pair.until(lambda: answers)] == [(b"pong", ours)]
