"""Measure pyucp beside its rivals, between two processes over loopback TCP. Linux only.

Most contenders spin on two CPUs, so the figures mean something only on an idle machine, and only against
others from the same run. UCX_PREFIX names the libucp install that has ucx_perftest.
"""

import contextlib
import json
import os
import platform
import signal
import sys
from pathlib import Path

import click

from benchmarks.contenders import CONTENDERS
from benchmarks.network import NoPrivateNetwork, PrivateNetwork
from benchmarks.summary import Outcome, print_table, summarize
from benchmarks.trial import Trial, TrialFailed


def describe_machine() -> dict[str, object]:
    congestion_control = Path("/proc/sys/net/ipv4/tcp_congestion_control")  # BBR paces even on loopback
    return {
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


def compete(names: list[str], rounds: int, quick: bool) -> dict[str, Outcome]:
    with contextlib.ExitStack() as stack:
        try:
            network, why_no_network = stack.enter_context(PrivateNetwork()), None
        except NoPrivateNetwork as error:
            network, why_no_network = None, str(error)
        outcomes = {name: admit(name, why_no_network) for name in names}
        for number in range(rounds):
            first = number % len(names)  # nobody always runs on a machine that another has just warmed
            for name in names[first:] + names[:first]:
                if outcomes[name].status != "ok":
                    continue
                click.echo(f"round {number + 1} of {rounds}: {name}", err=True)
                try:
                    with Trial(network, CONTENDERS[name].settings, quick) as trial:
                        outcomes[name].rounds.append(CONTENDERS[name].measure(trial))
                except TrialFailed as failure:
                    outcomes[name].status, outcomes[name].note = "failed", str(failure)
    return outcomes


@click.command(help=__doc__)
@click.option("--only", multiple=True, type=click.Choice(list(CONTENDERS)), help="Run this contender; may be repeated.")
@click.option("--rounds", type=click.IntRange(1), help="Turns for each contender.  [default: 5; 1 with --quick]")
@click.option("--quick", is_flag=True, help="A smoke test, with rough figures.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with the figures of every round.")
def main(only: tuple[str, ...], rounds: int | None, quick: bool, as_json: bool) -> None:
    if sys.platform != "linux":
        raise click.ClickException("the benchmark runs on Linux only; `pyucp perftest --local` runs anywhere")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the trial ends its processes
    rounds = rounds or (1 if quick else 5)
    setup = describe_machine() | {"rounds": rounds, "quick": quick}
    outcomes = compete([name for name in CONTENDERS if name in only or not only], rounds, quick)
    summary = {"setup": setup} | summarize(outcomes)
    if as_json:
        click.echo(json.dumps(summary, indent=2))
    else:
        print_table(summary)
    sys.exit(int(any(outcome.status == "failed" for outcome in outcomes.values())))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
