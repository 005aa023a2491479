"""`pyucp perftest` against itself, against bad flags and against bad peers."""

import contextlib
import io
import json
import os
import signal
import socket
import struct
import subprocess
import sys

import attrs
import psutil
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from pyucp.cli.perftest import meter, perftest, session
from pyucp.cli.perftest.block import FIELDS, MAX_WINDOW, NEWEST, RELEASES, pack_plan, read_plan
from pyucp.cli.perftest.catalog import TESTS, Plan, WaitMode
from pyucp.cli.perftest.control import PerftestError

COMMAND = [sys.executable, "-m", "pyucp", "perftest"]
SHORT = ["-n", "50", "-w", "3"]
PATIENCE = 60
PLAN = Plan(test=TESTS["tag_lat"], size=8, iterations=10, warmup_iterations=0, window=1)

plans = st.builds(
    Plan,
    test=st.sampled_from(list(TESTS.values())),
    size=st.sampled_from([4, 8]) | st.integers(0, 1 << 20),
    iterations=st.integers(0, 2**63),
    warmup_iterations=st.integers(0, 2**63),
    window=st.integers(1, MAX_WINDOW),
    percentile=st.floats(0, 100),
    wait_mode=st.sampled_from(WaitMode),
    wildcard=st.booleans(),
    probe_first=st.booleans(),
    peer_errors=st.booleans(),
    lend_stream_data=st.booleans(),
    am_header=st.integers(0, 1000),
    copy_am_data=st.booleans(),
    more_follow=st.booleans(),
).filter(lambda plan: plan.size in plan.test.traffic.sizes)
releases = st.sampled_from(list(RELEASES.values()))


def invoke(*flags):
    return CliRunner().invoke(perftest, flags, catch_exceptions=False)


def stdout_of(*flags):
    result = invoke(*flags)
    assert result.exit_code == 0, result.output
    return result.stdout


