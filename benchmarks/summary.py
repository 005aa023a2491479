"""From the figures of each round to medians, ratios and the table."""

import statistics
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
from rich.console import Console
from rich.table import Table

from benchmarks.contenders import SUBJECT
from benchmarks.workloads import WORKLOADS


@attrs.define
class Outcome:
    """How one contender fared."""

    status: str = "ok"  # or "skipped" or "failed"
    note: str = ""  # its version, or the reason
    rounds: list[dict[str, float]] = attrs.Factory(list)


def spread(values: Iterable[float]) -> dict[str, float]:
    ordered = sorted(values)
    return {"median": statistics.median(ordered), "min": ordered[0], "max": ordered[-1]}


def summarize(outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
    """A ratio is taken within each round, because a machine's speed drifts between them."""
    measured = {name: outcome.rounds for name, outcome in outcomes.items() if outcome.status == "ok"}
    keys = [workload.key for workload in WORKLOADS]
    medians = {
        name: {key: statistics.median(figures[key] for figures in rounds) for key in keys}
        for name, rounds in measured.items()
    }
    ratios = {
        name: {
            key: spread(ours[key] / theirs[key] for ours, theirs in zip(measured[SUBJECT], rounds, strict=True))
            for key in keys
        }
        for name, rounds in measured.items()
        if SUBJECT in measured and name != SUBJECT
    }
    contenders = {name: attrs.asdict(outcome) for name, outcome in outcomes.items()}
    return {"contenders": contenders, "medians": medians, "ratios": ratios}


def print_table(summary: Mapping[str, Any]) -> None:
    table = Table("", box=None, pad_edge=False)
    for workload in WORKLOADS:
        table.add_column(workload.title, justify="right")
    for name, medians in summary["medians"].items():
        table.add_row(name, *(f"{medians[w.key]:,.{2 if w.is_ping_pong else 0}f}" for w in WORKLOADS))
    for name, ratios in summary["ratios"].items():
        cells = ("{median:.2f} ({min:.2f}-{max:.2f})".format(**ratios[workload.key]) for workload in WORKLOADS)
        table.add_row(f"{SUBJECT} / {name}", *cells)

    print(", ".join(f"{name} {value}" for name, value in summary["setup"].items()), end="\n\n")
    Console(width=200).print(table)  # wider than the table, so that no figure is ever cut short
    print("\nMedians over the rounds; ratios are median (least-greatest). For latency, lower is better.")
    for name, outcome in summary["contenders"].items():
        status = "" if outcome["status"] == "ok" else f"{outcome['status']}: "
        print(f"{name}: {status}{outcome['note']}")
