"""No handshake fails because one side computes between two of its steps."""

import pytest

from pyucp.transports.tcp import sockets
from tests.support import assert_reaches, progress_until, run_idle


@pytest.mark.parametrize("busy", ["client", "server", "both"])
@pytest.mark.parametrize("host", ["near", "far"])
@pytest.mark.parametrize("key", [{}, {"KEY": "a key of sufficient length"}], ids=["no key", "key"])
@pytest.mark.parametrize("route", ["worker address", "socket address"])
@pytest.mark.parametrize("data_dialler", ["client", "server"])
def test_a_side_that_computes_between_all_its_rounds_still_connects(
    make_context, monkeypatch, skip_ahead, data_dialler, route, key, host, busy
):
    if host == "far":  # no dial is answered while the call that made it still waits
        monkeypatch.setattr(sockets, "connects_promptly", lambda sock: False)
    workers = [make_context(TCP_MAX_CONN_RETRIES="1", **key).create_worker() for _ in range(2)]
    workers.sort(key=lambda worker: worker._interfaces[0].listening, reverse=data_dialler == "server")
    client, server = workers
    listener = server.listen(on_request=lambda request: accepted.append(request.accept()))
    accepted = []
    endpoint = client.connect(server.address if route == "worker address" else ("127.0.0.1", listener.port))
    buffer = bytearray(5)
    send, receive = endpoint.tag_send(b"hello", 1), server.tag_recv(buffer, 1)
    slow = {"client": [client], "server": [server], "both": workers}[busy]
    prompt = [worker for worker in workers if worker not in slow]
    for _ in range(12):
        run_idle(*prompt)
        skip_ahead(12)
        run_idle(*prompt)
        for worker in slow:
            worker.progress()
    progress_until(lambda: send.done, client, server)
    send.result()
    progress_until(lambda: receive.done, client, server)
    assert buffer == b"hello"
    assert_reaches(endpoint, server)
