"""`pyucp info -e`: makes an endpoint, and shows its lanes and the protocol for each size."""

from collections.abc import Iterator, Sequence
from typing import Final

import attrs

import pyucp
from pyucp.cli import why
from pyucp.config.syntax import INF
from pyucp.core.tables import lane_types, rows, table_lines, title
from pyucp.proto.cost import PerfType
from pyucp.proto.lane import LaneType, LinkConfig, Locality, RkeyConfig
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation, Query
from pyucp.proto.select import Table
from pyucp.transports.base import DeviceKind
from pyucp.transports.simulated.devices import SimulatedDevice

PLACEMENTS: Final = ("self", "intra", "inter")

# An endpoint has these lane types whatever its features. Tags and active messages add those in `_MESSAGES`.
_ALWAYS: Final = LaneType.AM | LaneType.KEEPALIVE | LaneType.WIREUP
_MESSAGES: Final = LaneType.RMA_BW | LaneType.RKEY_PTR | LaneType.AM_BW
_NONE: Final = LaneType(0)

FEATURES: Final[dict[str, tuple[tuple[Operation, ...], LaneType]]] = {
    "t": ((Operation.TAG_SEND,), _MESSAGES | LaneType.TAG),
    "m": ((Operation.AM_SEND, Operation.AM_SEND_REPLY), _MESSAGES),
    "s": ((Operation.STREAM_SEND,), _NONE),
    "r": ((Operation.PUT, Operation.GET), LaneType.RMA | LaneType.RMA_BW),
    "a": ((Operation.AMO_POST, Operation.AMO_FETCH), LaneType.AMO),
    "e": ((), _NONE),  # This letter asks for error mode peer.
    "w": ((), _NONE),  # This letter asks for wakeup, which every worker has.
}
"""By `ucx_info`'s letter: the operations to show, and the types of lane that they use."""


def describe_endpoint(
    features: str,
    placement: str,
    size: int | None = None,
    plot: str | None = None,
    devices: Sequence[SimulatedDevice] = (),
) -> tuple[dict[str, object], list[str]]:
    """Make an endpoint, and return its lanes and protocol tables both as data for JSON and as lines of text."""
    with why.workers_on(devices) as create_worker:
        worker = create_worker(name="pyucp")
        peer = worker if placement == "self" else create_worker()
        address = _network_only(peer) if placement == "inter" else peer.address
        endpoint = worker.connect(address, error_mode="peer" if "e" in features else "none")
        endpoint.ready().wait(10)
        link = endpoint._link
        # The two workers share a process, so the locality is set by hand.
        if placement == "inter":
            assert link.config is not None
            link.configure(attrs.evolve(link.config, locality=Locality.INTER_NODE))
        config = _for_features(link, features)
        lanes, tables = list(_lanes(config)), list(_tables(link, config, features))
        operations = list(dict.fromkeys(query.operation for query, _ in tables))
        reasons, reason_lines = ({}, []) if size is None else why.reasons(endpoint, operations, size)
        if plot is not None:
            why.plot(endpoint, operations, size, plot)
    lines = ["", "UCP endpoint", ""]
    lines += (f"{f'lane[{number}]':>23}: {device:<24} {' '.join(types)}" for number, device, types in lanes)
    lines += ["", *(line for query, table in tables for line in table_lines("pyucp", query, table))]
    facts: dict[str, object] = {
        "lanes": [{"lane": number, "device": device, "types": types} for number, device, types in lanes],
        "tables": [{"title": title(query), "ranges": list(_ranges(query, table))} for query, table in tables],
    }
    return facts | reasons, [f"# {line}".rstrip() for line in (*lines, *reason_lines)]


def _network_only(peer: pyucp.Worker) -> bytes:
    """Return a worker's address with only its network devices, so that it is reached as if from another host."""
    networks = [interface for interface in peer._interfaces if interface.device.kind is DeviceKind.NETWORK]
    return peer._wireup.identity.address(networks).pack()


def _for_features(link: Link, features: str) -> LinkConfig:
    """Return the lanes that a libucp context with only these features would have.

    pyucp always chooses lanes for every feature, so the lane types that these features do not use are removed.
    """
    assert link.config is not None
    wanted = _ALWAYS
    for letter in features:
        wanted |= FEATURES[letter][1]
    if "r" not in features and link.engine.settings.rndv_scheme in ("am", "rkey_ptr"):
        wanted &= ~LaneType.RMA_BW
    am, *others = (attrs.evolve(lane, types=lane.types & wanted) for lane in link.config.lanes)
    return attrs.evolve(link.config, am=am, others=tuple(lane for lane in others if lane.types))


def _lanes(config: LinkConfig) -> Iterator[tuple[int, str, list[str]]]:
    for number, lane in enumerate(config.lanes):
        yield number, str(lane.device), list(lane_types(config, number))


def _tables(link: Link, config: LinkConfig, features: str) -> Iterator[tuple[Query, Table]]:
    """Yield the protocol table of each operation that the features ask for.

    Remote memory is taken to be accessible on every lane, as memory that `mem_map` has allocated is.
    """
    selector = link.engine.selector
    for operation in dict.fromkeys(operation for letter in features for operation in FEATURES[letter][0]):
        reach = RkeyConfig(frozenset(range(len(config.lanes)))) if operation.names_memory else None
        for perf_type in PerfType if link.engine.settings.cost_profile == "libucp" else [PerfType.LATENCY]:
            query = selector.query(operation, memoryview, config, reach, perf_type)
            table = selector.table(query)
            yield query, table
            # libucp builds the tables of its other goals only to see how far it may send short.
            if reach is not None or "short" not in table.protocols[0].name:
                break


def _ranges(query: Query, table: Table) -> Iterator[dict[str, object]]:
    for row in rows(query, table):
        yield row._asdict() | {"last": None if row.last == INF else row.last}
