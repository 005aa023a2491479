"""The collectives on arrays. Each checks its arguments at the call, meets the other ranks, and then moves the data.

Where all that the ranks give is small, it has come with the meeting, and each rank works out its own result.

Whatever may fail on one rank alone is done at the call if it can be, and that includes allocating memory. The other
ranks then hear of the failure at the meeting, before any of them has begun to move data.
"""

from typing import Any, Final

import numpy as np

import pyucp
from pyucp.cluster import operands, patterns
from pyucp.cluster.arithmetic import Reduction
from pyucp.cluster.arrays import Array, Layout, as_bytes, assign, is_dense, pack_layout, parse_layout, raw_bytes
from pyucp.cluster.meeting import Card, agree, confirm
from pyucp.cluster.operands import INTEGER, MAY_FAIL, NO_WRAP, PYTHON, SCALAR, Operand, in_form
from pyucp.cluster.rounds import Collective, Disagreement, Rounds, Series

SMALL: Final = 16 * 1024
"""Up to so many bytes, from all ranks together, ride on the meeting's cards."""

LONG_BROADCAST: Final = 512 * 1024
"""From so many bytes, a tree's root would spend longer sending its copies than the ranks do passing blocks round."""

CONFIRMED_ALLOCATION: Final = 4 * 1024 * 1024
"""From so many bytes, ranks that learn a result's size only at the meeting meet again, to say that they had room."""


def broadcast(series: Series, value: Any, root: int) -> pyucp.Request[Any]:
    call, data = f"broadcast(root={root})", None
    if series.peers.rank == root:
        given = operands.operand(value)
        array, card = given.array, _card(call, given, 1)
        if not _rides(array, 1):
            data = as_bytes(array)
        result = value if isinstance(value, np.ndarray) or given.long_integer else in_form(array, given.traits)
    elif value is None:
        array, card, result = None, Card(call.encode()), None
    else:
        array = operands.writable("array for a broadcast to fill", value)
        card, result = _card(call, Operand(array), None), value if isinstance(value, np.ndarray) else array
        if not _rides(array, 1):
            data = raw_bytes(array) if is_dense(array) else np.empty(array.nbytes, np.uint8)
    return series.start("broadcast", _broadcast, card, root, array, data, result)


def reduce(series: Series, value: Any, op: str, root: int | None, out: Array | None) -> pyucp.Request[Any]:
    """A root of None stands for every rank, here and in `gather`."""
    size = series.peers.size
    reduction = Reduction(op, operands.operand(value), size)
    given, array, target = reduction.operand, reduction.operand.array, None
    if out is not None:
        target = operands.writable("out array", out)
        if (wanted := Layout(array.dtype, array.shape)) != (found := Layout(target.dtype, target.shape)):
            raise pyucp.InvalidParam(f"the result has {wanted}, but out has {found}")
        given = given._replace(traits=given.traits & ~(PYTHON | SCALAR))
        out = out if isinstance(out, np.ndarray) else target
    name, call = ("allreduce", f"allreduce(op={op})") if root is None else ("reduce", f"reduce(op={op}, root={root})")
    card = _card(call, given, size)
    if _rides(array, size):
        return series.start(name, _reduce_small, card, reduction, root, target, out)
    flat = np.ascontiguousarray(array).reshape(-1)
    if target is array and array.flags.c_contiguous:
        work = flat
    elif target is not None and target.flags.c_contiguous and not np.may_share_memory(target, flat):
        work = target.reshape(-1)
    else:
        work = np.empty_like(flat)
    scratch = patterns.scratch_for(work if work is flat or size > 2 else work[:0])
    return series.start(name, _reduce_large, card, reduction, root, flat, work, scratch, target, out)


def gather(series: Series, value: Any, root: int | None) -> pyucp.Request[Any]:
    array, size = operands.checked(value), series.peers.size
    name, call = ("allgather", "allgather()") if root is None else ("gather", f"gather(root={root})")
    card = _card(call, Operand(array), size)
    if _rides(array, size):
        return series.start(name, _gather_small, card, root)
    result = np.empty((size if root in (None, series.peers.rank) else 0, *array.shape), array.dtype)
    return series.start(name, _gather_large, card, root, as_bytes(array), result)


