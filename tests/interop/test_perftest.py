"""`pyucp perftest` as the client and the server of the stock `ucx_perftest`."""

import sys

import pytest

PYUCP = (sys.executable, "-m", "pyucp", "perftest")
SHORT = ("-n", 20, "-w", 3)

QUICK = {  # and the UCX_TLS of each. The slow run has every case over both
    "-t tag_lat -s 8": "all",
    "-t tag_bw -s 1048576": "tcp",
    "-t tag_sync_bw -s 8 -C -U -O 4": "tcp",
    "-t ucp_put_lat -s 8": "all",
    "-t ucp_get -s 100000": "tcp",
    "-t ucp_cswap -s 8": "tcp",
    "-t stream_bw -s 100000": "tcp",
    "-t ucp_am_bw -s 1048576": "all",
}
MORE = [
    "-t stream_bw -s 8",
    "-t stream_lat -s 1048576",
    "-t stream_lat -s 8 -r recv_data",
    "-t tag_bw -s 0 -w 0",
    "-t tag_bw -s 100 -w 1000000",
    "-t tag_bw -s 8 -e",
    "-t tag_lat -s 0 -E poll",
    "-t tag_lat -s 1048576 -E sleep",
    "-t tag_sync_bw -s 1048576",
    "-t tag_sync_lat -s 100000 -e",
    "-t tag_sync_lat -s 8",
    "-t ucp_add -s 4",
    "-t ucp_add -s 8",
    "-t ucp_am_bw -s 0",
    "-t ucp_am_lat -s 1048576",
    "-t ucp_am_lat -s 8 -H 24",
    "-t ucp_cswap -s 4",
    "-t ucp_fadd -s 4",
    "-t ucp_fadd -s 8",
    "-t ucp_get -s 1 -O 8",
    "-t ucp_put_bw -s 1 -e",
    "-t ucp_put_bw -s 100000",
    "-t ucp_put_lat -s 100000",
    "-t ucp_swap -s 4",
    "-t ucp_swap -s 8",
]
CASES = [
    pytest.param(flags, tls, marks=[] if QUICK.get(flags) == tls else pytest.mark.slow)
    for flags in [*QUICK, *MORE]
    for tls in ("tcp", "all")
]


@pytest.fixture
def stock(install, release):
    return install.program("ucx_perftest")


@pytest.fixture
def release(install):
    if (1, 13) <= install.release < (1, 17):
        return "1.13"
    if install.release >= (1, 21):
        return "1.22"
    pytest.skip(f"the ucx_perftest of {install.version} has a parameter block of its own")


def final_iterations(output):
    (line,) = (line for line in output.splitlines() if line.startswith("Final:"))
    return int(line.split()[1])


@pytest.mark.parametrize(("flags", "tls"), CASES)
def test_client_of_the_stock_server(sandbox, stock, release, flags, tls):
    server = sandbox.serve(stock, UCX_TLS=tls)
    client = sandbox.start(*PYUCP, "127.0.0.1", "--peer-release", release, *SHORT, *flags.split(), UCX_TLS=tls)

    assert final_iterations(client.succeeds()) == 20
    words = server.succeeds().split()
    assert words[words.index("size:") + 1] == flags.split()[3]


@pytest.mark.parametrize(("flags", "tls"), CASES)
def test_server_of_the_stock_client_whose_release_it_recognises(sandbox, stock, flags, tls):
    server = sandbox.serve(*PYUCP, UCX_TLS=tls)
    client = sandbox.start(stock, "127.0.0.1", *SHORT, *flags.split(), UCX_TLS=tls)

    assert f"Message size: {flags.split()[3]}\n" in server.succeeds()
    assert final_iterations(client.succeeds()) == 20


def test_sweep_says_that_the_stock_server_runs_one_test(sandbox, stock, release, tmp_path):
    server = sandbox.serve(stock)
    flags = ("-t", "tag_lat", "--plot", tmp_path / "sweep.png", "--peer-release", release, *SHORT)
    client = sandbox.start(*PYUCP, "127.0.0.1", *flags)

    assert client.wait() == 1
    assert "--plot needs `pyucp perftest` as the server" in client.output
    server.succeeds()


def test_table_has_the_stock_columns(sandbox, stock):
    flags = ("-l", "-t", "tag_lat", *SHORT)
    ours, theirs = sandbox.start(*PYUCP, *flags), sandbox.start(stock, *flags)

    def titles(program):
        rows = [line for line in program.succeeds().splitlines() if "(usec)" in line or "# iterations" in line]
        return [[(len(cell), cell.strip()) for cell in row.split("|")] for row in rows]

    assert titles(ours) == titles(theirs) != []


def test_wrong_release_is_a_message_that_names_the_right_one(sandbox, stock, release):
    wrong = {"1.13": "1.22", "1.22": "1.13"}[release]
    server = sandbox.serve(stock)
    client = sandbox.start(*PYUCP, "127.0.0.1", "-t", "tag_lat", "--peer-release", wrong, "--timeout", 1)

    assert client.wait() == 1
    assert f"pass --peer-release {release}" in client.output
    assert server.wait() > 0  # it neither hangs nor crashes


def test_refusal_reaches_the_stock_client(sandbox, stock):
    server = sandbox.serve(*PYUCP)
    client = sandbox.start(stock, "127.0.0.1", "-t", "tag_bw", "-D", "iov", "-s", "8,8")

    assert server.wait() == 1
    assert "scatter-gather layout (-D)" in server.output
    assert client.wait() > 0
    assert "Unsupported operation" in client.output
