"""The flags of `pyucp perftest`. The single letters are `ucx_perftest`'s."""

import functools
from contextlib import AbstractContextManager
from typing import Any, Final

import click

from pyucp.cli.perftest import sweep
from pyucp.cli.perftest.block import MAX_WINDOW, NEWEST, RELEASES, check_plan
from pyucp.cli.perftest.catalog import TESTS, Plan, WaitMode
from pyucp.cli.perftest.control import ControlSocket, accept_client, dial
from pyucp.cli.perftest.local import local_server, pin
from pyucp.cli.perftest.one_sided import Atomics
from pyucp.cli.perftest.plot import check_plot
from pyucp.cli.perftest.report import Banner, Csv, Json, Report, Table
from pyucp.cli.perftest.session import run_alone, run_client, run_server

COUNT: Final = click.IntRange(0)

# These two tables list the flags of ucx_perftest that are not supported, and what each is for.
REFUSED_SWITCHES: Final = {
    "-o": "one-sided progress",
    "-B": "non-blocking registration",
    "-I": "the wakeup feature",
    "-X": "extra information",
    "-q": "silenced errors",
    "-z": "pre-registered memory",
}
REFUSED_OPTIONS: Final = {
    **dict.fromkeys(("-a", "-L", "-F", "-Y"), "accelerator tests"),
    **dict.fromkeys(("-d", "-x", "-W", "-A"), "UCT tests; set UCX_TLS and UCX_NET_DEVICES instead"),
    **dict.fromkeys(("-D", "-i"), "scatter-gather layouts"),
    **dict.fromkeys(("-T", "-M"), "threads"),
    **dict.fromkeys(("-g", "-G", "--daemon-local", "--daemon-remote"), "offload daemons"),
    "-m": "memory other than the host's",
    "-b": "batch files",
    "-K": "set-up over InfiniBand MAD",
}
# These values of unsupported flags ask only for what is done anyway, and so are accepted.
HARMLESS: Final = {"-m": ("host", "host,host"), "-D": ("contig", "contig,contig"), "-T": ("1",), "-M": ("single",)}


def refused(flag: str, purpose: str) -> click.Option:
    """Return a hidden option that refuses a flag of ucx_perftest, with an error that says what the flag is for."""

    def refuse(context: click.Context, parameter: click.Parameter, value: str | bool | None) -> None:
        if value and value not in HARMLESS.get(flag, ()):
            raise click.UsageError(f"{flag} is not supported: ucx_perftest has it for {purpose}", context)

    return click.Option(
        # The option is named here, because click would give -x and -X the same name.
        [flag, f"refused_{flag.encode().hex()}"],
        is_flag=flag in REFUSED_SWITCHES,
        hidden=True,
        expose_value=False,
        is_eager=True,
        callback=refuse,
    )


def parse_cpus(context: click.Context, parameter: click.Parameter, value: str | None) -> list[int]:
    cpus = [] if value is None else value.split(",")
    if not all(cpu.isdecimal() for cpu in cpus):
        raise click.BadParameter(f"{value!r} is not a list of CPU numbers, such as 0,1")
    return [int(cpu) for cpu in cpus]


