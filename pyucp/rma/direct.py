"""An access through a mapping is over as its call returns, so it can skip the transfer and the link's queue.

Selection still decides: this serves only where the table gives every size to a protocol that would make the very
same call. Whatever is out of the ordinary, a wrong argument included, gets None here and takes the long way.
"""

from typing import Any, Final

from pyucp.base.errors import UcpError
from pyucp.base.status import OK
from pyucp.dt.iterator import DataIterator
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation
from pyucp.proto.request import Request
from pyucp.rma.offload import Offloaded
from pyucp.rma.operations import RemoteKey
from pyucp.rma.wire import ATOMIC_SIZES, OPCODES
from pyucp.transports.base import Channel

_PUT: Final = Operation.PUT
_GET: Final = Operation.GET
_FETCH: Final = Operation.AMO_FETCH


class _Done(Request[Any]):
    __slots__ = ()

    def _describe(self) -> str:
        return f"access from {self._engine.name} to shared memory"


def put(link: Link, data: DataIterator, address: int, rkey: RemoteKey) -> Request[None] | None:
    if not isinstance(data, memoryview) or (way := _way(link, _PUT, address, rkey)) is None:
        return None
    channel, key = way
    try:
        channel.put(data, address, key, _never_called)
    except UcpError:
        return None
    return _done(link, None)


def get(link: Link, data: DataIterator, address: int, rkey: RemoteKey) -> Request[None] | None:
    if not isinstance(data, memoryview) or (way := _way(link, _GET, address, rkey)) is None:
        return None
    channel, key = way
    try:
        channel.get(data, address, key, _never_called)
    except UcpError:
        return None
    return _done(link, None)


def atomic(
    link: Link, op: str, value: int, compare: int | None, size: int, fetch: bool, address: int, rkey: RemoteKey
) -> Request[int | None] | None:
    if (way := _way(link, _FETCH, address, rkey)) is None:
        return None
    compares = type(compare) is int if op == "cswap" else compare is None
    if not (compares and op in OPCODES and type(value) is type(size) is int and size in ATOMIC_SIZES):
        return None
    channel, key = way
    try:
        old = channel.atomic(op, size, value, compare or 0, address, key)
    except UcpError:
        return None
    return _done(link, old if fetch else None)


def _way(link: Link, operation: Operation, address: int, rkey: RemoteKey) -> tuple[Channel, bytes] | None:
    """The channel and its part of the key, if the access may go now."""
    if not isinstance(rkey, RemoteKey) or rkey._link is not link or link.config is None:
        return None
    if operation not in rkey._ways:
        rkey._ways[operation] = None if link.engine.trace is not None else _select(link, operation, rkey)
    way = rkey._ways[operation]
    if way is None or link.pending or link.in_order.open or link.error is not None or type(address) is not int:
        return None
    return way


def _select(link: Link, operation: Operation, rkey: RemoteKey) -> tuple[Channel, bytes] | None:
    assert link.config is not None
    reach = link.config.reach(rkey._key, link.refused)
    if operation is _FETCH:
        tables = [link.tables[each, memoryview, reach] for each in (Operation.AMO_POST, _FETCH)]
        protocols = [table.protocol_for(size) for table in tables for size in ATOMIC_SIZES]
    else:
        protocols = link.tables[operation, memoryview, reach].protocols
    lane, *others = {each.mapping_lane if isinstance(each, Offloaded) else None for each in protocols}
    if lane is None or others:
        return None
    return link.lanes[lane].channel, link.lanes[lane].config.key_in(rkey._key)


def _done(link: Link, value: int | None) -> Request[Any]:
    request = _Done(link.engine)
    request._value, request.status, request.done = value, OK, True
    return request


def _never_called() -> None:
    raise AssertionError("a channel that maps memory ends each access at once")
