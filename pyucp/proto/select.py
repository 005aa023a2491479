"""Protocol selection: the cheapest protocol at each size, worked out once for each link configuration.

A threshold setting is not a switch. It bars a protocol below some size, and from there on lets it shut out
those of lower priority; what is left competes on cost (`proto_select.c`).
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final

import attrs

from pyucp.base.linear import Linear, lower_envelope
from pyucp.config.settings import Settings
from pyucp.config.syntax import INF
from pyucp.proto.cost import Factors, PerfType
from pyucp.proto.lane import LinkConfig, PeerKind, RkeyConfig
from pyucp.proto.protocol import Candidate, Operation, Protocol, Query, SomeProtocol, Unfit


class _Placeholder(Protocol[object]):
    """Stands in a table where there is no protocol to run. `Transfer.advance` knows the two instances."""

    name = "reconfig"
    operations = ()

    def __init__(self, description: str) -> None:
        self.description = description

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        return iter(())

    def progress(self, transfer: object) -> bool:
        return False


RECONFIG: Final = _Placeholder("stub protocol")
"""The protocol of a transfer that has to select later, as when its link has no lanes yet (`proto_reconfig.c`)."""

NO_PROTOCOL: Final = _Placeholder("no protocol")
"""The protocol of the sizes that nothing serves, because `UCX_PROTOS` has left nothing."""


@attrs.frozen
class Verdict:
    """How one candidate fares at one size."""

    candidate: Candidate
    factors: Factors | None  # These are the terms of its cost, or None if it cannot send that size.
    seconds: float | None
    barred: str | None  # This says why it does not compete, if it does not.
    chosen: bool


@attrs.frozen
class Table:
    """The outcome of selection for one query: a protocol for every size.

    `protocols[i]` serves the sizes above `ends[i - 1]`, up to and including `ends[i]`. The other fields are kept to
    explain the choice.
    """

    ends: list[int]
    protocols: list[SomeProtocol]
    candidates: Sequence[Candidate] = ()
    unfit: Mapping[str, str] = attrs.field(factory=dict)  # This says why each protocol that made no offer did not.
    perf_type: PerfType = PerfType.LATENCY

    def protocol_for(self, length: int) -> SomeProtocol:
        return self.protocols[bisect_left(self.ends, length)]

    def ranges(self) -> Iterator[tuple[int, int, SomeProtocol]]:
        """Give each run of sizes as its first size, its last size and its protocol."""
        first = 0
        for last, protocol in zip(self.ends, self.protocols, strict=True):
            yield first, last, protocol
            first = last + 1

    def verdicts(self, size: int) -> list[Verdict]:
        """Explain why that size gets its protocol, with one entry for each candidate."""
        lines = _lines_at(size, [list(candidate.cost.lines(self.perf_type)) for candidate in self.candidates])
        bars = _bars({index: self.candidates[index] for index in lines}, size)
        verdicts = []
        for index, candidate in enumerate(self.candidates):
            if index in lines:
                factors = next(each.factors for each in candidate.cost if each.first <= size <= each.last)
                chosen = candidate.protocol is self.protocol_for(size)
                verdicts.append(Verdict(candidate, factors, lines[index](size), bars.get(index), chosen))
            else:
                verdicts.append(Verdict(candidate, None, None, _sizes_of(candidate), False))
        return verdicts


_Pieces = Sequence[tuple[int, int, Linear]]


def build_table(
    candidates: Sequence[Candidate], unfit: Mapping[str, str] | None = None, perf_type: PerfType = PerfType.LATENCY
) -> Table:
    """Find the cheapest candidate at every size.

    The sizes are cut into runs within which each cost is one straight line and no threshold is passed. In each run the
    winners form the lower envelope of the lines.
    """
    table, first = Table([], [], candidates, unfit or {}, perf_type), 0
    costs = [list(candidate.cost.lines(perf_type)) for candidate in candidates]
    while first <= INF:
        lines, last = _lines_at(first, costs), _last_size_alike(candidates, costs, first)
        bars = _bars({index: candidates[index] for index in lines}, first)
        rivals = [index for index in lines if index not in bars]
        if rivals:
            for end, winner in lower_envelope([lines[index] for index in rivals], first, last):
                _extend(table, end, candidates[rivals[winner]].protocol)
        else:
            _extend(table, last, NO_PROTOCOL)
        first = last + 1
    return table


def _lines_at(size: int, costs: Sequence[_Pieces]) -> dict[int, Linear]:
    """Give the cost line of each candidate that can send that size, by the candidate's index."""
    return {index: line for index, cost in enumerate(costs) for first, last, line in cost if first <= size <= last}


def _last_size_alike(candidates: Sequence[Candidate], costs: Sequence[_Pieces], first: int) -> int:
    """Give the last size, from `first` on, at which no candidate has yet changed its line or passed its threshold."""
    edges = [INF, *(edge for cost in costs for start, end, _ in cost for edge in (start - 1, end))]
    edges += (each.forced_from - 1 for each in candidates if each.forced_from is not None)
    return min(edge for edge in edges if edge >= first)


