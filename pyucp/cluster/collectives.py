"""The collectives on arrays. Each checks its arguments at the call, meets the other ranks, and then moves the data.

Where all that the ranks give is small, it has come with the meeting, and each rank works out its own result.
"""

import functools
from typing import Any, Final

import numpy as np

import pyucp
from pyucp.cluster import patterns
from pyucp.cluster.arrays import Array, Layout, as_bytes, checked, pack_layout, parse_layout
from pyucp.cluster.meeting import Card, agree
from pyucp.cluster.rounds import Collective, Rounds, Series

OPERATIONS: Final[dict[str, np.ufunc]] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}

SMALL: Final = 16 * 1024
"""Up to so many bytes, from all ranks together, ride on the meeting's cards."""

LONG_BROADCAST: Final = 512 * 1024
"""From so many bytes, a tree's root would spend longer sending its copies than the ranks do passing blocks round."""


def broadcast(series: Series, value: Any, root: int) -> pyucp.Request[Array]:
    array: Array | None
    if series.peers.rank == root:
        array = checked(value)
        card = _card(f"broadcast(root={root})", array, 1)
    else:
        array = None if value is None else _writable("the array that a broadcast fills", value)
        card = _card(f"broadcast(root={root})", array, None)
    return series.start("broadcast", _broadcast, card, array, root)


def allreduce(series: Series, value: Any, op: str, out: Array | None) -> pyucp.Request[Array]:
    array = _reducible(value, op)
    if out is not None:
        out = _writable("out", out)
        if (wanted := Layout(array.dtype, array.shape)) != (given := Layout(out.dtype, out.shape)):
            raise pyucp.InvalidParam(f"the result has {wanted}, but out has {given}")
    card = _card(f"allreduce(op={op})", array, series.peers.size)
    return series.start("allreduce", _reduce, card, array, OPERATIONS[op], None, out)


def reduce(series: Series, value: Any, op: str, root: int) -> pyucp.Request[Array | None]:
    array = _reducible(value, op)
    card = _card(f"reduce(op={op}, root={root})", array, series.peers.size)
    return series.start("reduce", _reduce, card, array, OPERATIONS[op], root, None)


def allgather(series: Series, value: Any) -> pyucp.Request[Array]:
    array = checked(value)
    return series.start("allgather", _gather, _card("allgather()", array, series.peers.size), array, None)


def gather(series: Series, value: Any, root: int) -> pyucp.Request[Array | None]:
    array = checked(value)
    return series.start("gather", _gather, _card(f"gather(root={root})", array, series.peers.size), array, root)


def scatter(series: Series, value: Any, root: int) -> pyucp.Request[Array]:
    array = _one_row_each("scatter", value, series.peers.size) if series.peers.rank == root else None
    return series.start("scatter", _scatter, _card(f"scatter(root={root})", array, 1), array, root)


def alltoall(series: Series, value: Any) -> pyucp.Request[Array]:
    array = _one_row_each("alltoall", value, series.peers.size)
    return series.start("alltoall", _alltoall, _card("alltoall()", array, series.peers.size), array)


# The rounds. A root of None stands for every rank.


def _broadcast(ranks: Collective, card: Card, array: Array | None, root: int) -> Rounds[Array]:
    roots = (yield from agree(ranks, card))[root]
    layout = parse_layout(roots.layout)
    if array is None:
        array = np.empty(layout.shape, layout.dtype)
    if layout.nbytes <= SMALL:
        data: Any = roots.data
    else:
        data = as_bytes(array)
        if layout.nbytes < LONG_BROADCAST or ranks.size <= 4:
            yield from patterns.tree_broadcast(ranks, data, root)
        else:
            yield from patterns.scatter(ranks, data, patterns.block(data, ranks.rank, ranks.size), root)
            yield from patterns.allgather(ranks, data, complete=root)
        if array.flags.c_contiguous:
            return array
    if ranks.rank != root:
        array[...] = layout.view(data)
    return array


