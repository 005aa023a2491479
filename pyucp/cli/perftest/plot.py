"""Draws the picture of a size sweep: time and bandwidth against message size."""

import importlib.util
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Final

import click

FORMATS: Final = (".png", ".svg", ".pdf")
FAINT_STYLES: Final = ("--", ":", "-.")


def check_plot(path: str) -> None:
    """Refuse a plot that could not be written, so that the user learns of it before the measuring and not after."""
    if Path(path).suffix.lower() not in FORMATS:
        raise click.BadParameter(f"{path!r} must end in {', '.join(FORMATS)}", param_hint="--plot")
    if not os.access(Path(path).parent, os.W_OK):
        raise click.BadParameter(f"{Path(path).parent} is not a folder that can be written", param_hint="--plot")
    if importlib.util.find_spec("matplotlib") is None:
        raise click.ClickException("--plot needs matplotlib, which the `plot` extra installs: pip install matplotlib")


def size_name(size: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:.4g} {name}"
    return f"{size} B"


def draw_sweep(
    path: str, title: str, time_name: str, curves: Mapping[str, Mapping[int, float]], faint: Collection[str] = ()
) -> None:
    """Plot curves of microseconds per message by size, and save the figure at `path`.

    A curve that is named in `faint` is drawn thin, in the colour of the last full curve before it.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    figure.suptitle(title)
    times, bandwidths = figure.subplots(1, 2)
    full = followers = 0
    for name, curve in curves.items():
        if name in faint:
            line, width, marker = FAINT_STYLES[followers % len(FAINT_STYLES)], 1.0, ""
            followers += 1
        else:
            line, width, marker = "-", 2.0, "."
            full, followers = full + 1, 0
        speeds = [size / micros for size, micros in curve.items()]
        for axes, values in ((times, list(curve.values())), (bandwidths, speeds)):
            axes.plot(list(curve), values, color=f"C{max(full - 1, 0)}", ls=line, lw=width, marker=marker, label=name)
    times.set(yscale="log", ylabel=f"{time_name}, µs")
    bandwidths.set(ylabel="bandwidth, 10⁶ bytes/s", ylim=(0, None))
    for axes in (times, bandwidths):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("message size")
        axes.xaxis.set_major_locator(LogLocator(base=2, numticks=8))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: size_name(round(size))))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axes.grid(alpha=0.3)
    times.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    times.yaxis.set_minor_formatter(NullFormatter())
    times.legend()
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise click.ClickException(f"cannot write the plot: {error}") from None
