"""This module holds the rounds that move large arrays between ranks.

Arrays here are flat and contiguous. An array that has a *block* for each rank is cut into nearly equal parts.

`allgather` is Bruck's algorithm, done in place, and `reduce_scatter` is the same backwards. For any number of ranks
both take ceil(log2(size)) rounds, and each rank sends only the size - 1 blocks that it must. They use the endpoints
that the agreement has made. In `gather`, `scatter` and `alltoall` each block is wanted by one rank only, so it goes
straight to that rank.
"""

from collections.abc import Callable

import numpy as np

from pyucp.cluster.collectives.schedule import Collective, Rounds
from pyucp.cluster.messages.arrays import Array
from pyucp.cluster.messages.peers import distances


def block(array: Array, rank: int, size: int) -> Array:
    """Return a view of the block of `array` that belongs to `rank`."""
    return array[len(array) * rank // size : len(array) * (rank + 1) // size]


def _spans(length: int, first: int, count: int, size: int) -> list[slice]:
    """Return the slices that cover `count` blocks from block `first` on. There are two if the blocks wrap round."""
    first %= size
    runs = (first, min(first + count, size)), (0, max(first + count - size, 0))
    spans = (slice(length * start // size, length * stop // size) for start, stop in runs)
    return [span for span in spans if span.start < span.stop]


def allgather(collective: Collective, array: Array, complete: int | None = None) -> Rounds[None]:
    """Fill every block of `array`, of which each rank starts with its own.

    Rank `complete`, the root of a broadcast, has all the blocks already and is sent nothing.
    """
    rank, size = collective.rank, collective.size
    for distance in distances(size):
        count = min(distance, size - distance)
        if rank != complete:
            for span in _spans(len(array), rank + distance, count, size):
                collective.recv(array[span], rank + distance)
        if (rank - distance) % size != complete:
            for span in _spans(len(array), rank, count, size):
                collective.send(array[span], rank - distance)
        yield


def scratch_for(work: Array) -> Array:
    """Allocate room for the most that one round of `reduce_scatter` receives, which is half of the blocks."""
    return np.empty(len(work) // 2 + 2, work.dtype)


def reduce_scatter(
    collective: Collective, given: Array, work: Array, scratch: Array, combine: Callable[[Array, Array, Array], None]
) -> Rounds[None]:
    """Reduce the ranks' `given` arrays, leaving each rank's own block of the result in its `work`.

    `work` is either `given` itself or does not overlap it. `combine(a, b, out)` is the operation. One rank alone
    computes each element of the result, so all ranks end with the same bits, however floating point rounds.
    """
    rank, size, length = collective.rank, collective.size, len(given)
    partial = given
    for distance in reversed(list(distances(size))):
        count = min(distance, size - distance)
        kept = _spans(length, rank, count, size)
        # In the first round a separate `work` is still empty, so it receives directly, which saves a buffer and a copy.
        # Once it holds partial results, the data lands in `scratch`.
        incoming, used = [work[span] for span in kept], 0
        if partial is work:
            for index, piece in enumerate(incoming):
                incoming[index], used = scratch[used : used + len(piece)], used + len(piece)
        for piece in incoming:
            collective.recv(piece, rank - distance)
        for span in _spans(length, rank + distance, count, size):
            collective.send(partial[span], rank + distance)
        if partial is not work:
            for span in _spans(length, rank + count, distance - count, size):
                work[span] = given[span]
        yield
        for span, piece in zip(kept, incoming, strict=True):
            combine(piece, partial[span], work[span])
        partial = work
    if partial is not work:
        work[:] = given


def tree_broadcast(collective: Collective, array: Array, root: int) -> Rounds[None]:
    """Broadcast along a binomial tree, in which the number of ranks that have the array doubles in each round."""
    place = (collective.rank - root) % collective.size
    for distance in distances(collective.size):
        if distance <= place < 2 * distance:
            collective.recv(array, collective.rank - distance)
        elif place < distance < collective.size - place:
            collective.send(array, collective.rank + distance)
        yield


def gather(collective: Collective, mine: Array, whole: Array, root: int) -> Rounds[None]:
    """Send each other rank's `mine` to its block of the root's `whole`. The caller fills the root's own block."""
    if collective.rank != root:
        collective.send(mine, root)
    else:
        for rank in _others(collective):
            collective.recv(block(whole, rank, collective.size), rank)
    yield


def scatter(collective: Collective, whole: Array, mine: Array, root: int) -> Rounds[None]:
    """Send the blocks of the root's `whole` to the other ranks' `mine`. The caller fills the root's own."""
    if collective.rank != root:
        collective.recv(mine, root)
    else:
        for rank in _others(collective):
            collective.send(block(whole, rank, collective.size), rank)
    yield


def alltoall(collective: Collective, given: Array, result: Array) -> Rounds[None]:
    """Exchange one block with every other rank, all in one round."""
    for rank in _others(collective):
        collective.recv(block(result, rank, collective.size), rank)
    for rank in _others(collective):
        collective.send(block(given, rank, collective.size), rank)
    block(result, collective.rank, collective.size)[:] = block(given, collective.rank, collective.size)
    yield


def _others(collective: Collective) -> list[int]:
    """List the other ranks, starting from the next one, so that the ranks do not all send to the same one first."""
    return [(collective.rank + step) % collective.size for step in range(1, collective.size)]
