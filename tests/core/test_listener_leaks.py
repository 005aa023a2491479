"""A connection request gives its descriptors back however it ends."""

import pytest

import pyucp
from tests.support import TIMEOUT, descriptors, progress_until, run_idle


@pytest.fixture(params=[{}, {"KEY": "a key of sufficient length"}], ids=["no key", "key"])
def sides(request, make_context):
    context = make_context(**request.param)
    return context.create_worker(), context.create_worker()


@pytest.mark.parametrize(
    "on_request", [lambda request: request.reject(), lambda request: None], ids=["said", "dropped"]
)
def test_a_request_that_is_rejected_or_dropped(sides, on_request):
    client, server = sides
    listener = server.listen(on_request=on_request)
    before = descriptors()
    with pytest.raises(pyucp.Rejected):
        client.connect(("127.0.0.1", listener.port)).ready().wait(TIMEOUT)
    progress_until(lambda: descriptors() <= before, client, server)


@pytest.mark.parametrize("seen", [True, False])
@pytest.mark.parametrize("rounds", range(5))
def test_a_client_that_gives_up_on_an_answer(sides, seen, rounds):
    client, server = sides
    kept = []
    listener = server.listen(on_request=kept.append if seen else None)
    before = descriptors()
    endpoint = client.connect(("127.0.0.1", listener.port))
    for _ in range(rounds):
        client.progress()
        server.progress()
    endpoint.close().wait(TIMEOUT)
    run_idle(client, server)
    assert descriptors() <= before


def test_a_dropped_listener_closes_and_rejects_those_who_wait(sides):
    client, server = sides
    before = descriptors()
    listener = server.listen()
    ready = client.connect(("127.0.0.1", listener.port)).ready()
    run_idle(client, server)
    del listener
    with pytest.raises(pyucp.Rejected):
        ready.wait(TIMEOUT)
    assert descriptors() <= before


def test_a_dropped_listener_that_can_still_take_a_client_stays_open(sides):
    client, server = sides
    listener, accepted = server.listen(), []
    ports = listener.port, server.listen(on_request=lambda request: accepted.append(request.accept())).port
    accept = listener.accept()
    del listener
    descriptors()  # which collects the garbage
    endpoints = [client.connect(("127.0.0.1", port)) for port in ports]
    pyucp.wait_all([accept, *(endpoint.ready() for endpoint in endpoints)], TIMEOUT)
    assert len(accepted) == 1
