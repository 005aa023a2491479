"""Measure pyucp beside its rivals, between two processes on this machine, and judge it by its targets. Linux only.

Most contenders spin on two CPUs, so the figures mean something only on an idle machine, and only against
others from the same run. UCX_PREFIX names the libucp install that has ucx_perftest; the `bench` extra has
the other rivals. A NAME may be a pattern, such as 'pyucp*', or several with commas between them.
"""

import contextlib
import fnmatch
import json
import os
import platform
import re
import signal
import sys
import time
from collections.abc import Collection
from pathlib import Path

import click

from benchmarks.contenders import CONTENDERS
from benchmarks.network import NoPrivateNetwork, PrivateNetwork
from benchmarks.summary import Outcome, plot_sweeps, print_summary, summarize
from benchmarks.targets import TARGETS
from benchmarks.trial import Trial, TrialFailed
from pyucp.cli.perftest.plot import check_plot


def describe_machine() -> dict[str, object]:
    congestion_control = Path("/proc/sys/net/ipv4/tcp_congestion_control")  # BBR paces even on loopback
    return {
        "cpu": next(re.finditer(r"model name\s*: (.*)|\Z", Path("/proc/cpuinfo").read_text()))[1] or platform.machine(),
        "python": platform.python_version(),
        "kernel": platform.release(),
        "cpus": len(os.sched_getaffinity(0)),
        "load": round(os.getloadavg()[0], 2),
        "congestion_control": congestion_control.read_text().strip() if congestion_control.exists() else "unknown",
    }


def admit(name: str, why_no_network: str | None) -> Outcome:
    contender = CONTENDERS[name]
    if reason := contender.missing():
        return Outcome("skipped", reason)
    if contender.listens_everywhere and why_no_network:
        return Outcome("skipped", f"it listens on every interface, and {why_no_network}")
    return Outcome("ok", contender.version())


def matching(patterns: tuple[str, ...], names: Collection[str], flag: str) -> list[str]:
    found = []
    for pattern in (part for each in patterns for part in each.split(",")):
        if not (matches := fnmatch.filter(names, pattern)):
            raise click.BadParameter(f"nothing is named {pattern!r}; choose from {', '.join(names)}", param_hint=flag)
        found += matches
    return found


def choose(only: tuple[str, ...], targets: tuple[str, ...], workloads: tuple[str, ...]) -> dict[str, list]:
    """The contenders to run, and the workloads of each."""
    whole = matching(only, CONTENDERS, "--only") if only or targets else CONTENDERS
    needed = {figure for name in matching(targets, TARGETS, "--target") for figure in TARGETS[name].figures}
    keys = dict.fromkeys(workload.key for contender in CONTENDERS.values() for workload in contender.workloads)
    allowed = matching(workloads, keys, "--workload") or keys
    chosen = {}
    for name, contender in CONTENDERS.items():
        own = list(contender.workloads)
        if name not in whole:
            wanted = {key for each, key in needed if each == name}
            # A workload with several figures names them apart from itself.
            own = [workload for workload in own if workload.key in wanted] or (own if wanted else [])
        if own := [workload for workload in own if workload.key in allowed]:
            chosen[name] = own
    if not chosen:
        raise click.UsageError("none of those contenders runs one of those workloads; see --list")
    return chosen


def compete(chosen: dict[str, list], rounds: int, quick: bool) -> dict[str, Outcome]:
    names = list(chosen)
    with contextlib.ExitStack() as stack:
        try:
            network, why_no_network = stack.enter_context(PrivateNetwork()), None
        except NoPrivateNetwork as error:
            network, why_no_network = None, str(error)
        outcomes = {name: admit(name, why_no_network) for name in names}
        for number in range(rounds):
            for name in names[:: -1 if number % 2 else 1]:  # nobody always runs on a machine that another has warmed
                outcome, start = outcomes[name], time.monotonic()
                if outcome.status != "ok":
                    continue
                try:
                    with Trial(network, CONTENDERS[name].settings, quick) as trial:
                        outcome.rounds.append(CONTENDERS[name].measure(trial, chosen[name]))
                except TrialFailed as failure:
                    outcome.status, outcome.note = "failed", str(failure)
                took = time.monotonic() - start
                click.echo(f"round {number + 1} of {rounds}: {name}, {took:.1f} s, {outcome.status}", err=True)
    return outcomes


def print_names(context: click.Context, parameter: click.Parameter, wanted: bool) -> None:
    if wanted:
        for name, contender in CONTENDERS.items():
            keys = [workload.key for workload in contender.workloads]
            click.echo(f"contender {name:20} {', '.join(keys if len(keys) < 5 else [keys[0], '...', keys[-1]])}")
        for name, target in TARGETS.items():
            click.echo(f"target    {name:20} {target.title} {target.relation} {target.bound:.3g}")
        context.exit()


@click.command(help=__doc__)
@click.option("--only", multiple=True, metavar="NAME", help="Run these contenders.")
@click.option("--target", "targets", multiple=True, metavar="NAME", help="Run what these targets need.")
@click.option("--workload", "workloads", multiple=True, metavar="NAME", help="Leave out every other workload.")
@click.option("--list", is_flag=True, expose_value=False, callback=print_names, help="List the names, and exit.")
@click.option("--rounds", type=click.IntRange(1), help="Turns for each contender.  [default: 5; 1 with --quick]")
@click.option("--quick", is_flag=True, help="A smoke test: short runs, shallow queues, and no figure to quote.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the figures of every round.")
@click.option("--plot", type=click.Path(dir_okay=False, writable=True), help="Draw the size sweeps in this file.")
def main(only, targets, workloads, rounds: int | None, quick: bool, as_json: bool, plot: str | None) -> None:
    if sys.platform != "linux":
        raise click.ClickException("the benchmark runs on Linux only; `pyucp perftest --local` runs anywhere")
    chosen = choose(only, targets, workloads)
    if plot:
        check_plot(plot)
        if not any(name.startswith("sweep-") for name in chosen):
            raise click.UsageError("--plot draws the size sweeps, and none is chosen; add --only 'sweep-*'")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the trial ends its processes
    rounds = rounds or (1 if quick else 5)
    setup = describe_machine() | {"rounds": rounds, "quick": quick}
    outcomes = compete(chosen, rounds, quick)
    summary = {"setup": setup} | summarize(outcomes)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        print_summary(summary)
    if plot:
        plot_sweeps(summary, plot)
    sys.exit(int(any(outcome.status == "failed" for outcome in outcomes.values())))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
