"""The examples that need nothing but pyucp, run as their docstrings say."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pyucp
from tests.support import reserved_port

EXAMPLES = Path(__file__).parents[1] / "examples"
PATIENCE = 60


def run(*argv, **settings):
    command = [sys.executable, *map(str, argv)]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=PATIENCE)


@contextlib.contextmanager
def serving(name, *flags):
    """Yields the process and its port."""
    command = [sys.executable, EXAMPLES / name, "-p", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            *_, host, _, port = server.stderr.readline().split()
            assert host == "127.0.0.1"
            yield server, int(port)
        finally:
            server.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="needs the selector loop, and SIGINT")
def test_echo_serves_many_clients_at_once_and_outlives_a_rude_one():
    words = ["one", "two", "x" * 100_000]
    with serving("echo.py") as (server, port), pyucp.Context() as context:
        worker = context.create_worker()
        silent, rude = worker.connect(("127.0.0.1", port)), worker.connect(("127.0.0.1", port))
        pyucp.wait_all([silent.ready(), rude.stream_send(b"?"), rude.stream_recv(bytearray(1))], PATIENCE)
        rude.close(force=True)

        client = run(EXAMPLES / "echo.py", "-p", port, *words)
        assert (client.stdout.split(), client.stderr) == (words, "")
        server.send_signal(signal.SIGINT)
        with pytest.raises(pyucp.ConnectionReset):
            silent.stream_recv(bytearray(1)).wait(PATIENCE)
        assert (server.communicate(timeout=PATIENCE)[1], server.returncode) == ("", 0)

    with reserved_port() as port:
        refused = run(EXAMPLES / "echo.py", "-p", port, "anyone?")
    assert refused.returncode == 1
    assert refused.stderr.startswith("error: ")
    assert "Traceback" not in refused.stderr


@pytest.mark.parametrize("kind", ["stream", "am"])
def test_client_server_is_its_own_peer(kind):
    with serving("client_server.py", "-c", kind, "-i", "2") as (server, port):
        client = run(EXAMPLES / "client_server.py", "-a", "127.0.0.1", "-p", port, "-c", kind, "-i", 2)
        assert (client.stdout.split(), client.stderr) == (["ABCDEFGHIJKLMNO"], "")
        assert server.communicate(timeout=PATIENCE) == ("ABCDEFGHIJKLMNO\n" * 2, "")


@pytest.mark.parametrize("transports", ["all", "tcp"])
def test_shmem_counter_loses_no_update(transports):
    done = run("-m", "pyucp", "run", "-n", 3, EXAMPLES / "shmem_counter.py", UCX_TLS=transports)

    assert done.returncode == 0, done.stderr
    assert f"150 tickets, drawn once each, add up to {sum(range(150))}" in done.stdout
