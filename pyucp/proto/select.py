"""Protocol selection: the cheapest protocol at each size, worked out once for each link configuration.

A threshold setting is not a switch. It bars a protocol below some size, and from there on lets it shut out
those of lower priority; what is left competes on cost (`proto_select.c`).
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import attrs

from pyucp.base.linear import lower_envelope
from pyucp.base.settings import Settings
from pyucp.base.syntax import INF
from pyucp.proto.lane import LinkConfig
from pyucp.proto.protocol import Candidate, Operation, Protocol, Query
from pyucp.proto.reconfig import NoProtocol, Reconfig


@attrs.frozen
class Table:
    """`protocols[i]` serves the sizes above `ends[i - 1]`, up to and including `ends[i]`."""

    ends: list[int]
    protocols: list[Protocol]

    def protocol_for(self, length: int) -> Protocol:
        return self.protocols[bisect_left(self.ends, length)]

    def ranges(self) -> Iterator[tuple[int, int, Protocol]]:
        first = 0
        for last, protocol in zip(self.ends, self.protocols, strict=True):
            yield first, last, protocol
            first = last + 1


def build_table(candidates: Sequence[Candidate]) -> Table:
    table, first, no_protocol = Table([], []), 0, NoProtocol()
    while first <= INF:
        lines = [
            (candidate, segment.factors.total())
            for candidate in candidates
            for segment in candidate.cost
            if segment.first <= first <= segment.last
        ]
        last = _last_size_alike(candidates, first)
        allowed = _allowed([candidate for candidate, _ in lines], first)
        lines = [(candidate, line) for candidate, line in lines if any(candidate is other for other in allowed)]
        if lines:
            for end, index in lower_envelope([line for _, line in lines], first, last):
                _extend(table, end, lines[index][0].protocol)
        else:
            _extend(table, last, no_protocol)
        first = last + 1
    return table


def _last_size_alike(candidates: Sequence[Candidate], first: int) -> int:
    """How far from `first` no candidate changes its line or passes its threshold."""
    edges = [INF]
    for candidate in candidates:
        for segment in candidate.cost:
            edges += segment.first - 1, segment.last
        if candidate.threshold is not None and candidate.threshold != INF:
            edges.append(candidate.threshold - 1)
    return min(edge for edge in edges if edge >= first)


def _allowed(candidates: list[Candidate], size: int) -> list[Candidate]:
    enabled = [c for c in candidates if c.threshold is None or (c.threshold != INF and c.threshold <= size)]
    floor = max((c.priority for c in enabled if c.threshold is not None), default=0)
    return [c for c in enabled if c.priority >= floor] or candidates


def _extend(table: Table, end: int, protocol: Protocol) -> None:
    if table.protocols and table.protocols[-1] is protocol:
        table.ends[-1] = end
    else:
        table.ends.append(end)
        table.protocols.append(protocol)


class InlineSizes(dict[Operation, int]):
    """For each operation, the most contiguous bytes that can be sent inline; -1 for none."""

    def __init__(self, tables: "Tables") -> None:
        self._tables = tables

    def __missing__(self, operation: Operation) -> int:
        size = -1
        for _, last, protocol in self._tables[operation, memoryview].ranges():
            size = max(size, min(last, protocol.inline_size))
            if size < last:
                break
        self[operation] = size
        return size


class Tables(dict[tuple[Operation, type], Table]):
    """The tables of one link configuration, by operation and datatype class, built on first use."""

    def __init__(self, selector: "Selector", lanes: LinkConfig | None) -> None:
        self._selector = selector
        self._lanes = lanes
        self.inline_sizes = InlineSizes(self)

    def __missing__(self, key: tuple[Operation, type]) -> Table:
        if self._lanes is None:
            table = Table([INF], [Reconfig()])
        else:
            table = build_table(self._selector.candidates(self._selector.query(*key, self._lanes)))
        self[key] = table
        return table


class Selector:
    """Chooses among `protocols`, whose order breaks ties."""

    def __init__(self, protocols: Sequence[type[Protocol]], settings: Settings) -> None:
        self._protocols = protocols
        self._settings = settings
        self._tables: dict[LinkConfig | None, Tables] = {}

    def tables(self, lanes: LinkConfig | None) -> Tables:
        """With no lanes, every table gives the protocol that waits for some."""
        if lanes not in self._tables:
            self._tables[lanes] = Tables(self, lanes)
        return self._tables[lanes]

    def query(self, operation: Operation, datatype: type, lanes: LinkConfig) -> Query:
        return Query(operation, datatype, lanes, self._settings, self.candidates)

    def candidates(self, query: Query) -> list[Candidate]:
        found: list[Candidate] = []
        for protocol in self._protocols:
            if query.operation not in protocol.operations:
                continue
            if self._settings.protos.allows(protocol.name):
                found += protocol.probe(query)
            elif query.operation.answers_peer:
                found += (attrs.evolve(candidate, threshold=INF) for candidate in protocol.probe(query))
        return found
