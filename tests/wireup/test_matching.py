"""The n-th endpoint of one side pairs with the n-th of the other, in whatever order they are made and used."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyucp
from tests.support import SINGLE, TIMEOUT, assert_reaches, connected, pattern, run_idle


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_endpoints_may_be_used_in_any_order_and_pair_by_number(pair, order):
    a, b = pair
    there = [a.connect(b.address) for _ in range(3)]
    for index in order:
        assert_reaches(there[index], b, SINGLE)
    back = [b.connect(a.address) for _ in range(3)]
    for endpoint in back:
        assert_reaches(endpoint, a, SINGLE)

    there[1].tag_send(b"", 1, sync=True)
    there[1].close(force=True)
    run_idle(a, b)
    assert [endpoint.ready().status for endpoint in back] == [0, pyucp.Status.CONNECTION_RESET, 0]


def test_a_worker_may_have_several_endpoints_to_itself_over_tcp(make_context):
    worker, _, _ = connected(make_context)
    for endpoint in [worker.connect(worker.address) for _ in range(3)][::-1]:
        assert_reaches(endpoint, worker)
        endpoint.close().wait(TIMEOUT)


steps = st.tuples(
    st.sampled_from(["connect", "eager", "sync", "rendezvous", "close", "progress", "progress"]),
    st.integers(0, 1),
    st.integers(0, 3),
)


@settings(max_examples=150)
@given(st.lists(steps, min_size=4, max_size=40))
def test_every_message_arrives_however_connects_sends_and_closes_interleave(steps):
    with pyucp.Context({"TLS": "tcp", "RNDV_THRESH": "50"}) as context:
        workers = context.create_worker(), context.create_worker()
        endpoints, requests, expected = ([], []), [], []
        for tag, (step, side, index) in enumerate(steps):
            worker, peer, own = workers[side], workers[1 - side], endpoints[side]
            if step == "progress":
                worker.progress()
                continue
            if step == "connect" or not own:
                own.append(worker.connect(peer.address))
            if step == "close":
                requests.append(own.pop(index % len(own)).close())
            elif step != "connect":
                data = pattern(100 if step == "rendezvous" else 8, tag)
                expected.append((bytearray(len(data)), data))
                requests.append(own[index % len(own)].tag_send(data, tag, sync=step == "sync"))
                requests.append(peer.tag_recv(expected[-1][0], tag))
        pyucp.wait_all(requests, TIMEOUT)
        assert all(buffer == data for buffer, data in expected)