def _bars(candidates: Mapping[int, Candidate], size: int) -> dict[int, str]:
    """Give the candidates that thresholds bar at this size, and why. If that would be all of them, none is barred."""
    bars = {
        index: "it is a last resort, or a setting has turned it off"
        if candidate.threshold == INF
        else f"a threshold setting keeps it for {candidate.threshold} bytes and up"
        for index, candidate in candidates.items()
        if candidate.threshold is not None and (candidate.threshold == INF or candidate.threshold > size)
    }
    forced = [each for each in candidates.values() if each.forced_from is not None and each.forced_from <= size]
    if (top := max(forced, key=lambda each: each.priority, default=None)) is not None:
        cause = "the cost profile" if top.threshold is None else "a threshold setting"
        outranked = f"{cause} forces {top.protocol.name} from {top.forced_from} bytes, which outranks it"
        bars = {index: outranked for index, each in candidates.items() if each.priority < top.priority} | bars
    return {} if len(bars) == len(candidates) else bars


def _sizes_of(candidate: Candidate) -> str:
    """Say which sizes a candidate serves, as the reason why it does not serve some other."""
    segments = candidate.cost.segments
    if not segments:
        return "its header leaves no room in a frame"
    first, last = segments[0].first, segments[-1].last
    return f"it serves only {first} bytes and up" if last == INF else f"it serves only {first} to {last} bytes"


def _extend(table: Table, end: int, protocol: SomeProtocol) -> None:
    """Let `protocol` serve the sizes from the table's present end up to `end`."""
    if table.protocols and table.protocols[-1] is protocol:
        table.ends[-1] = end
    else:
        table.ends.append(end)
        table.protocols.append(protocol)


class Tables(dict[tuple[Operation, type] | tuple[Operation, type, RkeyConfig], Table]):
    """The tables of one link configuration, built on first use.

    They go by operation and datatype class, and for an operation that has a key to the peer's memory, by its reach.
    """

    def __init__(self, selector: "Selector", lanes: LinkConfig | None) -> None:
        self._selector = selector
        self._lanes = lanes

    def __missing__(self, key: tuple[Operation, type] | tuple[Operation, type, RkeyConfig]) -> Table:
        selector = self._selector
        if self._lanes is None:
            table = Table([INF], [RECONFIG])
        else:
            query = selector.query(key[0], key[1], self._lanes, key[2] if len(key) == 3 else None)
            table = selector.table(query)
            if selector.on_table is not None:
                selector.on_table(query, table)
        self[key] = table
        return table


class Selector:
    """Chooses among `protocols`, whose order breaks ties. `on_table` is told of each table that a link needs."""

    def __init__(
        self,
        protocols: Sequence[type[SomeProtocol]],
        settings: Settings,
        on_table: Callable[[Query, Table], object] | None = None,
        plug_ins: Sequence[type[SomeProtocol]] = (),
    ) -> None:
        self.on_table = on_table
        self.plug_ins = tuple(plug_ins)  # The user has added these. They win ties, and need the peer to have them.
        self.protocols = (*plug_ins, *protocols)
        self._settings = settings
        self._tables: dict[LinkConfig | None, Tables] = {}

    def tables(self, lanes: LinkConfig | None) -> Tables:
        """Give the tables of a link configuration. With no lanes, each gives `RECONFIG`, which waits for some."""
        if lanes not in self._tables:
            self._tables[lanes] = Tables(self, lanes)
        return self._tables[lanes]

    def query(
        self,
        operation: Operation,
        datatype: type,
        lanes: LinkConfig,
        reach: RkeyConfig | None = None,
        perf_type: PerfType = PerfType.LATENCY,
    ) -> Query:
        return Query(operation, datatype, lanes, self._settings, self.candidates, reach, perf_type)

    def table(self, query: Query) -> Table:
        return build_table(*self._probe(query), query.perf_type)

    def candidates(self, query: Query) -> list[Candidate]:
        return self._probe(query)[0]

    def _probe(self, query: Query) -> tuple[list[Candidate], dict[str, str]]:
        """Ask each protocol that serves the operation, and give the offers and the reasons for making none."""
        found: list[Candidate] = []
        unfit: dict[str, str] = {}
        for protocol in self.protocols:
            if query.operation in protocol.operations:
                try:
                    found += self._offers(protocol, query)
                except Unfit as reason:
                    unfit[protocol.name] = str(reason)
        return found, unfit

    def _offers(self, protocol: type[SomeProtocol], query: Query) -> list[Candidate]:
        """Give one protocol's offers. One that `UCX_PROTOS` leaves out is still a last resort for answering a peer."""
        if protocol in self.plug_ins and protocol.name not in (query.lanes.plug_ins or ()):
            raise Unfit(_why_not_shared(query.lanes))
        allowed = self._settings.protos.allows(protocol.name)
        if not allowed and not query.operation.answers_peer:
            raise Unfit(f"{self._settings.describe('protos')}, leaves it out")
        offers = [offer if allowed else attrs.evolve(offer, threshold=INF) for offer in protocol.probe(query)]
        if not offers:
            raise Unfit("it does not suit these lanes or this datatype")
        return offers


def _why_not_shared(lanes: LinkConfig) -> str:
    """Say why a plug-in that this worker has may not be used on a link."""
    if lanes.peer is not PeerKind.PYUCP:
        return "the peer is libucp, which has no plug-in protocols"
    if lanes.plug_ins is None:
        return "the peer has yet to say whether it has it"
    return "the peer does not have it, or has a version with other headers"
