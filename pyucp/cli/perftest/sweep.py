"""Runs one test at sizes that double up to a limit (--plot), and draws the result."""

from collections.abc import Callable, Sequence
from typing import Final

import attrs

from pyucp.cli.perftest.catalog import Plan
from pyucp.cli.perftest.control import PerftestError
from pyucp.cli.perftest.meter import Figures
from pyucp.cli.perftest.plot import draw_sweep
from pyucp.cli.perftest.report import Report
from pyucp.cli.perftest.session import NoAnswer

SMALLEST: Final = 8
# This and `ITERATIONS` are a sweep's defaults for -s and -n.
LARGEST: Final = 16 << 20
ITERATIONS: Final = 2000
BYTES_PER_SIZE: Final = 128 << 20
FEWEST_ITERATIONS: Final = 16


def sweep_plans(largest: Plan) -> list[Plan]:
    """Return a plan for each size. The large sizes get fewer iterations, so that none takes very long."""
    sizes = [1 << power for power in range(largest.size.bit_length()) if SMALLEST <= 1 << power < largest.size]
    return [
        attrs.evolve(
            largest,
            size=size,
            iterations=min(largest.iterations, max(BYTES_PER_SIZE // size, FEWEST_ITERATIONS)),
            more_follow=size != largest.size,
        )
        for size in [*sizes, largest.size]
    ]


def run_sweep(run: Callable[[Plan], None], largest: Plan, report: Report, path: str) -> None:
    """Run every size over one control socket, and save the plot at `path`. A stock server runs only one test."""
    report.sweeping = True
    for plan in sweep_plans(largest):
        try:
            run(plan)
        except NoAnswer:
            if not report.results:
                raise
            raise PerftestError("the server left after one size; --plot needs `pyucp perftest` as the server") from None
    _draw(path, largest, report.results)


def _draw(path: str, plan: Plan, results: Sequence[tuple[Plan, Figures, Sequence[str]]]) -> None:
    heading = plan.test.pattern.heading
    curve = {each.size: row.percentile_us if heading == "latency" else row.overall_us for each, row, _ in results}
    name = f"latency, percentile {plan.percentile:g}" if heading == "latency" else "mean time per message"
    draw_sweep(path, f"{plan.test.name}: {plan.test.description}", name, {", ".join(results[-1][2]): curve})
