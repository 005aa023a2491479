"""Prints a test's figures in `ucx_perftest`'s columns, as a table, CSV or JSON, with a progress bar on a terminal."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Final

import attrs
import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from pyucp.cli.perftest.block import REPORT_SECONDS
from pyucp.cli.perftest.catalog import Plan
from pyucp.cli.perftest.meter import Figures, Meter
from pyucp.cli.perftest.plot import size_name

# These are the widths of the first column, which names the stage, and then of the fields of `Figures`.
WIDTHS: Final = (14, 14, 10, 9, 9, 10, 10, 11, 11)
DECIMALS: Final = (0, 3, 3, 3, 2, 2, 0, 0)


class Report:
    """The base report, which prints only the progress bar. Subclasses add a header, a row each second, and a result."""

    def __init__(self, *, rows: bool = False, bar: bool = True) -> None:
        self.rows = rows
        self.sweeping = False  # A sweep has one header, and a result for each size.
        self.results: list[tuple[Plan, Figures, Sequence[str]]] = []
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            disable=not (bar and sys.stderr.isatty()),
            # A thread that redrew the bar would take the interpreter from the test at random moments.
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )

    def header(self) -> None:
        pass

    def row(self, figures: Figures) -> None:
        pass

    def result(self, figures: Figures, transports: Sequence[str]) -> None:
        pass

    def finish(self, figures: Figures, transports: Sequence[str]) -> None:
        """Print the final figures of a test, and keep them for a sweep's plot."""
        self.result(figures, transports)
        self.results.append((self.plan, figures, transports))

    @contextlib.contextmanager
    def running(self, plan: Plan) -> Iterator[None]:
        """Print the header, and show the progress bar for as long as the `with` block runs."""
        self.plan = plan
        if not (self.sweeping and self.results):
            self.header()
        self._task = self._bar.add_task(f"{plan.test.name}, {plan.size} bytes", total=plan.iterations or None)
        with self._showing_bar():
            yield
        self._bar.remove_task(self._task)

    def update(self, meter: Meter) -> None:
        """Advance the progress bar, and print a row if one is due."""
        due = meter.now - meter.row_time >= REPORT_SECONDS and meter.iterations != self.plan.iterations
        if self.rows and due:
            # The bar is removed meanwhile, because the row may go to the same terminal.
            self._bar.live.stop()
            self.row(meter.take_row())
            self._bar.start()
        self._bar.update(self._task, completed=meter.iterations, refresh=True)

    @contextlib.contextmanager
    def _showing_bar(self) -> Iterator[None]:
        self._bar.start()
        try:
            yield
        finally:
            # `Progress.stop` is not used, because it prints a blank line where there is no terminal.
            self._bar.live.stop()


class Banner(Report):
    """The server's report, which names the test that its client chose."""

    def header(self) -> None:
        click.echo(f"Test:         {self.plan.test.description}")
        click.echo(f"Message size: {self.plan.size}")
        click.echo(f"Window size:  {self.plan.window}")


class Table(Report):
    """The default report: the stock program's table."""

    def __init__(self, *, rows: bool, separators: bool) -> None:
        super().__init__(rows=rows)
        self.grouping = "," if separators else ""

    def header(self) -> None:
        groups = (14, 14, 30, 21, 23)
        titles = ("", "", f"{self.plan.test.pattern.heading} (usec)", "bandwidth (MB/s)", "message rate (msg/s)")
        first = (
            "Size" if self.sweeping else "Stage" if self.rows else "Test",
            "# iterations",
            f"{self.plan.percentile:.1f}%ile",
        )
        click.echo(_rule(groups))
        click.echo(_titles(titles, groups))
        click.echo(_rule(WIDTHS))
        click.echo(_titles(first + ("average", "overall") * 3, WIDTHS))
        click.echo(_rule(WIDTHS))

    def row(self, figures: Figures, stage: str = "") -> None:
        cells = zip(attrs.astuple(figures), WIDTHS[1:], DECIMALS, strict=True)
        numbers = " ".join(f"{value:{width}{self.grouping}.{decimals}f}" for value, width, decimals in cells)
        click.echo(f"{stage:{WIDTHS[0]}} {numbers}")

    def result(self, figures: Figures, transports: Sequence[str]) -> None:
        self.row(figures, size_name(self.plan.size) if self.sweeping else "Final:" if self.rows else "")


class Csv(Report):
    """The report of -v: the same columns, separated by commas."""

    def header(self) -> None:
        percentile = f"{self.plan.percentile:.1f}_percentile_lat"
        first = "size,iterations" if self.sweeping else "iterations"
        click.echo(f"{first},{percentile},avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr")

    def row(self, figures: Figures) -> None:
        cells = zip(attrs.astuple(figures), DECIMALS, strict=True)
        size = f"{self.plan.size}," if self.sweeping else ""
        click.echo(size + ",".join(f"{value:.{decimals}f}" for value, decimals in cells))

    def result(self, figures: Figures, transports: Sequence[str]) -> None:
        self.row(figures)


class Json(Report):
    """The report of --json: one object, or after the last test of a sweep, a list of them."""

    def finish(self, figures: Figures, transports: Sequence[str]) -> None:
        super().finish(figures, transports)
        if not self.plan.more_follow:
            objects = [
                {"test": plan.test.name, "size": plan.size, "window": plan.window, "percentile": plan.percentile}
                | {"transports": list(lanes)}
                | attrs.asdict(row)
                for plan, row, lanes in self.results
            ]
            click.echo(json.dumps(objects if len(objects) > 1 else objects[0], indent=2))


def _rule(widths: Sequence[int]) -> str:
    return "+" + "+".join("-" * width for width in widths) + "+"


def _titles(titles: Sequence[str], widths: Sequence[int]) -> str:
    return "|" + "|".join(title.center(width) for title, width in zip(titles, widths, strict=True)) + "|"
