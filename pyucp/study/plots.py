"""Plots the cost lines of an operation's protocols, and the lower envelope that selection follows. Needs matplotlib."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

import numpy as np

from pyucp.base.linear import Linear
from pyucp.core.tables import size_text, title
from pyucp.proto.protocol import Query
from pyucp.proto.select import Table
from pyucp.study.what_if import cost_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LEAST_SHOWN: Final = 4 << 20
_MOST_SHOWN: Final = 1 << 40
_POINTS: Final = 100


def cost_figure(tables: Sequence[tuple[Query, Table]], size: int | None = None) -> Figure:
    """Return a figure with a row for each table, with `size` marked if it is given.

    The left plot has the costs. The right has each cost divided by the chosen protocol's, which shows the crossings
    that a logarithmic scale hides.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5.4 * len(tables)), layout="constrained")
    for (query, table), row in zip(tables, figure.subfigures(len(tables), 1, squeeze=False)[:, 0], strict=True):
        row.suptitle(f"{title(query)}, {query.lanes.locality} on {query.lanes.am.device}")
        costs, ratios = row.subplots(1, 2)
        largest = min(_MOST_SHOWN, max(_LEAST_SHOWN, 8 * max([size or 0, *table.ends[:-1]])))
        _draw_lines(costs, ratios, table, largest)
        for axes in (costs, ratios):
            _draw_sizes(axes, table, largest, size)
        costs.set(yscale="log", ylabel="estimated time")
        costs.yaxis.set_major_formatter(lambda seconds, _: cost_text(seconds))
        ratios.set(ylim=(min(0.9, max(0.0, ratios.get_ylim()[0])), 2.0), ylabel="time ÷ the chosen protocol's")
        if table.candidates:
            row.legend(*costs.get_legend_handles_labels(), loc="outside lower center", ncols=2, fontsize="small")
    return figure


def _draw_lines(costs: Axes, ratios: Axes, table: Table, largest: int) -> None:
    """Draw each candidate's cost in pieces, cut wherever its own line or the chosen protocol's changes."""
    lines = {
        each.protocol: list(each.cost.lines(table.perf_type))
        for each in table.candidates
        if any(last for _, last, _ in each.cost)
    }
    envelope = [
        (protocol, max(first, start), min(last, end), line)
        for first, last, protocol in table.ranges()
        for start, end, line in lines.get(protocol, ())
    ]
    for number, (protocol, pieces) in enumerate(lines.items()):
        colour = f"C{number}"
        costs.plot([], [], color=colour, lw=2, label=f"{protocol.name}: {protocol.description}")
        for start, end, line in pieces:
            for winner, first, last, best in envelope:
                first, last = max(first, start, 1), min(last, end, largest)
                if first <= last:
                    _draw_piece(costs, ratios, first, last, line, best, colour, chosen=winner is protocol)
    costs.plot([], [], color="grey", lw=4, label="thick where it is chosen")


def _draw_piece(
    costs: Axes, ratios: Axes, first: int, last: int, line: Linear, best: Linear, colour: str, *, chosen: bool
) -> None:
    """Draw one cost `line` from size `first` to `last`, where the chosen protocol's cost is `best`."""
    sizes = np.geomspace(first, last + 1, _POINTS)
    seconds = line.constant + line.slope * sizes
    width = 4.0 if chosen else 1.2
    costs.plot(sizes, seconds, color=colour, lw=width, solid_capstyle="butt", zorder=2 + chosen)
    if best.constant or best.slope:
        ratios.plot(
            sizes,
            seconds / (best.constant + best.slope * sizes),
            color=colour,
            lw=width,
            solid_capstyle="butt",
            zorder=2 + chosen,
        )


def _draw_sizes(axes: Axes, table: Table, largest: int, size: int | None) -> None:
    """Set up the size axis, and mark each change of protocol and the `size` that was asked about."""
    axes.set_xscale("log", base=2)
    axes.set(xlim=(1, largest), xlabel="message size, bytes")
    axes.set_xticks([1 << power for power in range(0, largest.bit_length(), 2 if largest < 1 << 26 else 4)])
    axes.xaxis.set_major_formatter(lambda value, _: size_text(round(value)))
    axes.grid(alpha=0.2)
    marks = {end + 1: "grey" for end in table.ends if 0 < end < largest} | ({size: "black"} if size else {})
    for number, (at, colour) in enumerate(sorted(marks.items())):
        axes.axvline(at, color=colour, lw=0.8, ls=":" if colour == "grey" else "-")
        place = axes.get_xaxis_transform()
        height = 0.98 - 0.15 * (number % 3)  # The labels are staggered, because crossovers are often close together.
        axes.text(at, height, size_text(at), transform=place, rotation=90, ha="right", va="top", size=8, color=colour)
