"""The first frames on a connection leave at once, arrive once, and reach no worker but the one that was meant."""

import itertools

import pytest

import pyucp
from tests.support import TIMEOUT, assert_reaches, progress_until, run_idle, tcp_port

SENDS = {
    "tag": lambda endpoint: endpoint.tag_send(b"x", 1),
    "large tag": lambda endpoint: endpoint.tag_send(bytes(2**22), 1),
    "am": lambda endpoint: endpoint.am_send(1, b"", b"x"),
    "stream": lambda endpoint: endpoint.stream_send(b"x"),
}


@pytest.fixture(params=[{}, {"KEY": "a key of sufficient length"}], ids=["no key", "key"])
def config(request):
    return request.param


def replace_worker(context):
    """The address of a closed worker, and the worker that has taken its port."""
    with context.create_worker() as old:
        address = old.address
    new = context.create_worker()
    assert tcp_port(new.address) == tcp_port(address)
    return address, new


@pytest.mark.parametrize("family", SENDS)
@pytest.mark.parametrize("stranger", ["is silent", "has connected", "connects too"])
@pytest.mark.parametrize("sender_ports", ["19300-19309", "19330-19339"], ids=["lower", "higher"])
def test_a_stale_address_delivers_nothing_and_fails_the_flush(make_context, config, sender_ports, stranger, family):
    sender = make_context(TCP_PORT_RANGE=sender_ports, **config).create_worker()
    stale, new = replace_worker(make_context(TCP_PORT_RANGE="19310-19329", **config))
    handled = []
    new.set_am_handler(1, handled.append)
    back = None if stranger == "is silent" else new.connect(sender.address)
    if stranger == "has connected":
        run_idle(sender, new)
    endpoint = sender.connect(stale)
    requests = [SENDS[family](endpoint), endpoint.flush()]
    progress_until(lambda: all(request.done for request in requests), sender, new)
    for request in requests:
        with pytest.raises(pyucp.Unreachable, match="another worker"):
            request.result()
    assert_reaches(sender.connect(new.address), new)
    assert_reaches(back or new.connect(sender.address), sender)
    assert (new.unexpected_messages(), handled) == ([], [])


def test_the_socket_of_a_closed_worker_does_not_get_in_the_way_of_its_successor(make_context):
    context, worker = make_context(TCP_PORT_RANGE="19340-19349"), make_context().create_worker()
    with context.create_worker() as old:
        port = tcp_port(old.address)
        old.connect(worker.address)
    new = context.create_worker()
    assert tcp_port(new.address) == port
    assert_reaches(worker.connect(new.address), new)
    assert_reaches(new.connect(worker.address), worker)


@pytest.mark.parametrize("socket", ["its own", "the peer's"])
def test_the_first_sends_arrive_with_no_progress_of_the_sender(make_context, socket):
    a, b = make_context().create_worker(), make_context().create_worker()
    if socket == "the peer's":
        back = b.connect(a.address)
        ready = back.ready()
        progress_until(lambda: ready.done, a, b)
    endpoint = a.connect(b.address)
    sends = [endpoint.tag_send(bytes([number]) * 100, 1) for number in range(50)]
    for number in range(50):
        assert bytes(b.tag_recv_alloc(1).wait(TIMEOUT).data) == bytes([number]) * 100
    pyucp.wait_all(sends, TIMEOUT)


@pytest.mark.parametrize("order", sorted(set(itertools.permutations("aaabbb"))), ids="".join)
def test_the_first_sends_of_crossing_connects_arrive_once(pair, order):
    a, b = pair
    endpoints = a.connect(b.address), b.connect(a.address)
    for tag, name in enumerate(order):
        for endpoint in endpoints:
            endpoint.tag_send(b"x", tag)
        (a if name == "a" else b).progress()
    pyucp.wait_all([endpoint.flush() for endpoint in endpoints], TIMEOUT)
    for worker in pair:
        assert [info.sender_tag for info in worker.unexpected_messages()] == list(range(6))
