"""Field case 6: each way in which a connection cannot be made has a message of its own.

A server that insists on another error mode takes libucp, and is among the interop tests.
"""

import socket

import pytest

import pyucp
from tests.support import TIMEOUT, assert_reaches, progress_until


@pytest.fixture
def taken_port():
    """A socket that holds a port, and does not listen yet."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder


def failure(worker, target):
    """The error of a connection, which its queued send and its handler must share."""
    errors = []
    endpoint = worker.connect(target, on_error=lambda _, error: errors.append(error))
    send = endpoint.tag_send(b"queued", 1)
    with pytest.raises(pyucp.UcpError) as ready:
        endpoint.ready().wait(TIMEOUT)
    with pytest.raises(pyucp.UcpError) as sent:
        send.result()
    assert errors == [ready.value] == [sent.value]
    return ready.value


def test_a_port_with_no_listener_and_a_second_try_once_there_is_one(pair, taken_port):
    client, server = pair
    target = taken_port.getsockname()
    error = failure(client, target)
    assert isinstance(error, pyucp.Unreachable)
    assert f"127.0.0.1:{target[1]}" in str(error)
    assert "nothing listens" in str(error)
    taken_port.close()
    server.listen(*target).accept()
    assert_reaches(client.connect(target), server)


def test_a_server_that_stays_silent_ends_at_the_timeout(pair, taken_port):
    taken_port.listen()
    endpoint = pair[0].connect(taken_port.getsockname())
    ready, send = endpoint.ready(), endpoint.tag_send(b"queued", 1)
    progress_until(lambda: "says nothing" in ready.explain(), pair[0])
    for request in ready, send:
        with pytest.raises(TimeoutError, match=rf"127.0.0.1:{taken_port.getsockname()[1]}.*says nothing"):
            request.wait(0.05)
    endpoint.close(force=True)
    assert send.status is pyucp.Status.CANCELED


@pytest.mark.parametrize(
    ("answer", "kind", "cause"),
    [(b"", pyucp.Unreachable, "no reply.*error mode"), (b"SSH-2.0-x\r\n", pyucp.ProtocolError, "not speak UCX.*SSH")],
)
def test_a_server_that_hangs_up_or_speaks_another_protocol(pair, taken_port, answer, kind, cause):
    taken_port.listen()
    taken_port.settimeout(TIMEOUT)
    ready = pair[0].connect(taken_port.getsockname()).ready()
    with taken_port.accept()[0] as served:
        served.sendall(answer)
        served.shutdown(socket.SHUT_WR)
        with pytest.raises(kind, match=rf"127.0.0.1:{taken_port.getsockname()[1]}.*{cause}"):
            ready.wait(TIMEOUT)


def test_a_worker_with_no_transport_in_common(make_context):
    lonely, worker = make_context(TLS="self").create_worker(), make_context().create_worker()
    with pytest.raises(pyucp.Unreachable, match=r"(?s)has tcp/lo; that one has self.*none in common"):
        worker.connect(lonely.address)


def test_a_different_error_mode_is_no_obstacle_to_a_pyucp_server(pair):
    client, server = pair
    listener = server.listen(on_request=lambda request: request.accept())
    for error_mode in "none", "peer":
        assert_reaches(client.connect((listener.host, listener.port), error_mode=error_mode), server)


def test_a_name_that_cannot_have_an_address(pair):
    error = failure(pair[0], ("two..dots", 80))  # refused before any name server is asked
    assert isinstance(error, pyucp.Unreachable)
    assert "'two..dots' has no address" in str(error)


def test_an_address_family_that_the_settings_leave_out(make_context):
    assert "UCX_TCP_AF_PRIO=inet" in str(failure(make_context(TCP_AF_PRIO="inet").create_worker(), "[::1]:1"))
