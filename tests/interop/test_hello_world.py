"""`examples/hello_world.py` against UCX's `ucp_hello_world.c`, and against itself."""

import string
import subprocess
import sys
from pathlib import Path

import pytest

from tests.interop.stock import PATIENCE, build_example

EXAMPLE = (sys.executable, Path(__file__).parents[2] / "examples" / "hello_world.py")
SIZES = [16, 1 << 20]  # eager, and rendezvous


@pytest.fixture
def stock(install):
    return build_example(install.example("ucp_hello_world.c"), install.prefix)


def greeting(size):
    return "".join(string.ascii_uppercase[index % 26] for index in range(size - 1))


@pytest.mark.parametrize("size", SIZES)
def test_client_of_the_stock_server(sandbox, stock, size):
    server = sandbox.serve(stock, "-s", size)
    client = sandbox.start(*EXAMPLE, "-n", "127.0.0.1")

    assert client.succeeds().splitlines() == [greeting(size)]
    server.succeeds()


@pytest.mark.parametrize("size", SIZES)
def test_server_of_the_stock_client(sandbox, stock, size):
    server = sandbox.serve(*EXAMPLE, "-s", size)
    client = sandbox.start(stock, "-n", "127.0.0.1", "-s", size)

    server.succeeds()
    assert greeting(size) in client.succeeds().splitlines()


def test_peer_of_itself_on_loopback_alone():
    with subprocess.Popen([*EXAMPLE, "-p", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            *_, host, _, port = server.stderr.readline().split()
            assert host == "127.0.0.1"
            client = subprocess.run([*EXAMPLE, "-n", host, "-p", port], capture_output=True, timeout=PATIENCE)
            assert (client.returncode, client.stdout.split(), client.stderr) == (0, [b"ABCDEFGHIJKLMNO"], b"")
            assert server.wait(PATIENCE) == 0
        finally:
            server.kill()
