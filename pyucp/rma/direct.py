"""A put, get or atomic through a mapping is over as its call returns, so it needs no transfer and no place in a queue.

This is for RMA what `proto/inline.py` is for messages. The link's table still chooses the protocol, that protocol's
own method makes the access, and a trace gets the same events. Whatever is out of the ordinary, a wrong argument
included, gets None here and is then posted as a transfer.
"""

from typing import Any, Final

from pyucp.base.errors import UcpError
from pyucp.dt.iterator import DataIterator
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation, SomeProtocol
from pyucp.proto.request import Request
from pyucp.proto.select import Table
from pyucp.proto.transfer import trace_posted
from pyucp.rma.fence import Ordering
from pyucp.rma.offload import Offloaded, OffloadedAtomic, OffloadedGet, OffloadedPut
from pyucp.rma.operations import RemoteKey
from pyucp.rma.wire import ATOMIC_SIZES, OPCODES
from pyucp.tracing.trace import ProtocolChosen
from pyucp.transports.base import Channel

_PUT: Final = Operation.PUT
_GET: Final = Operation.GET

Way = tuple[Table, Channel, bytes]
"""The table of an operation that goes through a mapping, the channel that maps, and that lane's part of the key."""


class _Done(Request[Any]):
    __slots__ = ()

    def _describe(self) -> str:
        return f"access from {self._engine.name} to shared memory"


def put(link: Link, data: DataIterator, address: int, rkey: RemoteKey) -> Request[None] | None:
    if not isinstance(data, memoryview) or not data or (way := _way(link, _PUT, address, rkey)) is None:
        return None
    table, channel, key = way
    if not isinstance(protocol := table.protocol_for(len(data)), OffloadedPut):
        return None
    try:
        protocol.put(channel, data, address, key, _never_called)
    except UcpError:
        return None
    return _done(link, _PUT, len(data), protocol, None)


def get(link: Link, data: DataIterator, address: int, rkey: RemoteKey) -> Request[None] | None:
    if not isinstance(data, memoryview) or not data or (way := _way(link, _GET, address, rkey)) is None:
        return None
    table, channel, key = way
    if not isinstance(protocol := table.protocol_for(len(data)), OffloadedGet):
        return None
    try:
        protocol.get(channel, data, address, key, _never_called)
    except UcpError:
        return None
    return _done(link, _GET, len(data), protocol, None)


def atomic(
    link: Link, op: str, value: int, compare: int | None, size: int, fetch: bool, address: int, rkey: RemoteKey
) -> Request[int | None] | None:
    operation = Operation.AMO_FETCH if fetch or op in ("swap", "cswap") else Operation.AMO_POST
    if (way := _way(link, operation, address, rkey)) is None:
        return None
    compares = type(compare) is int if op == "cswap" else compare is None
    if not (compares and op in OPCODES and type(value) is type(size) is int and size in ATOMIC_SIZES):
        return None
    table, channel, key = way
    if not isinstance(protocol := table.protocol_for(size), OffloadedAtomic):
        return None
    try:
        old = protocol.apply(channel, op, value, compare or 0, address, key)
    except UcpError:
        return None
    return _done(link, operation, size, protocol, old if fetch else None)


def _way(link: Link, operation: Operation, address: int, rkey: RemoteKey) -> Way | None:
    """Give the way for an access, unless it must wait behind others or cannot go through a mapping."""
    if not isinstance(rkey, RemoteKey) or rkey._link is not link or link.config is None or link.error is not None:
        return None
    if link.pending or type(address) is not int:
        return None
    if operation not in rkey._ways:
        rkey._ways[operation] = _select(link, operation, rkey)
    way = rkey._ways[operation]
    return None if way is None or link.part(Ordering).in_order.open else way


def _select(link: Link, operation: Operation, rkey: RemoteKey) -> Way | None:
    """There is a way only if every offloaded protocol in the table may go direct, through one and the same lane."""
    assert link.config is not None
    table = link.tables[operation, memoryview, link.config.reach(rkey._key)]
    lanes = {
        each.mapping_lane if each.may_go_direct else None for each in table.protocols if isinstance(each, Offloaded)
    }
    if len(lanes) != 1 or (lane := lanes.pop()) is None:
        return None
    return table, link.lanes[lane].channel, link.lanes[lane].config.key_in(rkey._key)


def _done(link: Link, operation: Operation, length: int, protocol: SomeProtocol, value: int | None) -> Request[Any]:
    request = _Done(link.engine)
    if (trace := link.engine.trace) is not None:
        trace_posted(trace, request, link, operation, length, None)
        trace.emit(ProtocolChosen, trace.number(request), protocol.name)
    request._finish(value, None)
    return request


def _never_called() -> None:
    raise AssertionError("a channel that maps memory ends each access at once")
