"""The examples that are peers of another project's program, each against that program."""

import string
import sys
import time
from pathlib import Path

import pytest

from tests.interop.stock import PATIENCE, build_example, need_ucxx

EXAMPLES = Path(__file__).parents[2] / "examples"
CLIENT_SERVER = (sys.executable, EXAMPLES / "client_server.py")
CASES = [
    ("stream", 16),
    ("tag", 1 << 20),
    ("am", 16),
    *(pytest.param(*case, marks=pytest.mark.slow) for case in [("stream", 100_000), ("tag", 16), ("am", 1 << 20)]),
]


@pytest.fixture
def stock(install):
    """Line-buffered, since its server never exits."""
    return "stdbuf", "-oL", build_example(install.example("ucp_client_server.c"), install.prefix)


@pytest.fixture
def answers(install):
    return "FIN message" in install.example("ucp_client_server.c").read_text()


def greeting(size):
    return (string.ascii_uppercase * (size // 26 + 1))[: size - 1]


@pytest.mark.parametrize(("kind", "size"), CASES)
def test_client_of_the_stock_ucp_client_server(sandbox, install, stock, answers, kind, size):
    if install.release < (1, 13):
        pytest.skip("this server closes by force and stops making progress, so no client's orderly close can end")
    flags = ("-c", kind, "-s", size)
    server = sandbox.serve(*stock, *flags)
    client = sandbox.start(*CLIENT_SERVER, "-a", "127.0.0.1", *flags, *([] if answers else ["--no-fin"]))

    assert client.succeeds().split() == ([greeting(size)] if answers else [])
    deadline = time.monotonic() + PATIENCE
    while server.output.count("Waiting for connection") < 2:
        assert time.monotonic() < deadline, server.output
        time.sleep(0.01)
    assert f"UCP TEST SUCCESS -------\n\n{greeting(size)}.\n" in server.output
    assert " UCX  " not in server.output


@pytest.mark.parametrize(("kind", "size"), CASES)
def test_server_of_the_stock_ucp_client_server(sandbox, stock, answers, kind, size):
    flags = ("-c", kind, "-s", size, "-i", 3)
    server = sandbox.serve(*CLIENT_SERVER, *flags, *([] if answers else ["--no-fin"]))
    client = sandbox.start(*stock, "-a", "127.0.0.1", *flags)

    assert server.succeeds().splitlines()[1:] == [greeting(size)] * 3
    assert ("received FIN message" in client.succeeds()) == answers


@pytest.mark.parametrize(("server_name", "client_name"), [("ucxx", "pyucp"), ("pyucp", "ucxx")])
def test_peer_of_a_ucxx_program(sandbox, server_name, client_name):
    need_ucxx()
    programs = {"ucxx": EXAMPLES / "ucxx_program.py", "pyucp": EXAMPLES / "ucxx_peer.py"}
    quiet = {"UCX_WARN_UNUSED_ENV_VARS": "n"}  # ucxx sets one that its libucp has no use for without a GPU
    server = sandbox.serve(sys.executable, programs[server_name], **quiet)
    client = sandbox.start(sys.executable, programs[client_name], "127.0.0.1", **quiet)

    assert f"{client_name} got sums up to {sum(range(1 << 18))}\n" in client.succeeds()
    assert f"{server_name} served {client_name}\n" in server.succeeds()