def scatter(series: Series, value: Any, root: int) -> pyucp.Request[Any]:
    call, data = f"scatter(root={root})", None
    if series.peers.rank == root:
        given = _one_row_each("scatter", value, series.peers.size)
        card = _card(call, given, 1)
        if not _rides(given.array, 1):
            data = as_bytes(given.array)
    else:
        card = Card(call.encode())
    return series.start("scatter", _scatter, card, root, data)


def alltoall(series: Series, value: Any) -> pyucp.Request[Array]:
    size = series.peers.size
    given = _one_row_each("alltoall", value, size)
    array, card = given.array, _card("alltoall()", given, size)
    if _rides(array, size):
        return series.start("alltoall", _alltoall_small, card)
    return series.start("alltoall", _alltoall_large, card, as_bytes(array), np.empty(array.shape, array.dtype))


# The rounds.


def _broadcast(
    ranks: Collective, card: Card, root: int, array: Array | None, data: Array | None, result: Any
) -> Rounds[Any]:
    """`array` is None on a rank that wants a new one. `data` is where the bytes of a large `array` travel."""
    cards = yield from agree(ranks, card)
    roots, layout = cards[root], parse_layout(cards[root].layout)
    if roots.data or not layout.nbytes:
        if _is_integer(layout) and not operands.fits(integer := operands.parse_integer(roots.data)):
            _refuse_long_integer(ranks, [bool(each.layout) and rank != root for rank, each in enumerate(cards)])
            return integer
        if array is None:
            return in_form(layout.view(bytearray(roots.data)), roots.traits)
        if ranks.rank != root:
            assign(array, layout.view(roots.data))
        return result
    if array is None or (array.nbytes >= CONFIRMED_ALLOCATION and not all(each.layout for each in cards)):
        new = yield from _allocate(ranks, layout, needed=array is None)
        if array is None:
            data, result = raw_bytes(new), new
    assert data is not None
    if layout.nbytes < LONG_BROADCAST or ranks.size <= 4:
        yield from patterns.tree_broadcast(ranks, data, root)
    else:
        yield from patterns.scatter(ranks, data, patterns.block(data, ranks.rank, ranks.size), root)
        yield from patterns.allgather(ranks, data, complete=root)
    if array is not None and ranks.rank != root and not is_dense(array):
        assign(array, layout.view(data.data))
    return result


def _reduce_small(
    ranks: Collective, card: Card, reduction: Reduction, root: int | None, target: Array | None, out: Array | None
) -> Rounds[Any]:
    """`out` is the caller's own object, and `target` is the same memory as a plain array."""
    cards = yield from agree(ranks, card)
    traits, array, wanted = _traits(cards), reduction.operand.array, root in (None, ranks.rank)
    result = np.empty(array.shape, array.dtype) if target is None else target
    if _is_integer(array) and any(each.traits & PYTHON or len(each.data) > INTEGER.itemsize for each in cards):
        integer = reduction.of_integers(operands.parse_integer(each.data) for each in cards)
        if not operands.fits(integer):
            needy = [root in (None, rank) and not each.traits & PYTHON for rank, each in enumerate(cards)]
            _refuse_long_integer(ranks, needy)
            return integer if wanted else None
        result[...] = integer
    elif wanted:
        reduction.refuses_to_wrap = bool(traits & NO_WRAP)
        reduction.of_rows(_stacked(cards), result)
    if traits & MAY_FAIL:
        yield from confirm(ranks, reduction.exception)
    if out is not None:
        return out
    return in_form(result, card.traits) if wanted else None


def _reduce_large(
    ranks: Collective,
    card: Card,
    reduction: Reduction,
    root: int | None,
    given: Array,
    work: Array,
    scratch: Array,
    target: Array | None,
    out: Array | None,
) -> Rounds[Any]:
    traits = _traits((yield from agree(ranks, card)))
    reduction.refuses_to_wrap = bool(traits & NO_WRAP)
    yield from patterns.reduce_scatter(ranks, given, work, scratch, reduction.of_two)
    if traits & MAY_FAIL:
        yield from confirm(ranks, reduction.exception)
    result = work.reshape(reduction.operand.array.shape)
    if root is not None:
        yield from patterns.gather(ranks, patterns.block(work, ranks.rank, ranks.size), work, root)
        return result if ranks.rank == root else None
    yield from patterns.allgather(ranks, work)
    if target is None:
        return result
    if not np.may_share_memory(target, work):
        target[...] = result
    return out