@click.command(
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
    short_help="Measure latency and bandwidth, as ucx_perftest does.",
)
@click.argument("host", required=False)
@click.option("-t", "test", type=click.Choice(list(TESTS)), help="Test to run.")
@click.option("-s", "size", type=COUNT, metavar="BYTES", help="Message size.  [default: 8]")
@click.option("-n", "iterations", type=COUNT, metavar="N", help="Iterations; 0 for no end.  [default: 1000000]")
@click.option("-w", "warmup_iterations", type=COUNT, default=10_000, metavar="N", help="Most warm-up iterations.")
@click.option(
    "-O",
    "window",
    type=click.IntRange(0, MAX_WINDOW),
    default=0,
    metavar="N",
    help="Most unfinished sends; 0 for the test's own number.",
)
@click.option("-R", "percentile", type=click.FloatRange(0, 100), default=50.0, metavar="RANK", help="Percentile shown.")
@click.option("-E", "wait_mode", type=click.Choice(["poll", "sleep"]), help="poll: never sleep while waiting.")
@click.option("-C", "wildcard", is_flag=True, help="Receive with a wildcard tag.")
@click.option("-U", "probe_first", is_flag=True, help="Probe before each receive, so that messages are unexpected.")
@click.option("-r", "stream_receive", type=click.Choice(["recv", "recv_data"]), default="recv", help="Stream receive.")
@click.option("-H", "am_header", type=COUNT, default=0, metavar="BYTES", help="Header size of an active message.")
@click.option("-y", "copy_am_data", is_flag=True, help="Copy the data of each eager active message.")
@click.option("-e", "peer_errors", is_flag=True, help="Connect in peer error mode.")
@click.option("-l", "alone", is_flag=True, help="Run in one process, which sends to itself.")
@click.option("--local", is_flag=True, help="Run both sides on this machine, in two processes.")
@click.option("-p", "port", type=click.IntRange(0, 65535), default=13337, metavar="PORT", help="Set-up port.")
@click.option("-6", "ipv6", is_flag=True, help="Set up over IPv6.")
@click.option("--bind", metavar="ADDRESS", help="Where the server listens.  [default: loopback]")
@click.option(
    "--peer-release",
    type=click.Choice(list(RELEASES)),
    default=NEWEST.name,
    help="UCX release of the server, if that is a stock ucx_perftest.",
)
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=30,
    metavar="SECONDS",
    help="Longest wait for a peer that has connected.",
)
@click.option("-c", "cpus", callback=parse_cpus, metavar="CPU,...", help="CPUs to run on; with --local, client,server.")
@click.option("-f", "final_only", is_flag=True, help="Print only the final figures.")
@click.option("-N", "separators", is_flag=True, help="Print thousands separators.")
@click.option("-v", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print the final figures as JSON.")
@click.option("--plot", metavar="FILE", help="Run at each size from 8 bytes up to -s (16 MiB), and draw the result.")
def perftest(
    host: str | None,
    alone: bool,
    local: bool,
    port: int,
    ipv6: bool,
    bind: str | None,
    peer_release: str,
    timeout: float,
    cpus: list[int],
    final_only: bool,
    separators: bool,
    as_csv: bool,
    as_json: bool,
    plot: str | None,
    **test_flags: Any,
) -> None:
    """Measure latency and bandwidth, against another pyucp perftest or UCX's own ucx_perftest.

    Without HOST this is the server: it waits for one client, and runs the test that the client chose.

    \b
    pyucp perftest --local -t tag_lat -n 100000
    pyucp perftest localhost -t tag_bw -s 1048576 -n 2000
    """
    refuse_together({"HOST": host is not None, "--local": local, "-l": alone, "--bind": bind is not None})
    refuse_together({"-v": as_csv, "--json": as_json})
    if host is None and not local and not alone:
        if plot is not None:
            raise click.UsageError("--plot is for the client: give HOST, --local or -l")
        pin(cpus)
        with accept_client(bind or ("::1" if ipv6 else "127.0.0.1"), port, timeout) as control:
            run_server(control, Json() if as_json else Banner())
        return

    plan, release = make_plan(sweeping=plot is not None, **test_flags), RELEASES[peer_release]
    report = choose_report(as_json, as_csv, not final_only and plot is None, separators)
    if plot is not None:
        check_plot(plot)
    if local:
        # The server inherits this binding. The client takes its own CPU once the server has started.
        pin(cpus[1:])
        connection: AbstractContextManager[ControlSocket] = local_server(timeout)
    else:
        pin(cpus)
        connection = ControlSocket.to_self(timeout) if host is None else dial(host, port, ipv6, timeout)
    with connection as control:
        if local:
            pin(cpus[:1])
        run = functools.partial(run_alone if alone else run_client, control, release=release, report=report)
        if plot is None:
            run(plan)
        else:
            sweep.run_sweep(run, plan, report, plot)


perftest.params += [refused(flag, purpose) for flag, purpose in (REFUSED_SWITCHES | REFUSED_OPTIONS).items()]


def refuse_together(flags: dict[str, bool]) -> None:
    """Raise a usage error if more than one of these flags was given."""
    given = [flag for flag, present in flags.items() if present]
    if len(given) > 1:
        raise click.UsageError(f"{' and '.join(given)} cannot be used together")


def make_plan(
    sweeping: bool,
    test: str | None,
    size: int | None,
    iterations: int | None,
    window: int,
    wait_mode: str | None,
    stream_receive: str,
    **rest: Any,
) -> Plan:
    """Build the plan from the client's flags, fill in the defaults, and check it."""
    if test is None:
        raise click.UsageError(f"name a test with -t: {', '.join(TESTS)}")
    if sweeping and issubclass(TESTS[test].traffic, Atomics):
        raise click.UsageError(f"--plot sweeps the size, and {test} has only 4 and 8 bytes")
    if sweeping and ((size is not None and size <= sweep.SMALLEST) or iterations == 0):
        raise click.UsageError(f"with --plot, -s is the largest size, above {sweep.SMALLEST}, and -n cannot be 0")
    usual_size, usual_iterations = (sweep.LARGEST, sweep.ITERATIONS) if sweeping else (8, 1_000_000)
    plan = Plan(
        test=TESTS[test],
        size=usual_size if size is None else size,
        iterations=usual_iterations if iterations is None else iterations,
        window=window or TESTS[test].window,
        wait_mode=WaitMode[(wait_mode or "default").upper()],
        lend_stream_data=stream_receive == "recv_data",
        **rest,
    )
    check_plan(plan)
    return plan


def choose_report(as_json: bool, as_csv: bool, rows: bool, separators: bool) -> Report:
    if as_json:
        return Json()
    return Csv(rows=rows) if as_csv else Table(rows=rows, separators=separators)
