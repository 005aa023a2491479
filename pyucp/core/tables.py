"""Formats lanes and protocol tables in libucp's layout, as `ucx_info -e` and `UCX_PROTO_INFO` print them.

The layout and the titles follow libucp's so that the choices of the two libraries can be compared line by line.
"""

import fnmatch
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from pyucp.config.settings import Settings
from pyucp.config.syntax import INF
from pyucp.proto.cost import PerfType
from pyucp.proto.lane import LaneType, LinkConfig
from pyucp.proto.protocol import Operation, Query
from pyucp.proto.select import Table

_TITLES: Final = {
    Operation.TAG_SEND: "tagged message by ucp_tag_send*",
    Operation.TAG_SEND_SYNC: "synchronous tagged message by ucp_tag_send_sync*",
    Operation.AM_SEND: "active message by ucp_am_send*",
    Operation.AM_SEND_REPLY: "active message by ucp_am_send* with reply flag",
    Operation.STREAM_SEND: "stream message by ucp_stream_send*",
    Operation.PUT: "remote memory write by ucp_put*",
    Operation.GET: "remote memory read by ucp_get*",
    Operation.AMO_POST: "posted atomic by ucp_atomic_op*",
    Operation.AMO_FETCH: "fetching atomic by ucp_atomic_op*",
    Operation.RNDV_SEND: "rendezvous data send",
    Operation.RNDV_RECV: "rendezvous data fetch",
}
# A link can have several lanes of each of these types, and libucp numbers them in order of preference.
_RANKED: Final = LaneType.RMA | LaneType.RMA_BW | LaneType.AMO | LaneType.AM_BW
_YES, _NO = ("y", "yes", "on", "1", "used"), ("n", "no", "off", "0", "auto")


class Row(NamedTuple):
    """One range of sizes in a protocol table, with the protocol that serves it and the devices that carry its data."""

    first: int
    last: int
    protocol: str
    description: str
    carrier: str

    @property
    def sizes(self) -> str:
        return size_text(self.first) if self.first == self.last else f"{size_text(self.first)}..{size_text(self.last)}"


def size_text(count: int) -> str:
    """Write a size in bytes. Only an exact multiple of 1024 takes a suffix, so that no figure is rounded."""
    if count == INF:
        return "inf"
    for suffix, unit in (("T", 2**40), ("G", 2**30), ("M", 2**20), ("K", 2**10)):
        if count and count % unit == 0:
            return f"{count // unit}{suffix}"
    return str(count)


def title(query: Query) -> str:
    """Give the heading of a protocol table: the operation, any `PerfType` but latency, and the kind of buffer."""
    perf_type = "" if query.perf_type is PerfType.LATENCY else f"({query.perf_type})"
    source = "host memory" if query.contiguous else f"a buffer of type {query.datatype.__name__}"
    return f"{_TITLES.get(query.operation, query.operation.value)}{perf_type} from {source}"


def rows(query: Query, table: Table) -> list[Row]:
    """List the ranges of a table. A protocol that names no carrier sends on the active-message lane."""
    am = str(query.lanes.am.device)
    return [
        Row(first, last, protocol.name, protocol.description, am if protocol.carrier is None else protocol.carrier)
        for first, last, protocol in table.ranges()
    ]


def table_lines(name: str, query: Query, table: Table) -> list[str]:
    """Draw one protocol table of the worker called `name`, as lines of text in a box."""
    headings = [f"{name} {query.lanes.locality}", title(query)]
    header, body = ("Range", "Description", "Config"), [(r.sizes, r.description, r.carrier) for r in rows(query, table)]
    widths = [max(len(cells[column]) for cells in (header, *body)) for column in range(3)]
    widths[2] += max(0, max(map(len, headings)) - sum(widths) - 6)
    rule = f"+-{'-+-'.join('-' * width for width in widths)}-+"

    def line(cells: tuple[str, str, str], alignments: str) -> str:
        return f"| {' | '.join(format(*each) for each in zip(cells, _formats(alignments, widths), strict=True))} |"

    top = [f"| {heading:<{len(rule) - 4}} |" for heading in headings]
    return [rule, *top, rule, line(header, "^^^"), rule, *(line(cells, "><<") for cells in body), rule]


def _formats(alignments: str, widths: list[int]) -> list[str]:
    return [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]


def lane_types(config: LinkConfig, number: int) -> Iterator[str]:
    """Name the uses of one lane, such as "am" or "rma_bw#0". The number is its rank among the lanes of that type."""
    for lane_type in config.lanes[number].types:
        rank = f"#{config.of_type(lane_type).index(number)}" if lane_type in _RANKED else ""
        yield f"{str(lane_type.name).lower()}{rank}"


def table_printer(name: str, settings: Settings) -> Callable[[Query, Table], None] | None:
    """Give the function that prints each new protocol table as `UCX_PROTO_INFO` asks, or None if it asks for none.

    The setting is yes, no, or a pattern for the titles to print. A table is built when it is first used, so libucp's
    value `used` means the same as `y`.
    """
    wanted = settings.proto_info
    if wanted.lower() in _NO:
        return None

    def print_table(query: Query, table: Table) -> None:
        if wanted.lower() in _YES or fnmatch.fnmatchcase(title(query), wanted):
            prefix = f"[{time.time():.6f}] [{socket.gethostname()}:{os.getpid()}]"
            print("\n".join(f"{prefix} {line}" for line in table_lines(name, query, table)), flush=True)

    return print_table
