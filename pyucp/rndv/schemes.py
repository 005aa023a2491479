"""What the schemes share in selection."""

from pyucp.config.syntax import INF
from pyucp.proto.cost import Cost
from pyucp.proto.protocol import SCHEME_PRIORITY, Candidate, Query, SomeProtocol, Unfit


def scheme_threshold(query: Query, *names: str) -> int | None:
    """`UCX_RNDV_SCHEME` forces nothing. It turns the other schemes off, and they still serve if they alone can."""
    return None if query.settings.rndv_scheme in ("auto", *names) else INF


def scheme_candidate(query: Query, protocol: SomeProtocol, cost: Cost, *names: str) -> Candidate:
    return Candidate(protocol, cost, scheme_threshold(query, *names), SCHEME_PRIORITY)


def require_contiguous(query: Query) -> None:
    if not query.contiguous:
        raise Unfit("the buffer is not contiguous")
