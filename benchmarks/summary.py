"""From the figures of each round to medians, verdicts, tables and the plot."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.targets import TARGETS
from benchmarks.workloads import SWEEP
from pyucp.cli.perftest.plot import draw_sweep, size_name

BASIC_COLUMNS = {
    "latency_us": "8 B latency, us",
    "rate_msg_s": "8 B rate, msg/s",
    "bw_1MiB_MB_s": "1 MiB, MB/s",
    "bw_16MiB_MB_s": "16 MiB, MB/s",
}
SWEEP_KEYS = {step.key: step.size for step in SWEEP}


@attrs.define
class Outcome:
    """How one contender fared."""

    status: str = "ok"  # or "skipped" or "failed"
    note: str = ""  # its version, or the reason
    rounds: list[dict[str, float]] = attrs.Factory(list)


def summarize(outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
    measured = {name: outcome.rounds for name, outcome in outcomes.items() if outcome.status == "ok"}
    medians = {
        name: {key: statistics.median(figures[key] for figures in rounds) for key in rounds[0]}
        for name, rounds in measured.items()
    }
    verdicts = {name: target.judge(measured) for name, target in TARGETS.items()}
    contenders = {name: attrs.asdict(outcome) for name, outcome in outcomes.items()}
    return {"contenders": contenders, "medians": medians, "targets": verdicts}


def print_summary(summary: Mapping[str, Any]) -> None:
    """As Markdown, which reads well in a terminal too."""
    medians = summary["medians"]
    print(", ".join(f"{name} {value}" for name, value in summary["setup"].items()))
    _print_table(
        ["median", *BASIC_COLUMNS.values()],
        [[name, *(_number(row.get(key)) for key in BASIC_COLUMNS)] for name, row in _having(medians, BASIC_COLUMNS)],
    )
    sweeps = dict(_having(medians, SWEEP_KEYS))
    _print_table(
        ["one way, us", *sweeps],
        [
            [size_name(size), *(_number(row.get(key)) for row in sweeps.values())]
            for key, size in SWEEP_KEYS.items()
            if any(key in row for row in sweeps.values())
        ],
    )
    shown = BASIC_COLUMNS | SWEEP_KEYS
    others = [(name, key, value) for name, row in medians.items() for key, value in row.items() if key not in shown]
    _print_table(["figure", "median"], [[f"{name}: {key}", _number(value)] for name, key, value in others])
    _print_table(
        ["target", "what", "bound", "median", "least-greatest", "verdict", "worst case"],
        [_target_row(name, verdict) for name, verdict in summary["targets"].items() if verdict],
        justify="left",
    )
    if unmeasured := [name for name, verdict in summary["targets"].items() if not verdict]:
        print(f"Not measured: {', '.join(unmeasured)}")
    print("Measured: " + "; ".join(dict.fromkeys(summary["contenders"][name]["note"] for name in medians)))
    for name, outcome in summary["contenders"].items():
        if outcome["status"] != "ok":
            print(f"{name}: {outcome['status']}: {outcome['note']}")


def plot_sweeps(summary: Mapping[str, Any], path: str) -> None:
    curves = {
        name.removeprefix("sweep-"): {size: row[key] for key, size in SWEEP_KEYS.items() if key in row}
        for name, row in _having(summary["medians"], SWEEP_KEYS)
    }
    forced = [name for name in curves if "-" in name]
    draw_sweep(path, "pyucp: tagged ping-pong between two processes", "one-way time", curves, faint=forced)


def _having(medians: Mapping[str, Mapping[str, float]], keys: Mapping[str, object]) -> list[tuple[str, Any]]:
    return [(name, row) for name, row in medians.items() if row.keys() & keys.keys()]


def _target_row(name: str, verdict: Mapping[str, Any]) -> list[str]:
    target, least, greatest = TARGETS[name], _number(verdict["min"]), _number(verdict["max"])
    bound, word = f"{target.relation} {target.bound:.3g}", "met" if verdict["met"] else "MISSED"
    return [name, target.title, bound, _number(verdict["median"]), f"{least}-{greatest}", word, verdict["case"]]


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.{2 if value < 100 else 0}f}"


def _print_table(titles: Sequence[str], rows: Sequence[Sequence[str]], justify: Any = "right") -> None:
    if not rows:
        return
    table = Table(titles[0], box=box.MARKDOWN)
    for title in titles[1:]:
        table.add_column(title, justify=justify)
    for row in rows:
        table.add_row(*row)
    Console(width=250, markup=False).print(table)  # wider than the table, so that no figure is ever cut short
