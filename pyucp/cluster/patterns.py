"""How large arrays move between ranks. Arrays here are flat and contiguous; one with a block for each rank is cut
into nearly equal parts.

`allgather` is Bruck's algorithm, done in place, and `reduce_scatter` is the same backwards. For any number of ranks
both take ceil(log2(size)) rounds, and each rank sends only the size - 1 blocks that it must. They use the endpoints
that the meeting has made. In `gather`, `scatter` and `alltoall` no byte is wanted twice, so each goes straight there.
"""

from collections.abc import Callable

import numpy as np

from pyucp.cluster.arrays import Array
from pyucp.cluster.peers import distances
from pyucp.cluster.rounds import Collective, Rounds


def block(array: Array, rank: int, size: int) -> Array:
    return array[len(array) * rank // size : len(array) * (rank + 1) // size]


def _spans(length: int, first: int, count: int, size: int) -> list[slice]:
    """Where `count` blocks lie, from block `first` on: in two pieces if they wrap round."""
    first %= size
    runs = (first, min(first + count, size)), (0, max(first + count - size, 0))
    spans = (slice(length * start // size, length * stop // size) for start, stop in runs)
    return [span for span in spans if span.start < span.stop]


def allgather(ranks: Collective, array: Array, complete: int | None = None) -> Rounds[None]:
    """Each rank has its own block, and ends with all. Rank `complete` has all already, and is sent nothing."""
    rank, size = ranks.rank, ranks.size
    for distance in distances(size):
        count = min(distance, size - distance)
        if rank != complete:
            for span in _spans(len(array), rank + distance, count, size):
                ranks.recv(array[span], rank + distance)
        if (rank - distance) % size != complete:
            for span in _spans(len(array), rank, count, size):
                ranks.send(array[span], rank - distance)
        yield


def scratch_for(work: Array) -> Array:
    """Room for the most that one round of `reduce_scatter` receives, which is half of the blocks."""
    return np.empty(len(work) // 2 + 2, work.dtype)


def reduce_scatter(
    ranks: Collective, given: Array, work: Array, scratch: Array, combine: Callable[[Array, Array, Array], None]
) -> Rounds[None]:
    """Each rank ends with its own block of the result in `work`, which is either `given` itself or apart from it.

    One rank alone computes each element, so all end with the same bits, however floating point rounds.
    """
    rank, size, length = ranks.rank, ranks.size, len(given)
    partial = given
    for distance in reversed(list(distances(size))):
        count = min(distance, size - distance)
        kept = _spans(length, rank, count, size)
        # Until `work` holds anything it can take what comes, which saves a buffer and a copy.
        incoming, used = [work[span] for span in kept], 0
        if partial is work:
            for index, piece in enumerate(incoming):
                incoming[index], used = scratch[used : used + len(piece)], used + len(piece)
        for piece in incoming:
            ranks.recv(piece, rank - distance)
        for span in _spans(length, rank + distance, count, size):
            ranks.send(partial[span], rank + distance)
        if partial is not work:
            for span in _spans(length, rank + count, distance - count, size):
                work[span] = given[span]
        yield
        for span, piece in zip(kept, incoming, strict=True):
            combine(piece, partial[span], work[span])
        partial = work
    if partial is not work:
        work[:] = given


def tree_broadcast(ranks: Collective, array: Array, root: int) -> Rounds[None]:
    """A binomial tree: the ranks that have the array double in each round."""
    place = (ranks.rank - root) % ranks.size
    for distance in distances(ranks.size):
        if distance <= place < 2 * distance:
            ranks.recv(array, ranks.rank - distance)
        elif place < distance < ranks.size - place:
            ranks.send(array, ranks.rank + distance)
        yield


def gather(ranks: Collective, mine: Array, whole: Array, root: int) -> Rounds[None]:
    """Fills the other ranks' blocks of the root's `whole`."""
    if ranks.rank != root:
        ranks.send(mine, root)
    else:
        for rank in _others(ranks):
            ranks.recv(block(whole, rank, ranks.size), rank)
    yield


def scatter(ranks: Collective, whole: Array, mine: Array, root: int) -> Rounds[None]:
    """Fills `mine` on every rank but the root."""
    if ranks.rank != root:
        ranks.recv(mine, root)
    else:
        for rank in _others(ranks):
            ranks.send(block(whole, rank, ranks.size), rank)
    yield


def alltoall(ranks: Collective, given: Array, result: Array) -> Rounds[None]:
    for rank in _others(ranks):
        ranks.recv(block(result, rank, ranks.size), rank)
    for rank in _others(ranks):
        ranks.send(block(given, rank, ranks.size), rank)
    block(result, ranks.rank, ranks.size)[:] = block(given, ranks.rank, ranks.size)
    yield


def _others(ranks: Collective) -> list[int]:
    """From the next rank on, so that not all begin with the same one."""
    return [(ranks.rank + step) % ranks.size for step in range(1, ranks.size)]