@contextlib.contextmanager
def started(*flags, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    with subprocess.Popen([*COMMAND, *flags], text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def server(*flags):
    """A server on a free port: yields the process, its host and its port."""
    with started("-p", "0", *flags) as process:
        *_, host, _, port = process.stderr.readline().split()
        yield process, host, port


def failure_of(process):
    _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1, errors
    assert "Traceback" not in errors
    return errors


def block_with(**fields):
    block = bytearray(pack_plan(PLAN, NEWEST))
    for name, value in fields.items():
        struct.pack_into("<" + FIELDS[name][0], block, NEWEST.offsets[name], value)
    return bytes(block)


def parse(data):
    stream = io.BytesIO(data)

    def read(length):
        if len(chunk := stream.read(length)) < length:
            raise PerftestError("cut short")
        return chunk

    return read_plan(read)


# Running tests


@pytest.mark.parametrize("name", TESTS)
def test_local_runs_both_sides(name):
    size = 70000 if 70000 in TESTS[name].traffic.sizes else 8
    result = json.loads(stdout_of("--local", "-t", name, "-s", str(size), "--json", *SHORT))

    assert (result["test"], result["size"], result["iterations"]) == (name, size, 50)
    assert result["transports"]
    assert result["overall_us"] * result["overall_msg_per_s"] == pytest.approx(1e6)
    assert result["overall_mib_per_s"] == pytest.approx(result["overall_msg_per_s"] * size / 2**20)


@pytest.mark.parametrize("name", TESTS)
@pytest.mark.parametrize(
    "flags", ["-s 0", "-s 1000000 -E poll", "-s 8 -C -U -e -O 3 -r recv_data -H 9 -y", "-s 4 -w 0 -m host -T 1 -n 600"]
)
def test_one_process_is_its_own_peer(name, flags):
    result = invoke("-l", "-t", name, "--json", *SHORT, *flags.split())

    if int(flags.split()[1]) in TESTS[name].traffic.sizes:
        assert json.loads(result.stdout)["iterations"] == (600 if "-n" in flags else 50)
    else:
        assert result.exit_code == 1
        assert f"{name} takes" in result.stderr


def test_sweep_runs_each_size_on_one_server_and_draws_them(tmp_path):
    plot = tmp_path / "sweep.svg"
    with server("--json") as (process, host, port):
        table = stdout_of(host, "-p", port, "-t", "ucp_put_bw", "-s", "100", "--plot", str(plot), *SHORT)
        served = json.loads(process.communicate(timeout=PATIENCE)[0])

    assert [line.split()[:3] for line in table.splitlines()[5:]] == [[f"{n}", "B", "50"] for n in (8, 16, 32, 64, 100)]
    assert [each["size"] for each in served] == [8, 16, 32, 64, 100]
    assert "ucp_put_bw: put bandwidth" in plot.read_text()


def test_sweep_as_csv_has_a_size_column(tmp_path):
    lines = stdout_of("-l", "-t", "tag_lat", "-s", "16", "-v", "--plot", str(tmp_path / "a.png"), *SHORT).splitlines()

    assert [line.split(",")[:2] for line in lines] == [["size", "iterations"], ["8", "50"], ["16", "50"]]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("release", RELEASES)
def test_server_stays_on_loopback_and_runs_what_the_client_chose(release):
    with server("--json") as (process, host, port):
        listening = [c.laddr.ip for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]
        assert listening == ["127.0.0.1"]
        table = stdout_of(
            host, "-p", port, "-t", "tag_sync_bw", "-s", "300", "-O", "5", "--peer-release", release, *SHORT
        )
        served = json.loads(process.communicate(timeout=PATIENCE)[0])

    assert table.splitlines()[-1].split()[:2] == ["Final:", "50"]
    assert [served[key] for key in ("test", "size", "window", "iterations")] == ["tag_sync_bw", 300, 5, 50]


def test_set_up_over_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with server("-6") as (process, host, port):
        assert host == "::1"
        assert "Final:" in stdout_of(host, "-6", "-p", port, "-t", "tag_lat", *SHORT)
        assert process.wait(PATIENCE) == 0


# Output


def test_figures_are_per_message_and_averages_start_at_the_last_row(monkeypatch):
    monkeypatch.setattr(meter, "perf_counter", iter([0, 2, 4, 12, 16]).__next__)
    round_trips = meter.Meter(size=2**20, legs=2, percentile=50)
    round_trips.tick()
    round_trips.tick()
    assert attrs.astuple(round_trips.take_row()) == (2, 1e6, 1e6, 1e6, 1, 1, 1, 1)
    round_trips.tick()
    round_trips.stop()
    assert attrs.astuple(round_trips.take_row()) == pytest.approx((3, 1e6, 6e6, 16e6 / 6, 1 / 6, 6 / 16, 1 / 6, 6 / 16))


def test_csv():
    result = invoke("-l", "-t", "tag_bw", "-v", "-f", "-R", "99", *SHORT)

    header, row = result.stdout.splitlines()
    assert header == "iterations,99.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr"
    assert [float(cell) > 0 for cell in row.split(",")[:4]] == [True] * 4
    assert result.stderr == ""  # no progress bar without a terminal


def test_final_only_with_separators():
    lines = stdout_of("-l", "-t", "tag_bw", "-f", "-N", "-n", "1000", "-w", "0").splitlines()

    assert "overhead (usec)" in lines[1]
    assert [line.split()[0] for line in lines[5:]] == ["1,000"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_progress_bar_on_a_terminal_and_ctrl_c_ends_both_sides():
    ours, theirs = os.openpty()
    env = os.environ | {"TERM": "xterm"}
    with started("--local", "-t", "tag_lat", "-n", "0", "-v", stderr=theirs, env=env) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal:
            shown = b""
            while b"tag_lat, 8 bytes" not in shown:
                shown += terminal.read(4096)
            assert process.stdout.readline().startswith("iterations,")
            assert int(process.stdout.readline().split(",")[0]) > 0  # the row of the first second
            children = psutil.Process(process.pid).children()
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(OSError):  # Linux's end of file, once every process has let go of the terminal
                while more := terminal.read(4096):
                    shown += more
        assert process.wait(PATIENCE) != 0

    assert children
    assert b"Traceback" not in shown


# Bad flags


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--local", "name a test with -t"),
        ("--local -t am_lat", "'am_lat' is not one of"),
        ("--local -t tag_lat -s -1", "'-s'"),
        ("--local -t tag_lat -c 0,x", "'-c'"),
        ("--local -t tag_lat -m cuda", "-m is not supported"),
        ("--local -t tag_lat -T 4", "-T is not supported"),
        ("--local -t tag_lat -x tcp", "-x is not supported"),
        ("--local -t tag_lat -X", "-X is not supported"),
        ("--local -t tag_lat -v --json", "-v and --json cannot"),
        ("--plot a.png", "--plot is for the client"),
        ("-l -t tag_lat --plot a.txt", "must end in .png"),
        ("-l -t tag_lat --plot no/such/a.png", "is not a folder"),
        ("-l -t tag_lat --plot a.png -n 0", "-n cannot be 0"),
        ("-l -t ucp_add --plot a.png", "only 4 and 8 bytes"),
        ("localhost -l -t tag_lat", "HOST and -l cannot"),
        ("localhost --bind 127.0.0.1 -t tag_lat", "HOST and --bind cannot"),
    ],
)
def test_wrong_usage_is_named(flags, message):
    result = invoke(*flags.split())
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"), [(f"-s {2**60}", "free memory"), (f"-n {2**64}", "64 bits"), ("-c 99999", "-c: ")]
)
def test_what_this_machine_cannot_do_is_named(flags, message):
    result = invoke("-l", "-t", "tag_lat", *flags.split())
    assert result.exit_code == 1
    assert message in result.stderr


