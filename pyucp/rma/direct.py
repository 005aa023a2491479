"""A direct access is a put, get or atomic through a mapping, made without a transfer or a place in the link's queue.

It needs neither, because it is over as its call returns. This is for RMA what `proto/inline.py` is for messages. The
link's table still chooses the protocol, that protocol's own method makes the access, and a trace gets the same events.

`put`, `get` and `atomic` give None for anything out of the ordinary, a wrong argument included. The endpoint then posts
a transfer, which reports any error.
"""

from typing import Final, TypeVar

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

DirectPath = tuple[Table, Channel, bytes]
"""A direct access needs the operation's protocol table, the channel that maps, and that lane's part of the rkey."""


Result = TypeVar("Result")


class _Done(Request[Result]):
    """The request of a direct access, which has completed before the user sees it."""

    __slots__ = ()

    def _describe(self) -> str:
        return f"access from {self._engine.name} to shared memory"


def put(link: Link, data: DataIterator, address: int, rkey: RemoteKey) -> Request[None] | None:
    """Write `data` through a mapping and give a completed request, or give None if a transfer must do it."""
    if not isinstance(data, memoryview) or not data or (path := _direct_path(link, _PUT, address, rkey)) is None:
        return None
    table, channel, key = path
    if not isinstance(protocol := table.protocol_for(len(data)), OffloadedPut):
        return None
    try:
        protocol.put(channel, data, address, key, _never_called)
    except UcpError:
        return None
    return _done(link, _PUT, len(data), protocol, None)


def get(link: Link, data: DataIterator, address: int, rkey: RemoteKey) -> Request[None] | None:
    """Read into `data` through a mapping and give a completed request, or give None if a transfer must do it."""
    if not isinstance(data, memoryview) or not data or (path := _direct_path(link, _GET, address, rkey)) is None:
        return None
    table, channel, key = path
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
    """Apply an atomic through a mapping and give a completed request, or give None if a transfer must do it."""
    operation = Operation.AMO_FETCH if fetch or op in ("swap", "cswap") else Operation.AMO_POST
    if (path := _direct_path(link, operation, address, rkey)) is None:
        return None
    compares = type(compare) is int if op == "cswap" else compare is None
    if not (compares and op in OPCODES and type(value) is type(size) is int and size in ATOMIC_SIZES):
        return None
    table, channel, key = path
    if not isinstance(protocol := table.protocol_for(size), OffloadedAtomic):
        return None
    try:
        old = protocol.apply(channel, op, value, compare or 0, address, key)
    except UcpError:
        return None
    return _done(link, operation, size, protocol, old if fetch else None)


def _direct_path(link: Link, operation: Operation, address: int, rkey: RemoteKey) -> DirectPath | None:
    """Give the path for a direct access, or None if it must wait behind others or cannot go through a mapping."""
    if not isinstance(rkey, RemoteKey) or rkey._link is not link or link.config is None or link.error is not None:
        return None
    if link.pending or type(address) is not int:
        return None
    if operation not in rkey._direct_paths:
        rkey._direct_paths[operation] = _select(link, operation, rkey)
    path = rkey._direct_paths[operation]
    return None if path is None or link.part(Ordering).in_order.open else path


def _select(link: Link, operation: Operation, rkey: RemoteKey) -> DirectPath | None:
    """Find the path for an rkey. There is one only if all offloaded protocols in the table go direct on one lane."""
    assert link.config is not None
    table = link.tables[operation, memoryview, link.config.reach(rkey._key)]
    lanes = {
        each.mapping_lane if each.may_go_direct else None for each in table.protocols if isinstance(each, Offloaded)
    }
    if len(lanes) != 1 or (lane := lanes.pop()) is None:
        return None
    return table, link.lanes[lane].channel, link.lanes[lane].config.key_in(rkey._key)


def _done(link: Link, operation: Operation, length: int, protocol: SomeProtocol, value: Result) -> Request[Result]:
    """Make the completed request, and emit the events that a transfer would have."""
    request: _Done[Result] = _Done(link.engine)
    if (trace := link.engine.trace) is not None:
        trace_posted(trace, request, link, operation, length, None)
        trace.emit(ProtocolChosen, trace.number(request), protocol.name)
    request._finish(value, None)
    return request


def _never_called() -> None:
    raise AssertionError("a channel that maps memory ends each access at once")
