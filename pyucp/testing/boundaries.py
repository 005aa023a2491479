"""This module finds the message sizes at which the stack changes what it does.

Mistakes gather where one protocol gives way to the next, and where a message first needs a second fragment. Those sizes
depend on the device and the settings, so they are read from the stack's own selection tables, and not listed by hand.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final

from pyucp.base.errors import InvalidParam
from pyucp.config.reading import read_settings
from pyucp.core.endpoint import Endpoint
from pyucp.core.protocols import PROTOCOLS, checked_plug_ins
from pyucp.proto.agreement import is_agreeing
from pyucp.proto.lane import LaneConfig, LinkConfig
from pyucp.proto.protocol import Operation, SomeProtocol
from pyucp.proto.select import Selector, Tables
from pyucp.proto.senders import MultiFragment
from pyucp.transports.registry import choose_devices, load_transports

MAX_SIZE: Final = 4 << 20

_OPERATIONS: Final = (Operation.TAG_SEND, Operation.TAG_SEND_SYNC, Operation.RNDV_SEND)


def boundary_sizes(
    source: Endpoint | Mapping[str, str] | None = None,
    max_size: int = MAX_SIZE,
    *,
    protocols: Iterable[type[SomeProtocol]] = (),
) -> list[int]:
    """List 0, 1, and the sizes around each change of protocol and each end of a first fragment, in order.

    `source` is a connected endpoint, which brings its own plug-ins; or else settings and `protocols`, as `Context`
    takes them, for a peer that has the same.
    """
    if max_size < 0:
        raise InvalidParam(f"max_size is a number of bytes from 0 up, not {max_size}")
    edges = {edge for tables in _tables_of(source, checked_plug_ins(protocols)) for edge in _edges(tables)}
    return sorted({size for edge in {0, *edges} for size in (edge - 1, edge, edge + 1) if 0 <= size <= max_size})


def _tables_of(source: Endpoint | Mapping[str, str] | None, plug_ins: Sequence[type[SomeProtocol]]) -> Iterable[Tables]:
    """Give the selection tables of an endpoint, or those of each device that the settings would choose."""
    if isinstance(source, Endpoint):
        if plug_ins:
            raise InvalidParam("protocols go with settings; an endpoint has those that it has agreed on with its peer")
        if not source.transports or source._link.error is not None or is_agreeing(source._link):
            raise InvalidParam(f"{source} has no protocols to take sizes from; it must be ready(), and still open")
        return [source._link.tables]
    settings = read_settings(source)
    selector = Selector(PROTOCOLS, settings, plug_ins=plug_ins)
    shared = frozenset(protocol.name for protocol in plug_ins)
    # Choosing devices only lists them, and opens none.
    devices = choose_devices(settings, load_transports(settings))
    return [
        selector.tables(LinkConfig(LaneConfig(device), plug_ins=shared)) for _, device in devices if device.max_bcopy
    ]


def _edges(tables: Tables) -> Iterator[int]:
    """Yield the last size of each protocol's range, and the largest size that fits in its first fragment."""
    for operation in _OPERATIONS:
        for first, last, protocol in tables[operation, memoryview].ranges():
            yield last
            if isinstance(protocol, MultiFragment):
                fragment = protocol.frame_size - protocol.header_size
                if first <= fragment <= last:
                    yield fragment