def test_no_server_and_busy_port():
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = str(taken.getsockname()[1])
        client = invoke("127.0.0.1", "-p", port, "-t", "tag_lat", "--timeout", "1")
        taken.listen()
        second_server = invoke("-p", port)

    assert (client.exit_code, second_server.exit_code) == (1, 1)
    assert f"cannot connect to 127.0.0.1 port {port}" in client.stderr
    assert f"cannot listen on 127.0.0.1 port {port}" in second_server.stderr


# The parameter block, and bad peers


@given(plans, releases)
def test_server_recovers_the_plan_and_the_release(plan, release):
    assert parse(pack_plan(plan, release)) == (plan, release)


@given(plans, releases, st.dictionaries(st.integers(0, 591), st.integers(0, 255), max_size=12))
def test_damaged_block_is_refused_or_gives_a_plan_within_bounds(plan, release, damage):
    block = bytearray(pack_plan(plan, release))
    for offset, byte in damage.items():
        block[offset % len(block)] = byte
    with contextlib.suppress(PerftestError):
        parsed, _ = parse(block)
        assert parsed.size < psutil.virtual_memory().total
        assert 1 <= parsed.window <= MAX_WINDOW
        assert 0 <= parsed.percentile <= 100


@pytest.mark.parametrize(
    ("block", "message"),
    [
        pytest.param(bytes(600), "neither pyucp perftest nor ucx_perftest", id="zeros"),
        pytest.param(block_with(test_index=3), "neither pyucp perftest nor ucx_perftest", id="other release"),
        pytest.param(block_with(size_count=2**61), "message sizes", id="count"),
        pytest.param(block_with()[:-8] + struct.pack("<Q", 2**63), "free memory", id="size"),
        pytest.param(block_with(window=2**31), "window of", id="window"),
        pytest.param(block_with(am_header=2**60), "header of", id="header"),
        pytest.param(block_with(percentile=float("nan")), "percentile", id="percentile"),
        pytest.param(block_with(api=0), "UCT test", id="api"),
        pytest.param(block_with(threads=2), "threads", id="threads"),
        pytest.param(block_with(command=99), "other than tag_lat", id="test"),
    ],
)
def test_block_that_cannot_be_honoured_is_refused_by_name(block, message):
    with pytest.raises(PerftestError, match=message):
        parse(block)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(block_with()[:100], "has not answered for 1 s", id="silence"),
        pytest.param(block_with() + struct.pack("<Q", 2**62), "announced a record", id="long record"),
        pytest.param(block_with() + struct.pack("<6Q", 40, 999, 0, 0, 0, 0), "no whole worker address", id="short"),
        pytest.param(block_with() + struct.pack("<6Q", 43, 3, 43, 0, 0, 0) + b"\xff" * 3, "address", id="address"),
    ],
)
def test_bad_client_fails_the_server_with_a_message(data, message):
    with server("--timeout", "1") as (process, host, port), socket.create_connection((host, int(port))) as sock:
        sock.sendall(data)
        assert message in failure_of(process)


@pytest.mark.parametrize("victim", ["server", "client"])
@pytest.mark.parametrize("flags", ["-t tag_lat -E poll", "-t tag_bw -s 1000000", "-t ucp_get"])
def test_peer_that_dies_during_a_test_is_reported(victim, flags):
    with (
        server() as (served, host, port),
        started(host, "-p", port, "-n", "0", "-w", "0", "-v", *flags.split()) as client,
    ):
        assert client.stdout.readline().startswith("iterations,")
        if "ucp_get" in flags:
            client.stdout.readline()  # a row: by now the gets may need nothing of the server
        dead, survivor = (served, client) if victim == "server" else (client, served)
        dead.kill()
        assert "Error: " in failure_of(survivor)


def test_the_device_of_the_set_up_socket_gives_way_to_one_named_in_ucx_conf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    monkeypatch.setattr(session, "device_name", lambda ip: "eth7")
    assert session._settings_to_reach("192.0.2.1") == {"NET_DEVICES": "eth7"}
    (tmp_path / "ucx.conf").write_text("UCX_NET_DEVICES=lo\n")
    assert session._settings_to_reach("192.0.2.1") == {}