def _reduce(
    ranks: Collective, card: Card, array: Array, combine: np.ufunc, root: int | None, out: Array | None
) -> Rounds[Any]:
    cards = yield from agree(ranks, card)
    if array.nbytes * ranks.size <= SMALL:
        if root not in (None, ranks.rank):
            return None
        result = np.empty(array.shape, array.dtype) if out is None else out
        return combine.reduce(_stacked(cards), axis=0, out=result)
    given = np.ascontiguousarray(array).reshape(-1)
    if out is array and array.flags.c_contiguous:
        result, work = array, given
    else:
        direct = out is not None and out.flags.c_contiguous and not np.may_share_memory(out, given)
        result = out if out is not None and direct else np.empty(array.shape, array.dtype)
        work = result.reshape(-1)
    yield from patterns.reduce_scatter(ranks, given, work, combine)
    if root is not None:
        yield from patterns.gather(ranks, patterns.block(work, ranks.rank, ranks.size), work, root)
        return result if ranks.rank == root else None
    yield from patterns.allgather(ranks, work)
    if out is None or out is result:
        return result
    out[...] = result
    return out


def _gather(ranks: Collective, card: Card, array: Array, root: int | None) -> Rounds[Any]:
    cards = yield from agree(ranks, card)
    wanted = root in (None, ranks.rank)
    if array.nbytes * ranks.size <= SMALL:
        return _stacked(cards) if wanted else None
    result = np.empty((ranks.size if wanted else 0, *array.shape), array.dtype)
    if wanted:
        result[ranks.rank] = array
    if root is None:
        yield from patterns.allgather(ranks, as_bytes(result))
    else:
        yield from patterns.gather(ranks, as_bytes(array), as_bytes(result), root)
    return result if wanted else None


def _scatter(ranks: Collective, card: Card, array: Array | None, root: int) -> Rounds[Array]:
    roots = (yield from agree(ranks, card))[root]
    layout = parse_layout(roots.layout)
    if layout.nbytes <= SMALL:
        return layout.view(roots.data)[ranks.rank, ...].copy()
    result = np.empty(layout.shape[1:], layout.dtype) if array is None else array[root, ...].copy()
    yield from patterns.scatter(ranks, as_bytes(result if array is None else array), as_bytes(result), root)
    return result


def _alltoall(ranks: Collective, card: Card, array: Array) -> Rounds[Array]:
    cards = yield from agree(ranks, card)
    if array.nbytes * ranks.size <= SMALL:
        return _stacked(cards)[:, ranks.rank].copy()
    result = np.empty(array.shape, array.dtype)
    yield from patterns.alltoall(ranks, as_bytes(array), as_bytes(result))
    return result


def _card(call: str, array: Array | None, givers: int | None) -> Card:
    """`givers` is how many ranks give such an array, or None if this one is only to be filled."""
    if array is None:
        return Card(call.encode())
    rides = givers is not None and array.nbytes * givers <= SMALL
    return Card(call.encode(), pack_layout(array.dtype, array.shape), array.tobytes() if rides else b"")


def _stacked(cards: list[Card]) -> Array:
    dtype, shape = parse_layout(cards[0].layout)
    return Layout(dtype, (len(cards), *shape)).view(bytearray().join([card.data for card in cards]))


# Arguments.


def _writable(noun: str, value: Any) -> Array:
    if not isinstance(value, np.ndarray | bytearray | memoryview):
        raise TypeError(f"{noun} must be a numpy array or None, not {type(value).__name__}")
    array = checked(value)
    if not array.flags.writeable:
        raise pyucp.InvalidParam(f"{noun} is read-only")
    return array


def _one_row_each(name: str, value: Any, size: int) -> Array:
    array = checked(value)
    if array.shape[:1] != (size,):
        raise pyucp.InvalidParam(f"{name} needs a first axis of {size}, one for each rank, not the shape {array.shape}")
    return array


def _reducible(value: Any, op: str) -> Array:
    if not isinstance(op, str) or op not in OPERATIONS:
        raise pyucp.InvalidParam(f"op is one of {', '.join(OPERATIONS)}, not {op!r}")
    array = checked(value)
    if op == "sum" and array.dtype == bool:
        return array.astype(int)  # a count, as numpy.sum gives
    if not _serves(op, array.dtype):
        raise pyucp.InvalidParam(f"numpy has no {op} of arrays of dtype {array.dtype}")
    return array


@functools.lru_cache(maxsize=256)
def _serves(op: str, dtype: np.dtype[Any]) -> bool:
    sample = np.zeros(0, dtype)
    try:
        return dtype.kind in "biufcmM" and OPERATIONS[op](sample, sample).dtype.kind == dtype.kind
    except TypeError:
        return False
