"""A client hears that its socket is connected before the server's worker has made any progress."""

import pytest

import pyucp
from tests.support import TIMEOUT, progress_until, reserved_port, run_idle

with_and_without_key = pytest.mark.parametrize("config", [{}, {"KEY": "a key of sufficient length"}], ids=["", "key"])


@with_and_without_key
def test_each_callback_runs_once_though_the_server_is_busy(make_context, config):
    server, client = make_context(**config).create_worker(), make_context(**config).create_worker()
    listener, calls = server.listen(), []
    endpoint = client.connect(("127.0.0.1", listener.port))
    endpoint._link.wiring.when_dialled(lambda: calls.append("early"))
    assert calls == []
    progress_until(lambda: calls, client)
    endpoint._link.wiring.when_dialled(lambda: calls.append("late"))
    progress_until(lambda: "late" in calls, client)
    accept = listener.accept()
    progress_until(lambda: accept.done, server, client)
    run_idle(server, client)
    assert calls == ["early", "late"]


@with_and_without_key
def test_no_callback_runs_if_nothing_listens(make_context, config):
    client, calls = make_context(**config).create_worker(), []
    with reserved_port() as port:
        endpoint = client.connect(("127.0.0.1", port))
        endpoint._link.wiring.when_dialled(lambda: calls.append(True))
        with pytest.raises(pyucp.Unreachable):
            endpoint.ready().wait(TIMEOUT)
    run_idle(client)
    assert calls == []