def _gather_small(ranks: Collective, card: Card, root: int | None) -> Rounds[Any]:
    cards = yield from agree(ranks, card)
    return _stacked(cards) if root in (None, ranks.rank) else None


def _gather_large(ranks: Collective, card: Card, root: int | None, mine: Array, result: Array) -> Rounds[Any]:
    yield from agree(ranks, card)
    whole, wanted = raw_bytes(result), root in (None, ranks.rank)
    if wanted:
        patterns.block(whole, ranks.rank, ranks.size)[:] = mine
    if root is None:
        yield from patterns.allgather(ranks, whole)
    else:
        yield from patterns.gather(ranks, mine, whole, root)
    return result if wanted else None


def _scatter(ranks: Collective, card: Card, root: int, data: Array | None) -> Rounds[Any]:
    """`data` is the bytes of the root's array, on the root and if it is large."""
    roots = (yield from agree(ranks, card))[root]
    layout = parse_layout(roots.layout)
    if _rides(layout, 1):
        result = layout.view(roots.data)[ranks.rank, ...].copy()
    else:
        result = yield from _allocate(ranks, Layout(layout.dtype, layout.shape[1:]), needed=True)
        mine = raw_bytes(result)
        if data is not None:
            mine[:] = patterns.block(data, root, ranks.size)
        yield from patterns.scatter(ranks, mine if data is None else data, mine, root)
    return in_form(result, roots.traits | SCALAR)  # as indexing gives one element


def _alltoall_small(ranks: Collective, card: Card) -> Rounds[Array]:
    cards = yield from agree(ranks, card)
    return _stacked(cards)[:, ranks.rank].copy()


def _alltoall_large(ranks: Collective, card: Card, data: Array, result: Array) -> Rounds[Array]:
    yield from agree(ranks, card)
    yield from patterns.alltoall(ranks, data, raw_bytes(result))
    return result


def _allocate(ranks: Collective, layout: Layout, *, needed: bool) -> Rounds[Any]:
    """A new array, on the ranks that need one. If it is very large, all ranks come here, and hear of a failure."""
    array, exception, confirmed = None, None, layout.nbytes >= CONFIRMED_ALLOCATION
    try:
        array = np.empty(layout.shape, layout.dtype) if needed else None
    except MemoryError as error:
        if not confirmed:
            raise
        exception = error.with_traceback(None)
    if confirmed:
        yield from confirm(ranks, exception)
    return array


# Cards.


def _rides(array: Array | Layout, givers: int) -> bool:
    """Whether the arrays travel on the cards, if so many ranks give one like this. A number always does."""
    return array.nbytes * givers <= SMALL or (not array.shape and array.dtype.kind in "biufc")


def _card(call: str, given: Operand, givers: int | None) -> Card:
    """`givers` is how many ranks give such an array, or None if this one is only to be filled."""
    array, data = given.array, given.long_integer
    layout = pack_layout(array.dtype, array.shape)
    if not data and givers is not None and _rides(array, givers):
        data = (array if array.dtype.names is None else as_bytes(array)).tobytes()
    return Card(call.encode(), layout, data, given.traits)


def _stacked(cards: list[Card]) -> Array:
    dtype, shape = parse_layout(cards[0].layout)
    return Layout(dtype, (len(cards), *shape)).view(bytearray().join([card.data for card in cards]))


def _traits(cards: list[Card]) -> int:
    """The traits that any rank has."""
    traits = 0
    for card in cards:
        traits |= card.traits
    return traits


def _is_integer(array: Array | Layout) -> bool:
    """Whether this is the layout that a Python integer has."""
    return not array.shape and array.dtype == INTEGER


def _refuse_long_integer(ranks: Collective, takes_int64: list[bool]) -> None:
    """The result does not fit an int64. Fail on every rank if any must take it as one."""
    if any(takes_int64):
        text = (
            f"the result of {ranks} does not fit the numpy int64 that rank {takes_int64.index(True)} gave;"
            " only Python integers have no limit"
        )
        raise Disagreement(pyucp.InvalidParam(text))


def _one_row_each(name: str, value: Any, size: int) -> Operand:
    given = operands.operand(value)
    if (shape := given.array.shape)[:1] != (size,):
        raise pyucp.InvalidParam(f"{name} needs a first axis of {size}, one for each rank, not the shape {shape}")
    return given
