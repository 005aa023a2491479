"""How large arrays move between ranks. Arrays here are flat and contiguous; one with a block for each rank is cut
into nearly equal parts.

`allgather` is Bruck's algorithm, done in place, and `reduce_scatter` is the same backwards. For any number of ranks
both take ceil(log2(size)) rounds, and each rank sends only the size - 1 blocks that it must. They use the endpoints
that the meeting has made. In `gather`, `scatter` and `alltoall` no byte is wanted twice, so each goes straight there.
"""

from collections.abc import Callable

import numpy as np

from pyucp.cluster.collectives.schedule import Collective, Rounds
from pyucp.cluster.messages.arrays import Array
from pyucp.cluster.messages.peers import distances


def block(array: Array, rank: int, size: int) -> Array:
    return array[len(array) * rank // size : len(array) * (rank + 1) // size]


def _spans(length: int, first: int, count: int, size: int) -> list[slice]:
    """Where `count` blocks lie, from block `first` on: in two pieces if they wrap round."""
    first %= size
    runs = (first, min(first + count, size)), (0, max(first + count - size, 0))
    spans = (slice(length * start // size, length * stop // size) for start, stop in runs)
    return [span for span in spans if span.start < span.stop]


def allgather(collective: Collective, array: Array, complete: int | None = None) -> Rounds[None]:
    """Each rank has its own block, and ends with all. Rank `complete` has all already, and is sent nothing."""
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
    """Room for the most that one round of `reduce_scatter` receives, which is half of the blocks."""
    return np.empty(len(work) // 2 + 2, work.dtype)


def reduce_scatter(
    collective: Collective, given: Array, work: Array, scratch: Array, combine: Callable[[Array, Array, Array], None]
) -> Rounds[None]:
    """Each rank ends with its own block of the result in `work`, which is either `given` itself or apart from it.

    One rank alone computes each element, so all end with the same bits, however floating point rounds.
    """
    rank, size, length = collective.rank, collective.size, len(given)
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
    """A binomial tree: the ranks that have the array double in each round."""
    place = (collective.rank - root) % collective.size
    for distance in distances(collective.size):
        if distance <= place < 2 * distance:
            collective.recv(array, collective.rank - distance)
        elif place < distance < collective.size - place:
            collective.send(array, collective.rank + distance)
        yield


def gather(collective: Collective, mine: Array, whole: Array, root: int) -> Rounds[None]:
    """Fills the other ranks' blocks of the root's `whole`."""
    if collective.rank != root:
        collective.send(mine, root)
    else:
        for rank in _others(collective):
            collective.recv(block(whole, rank, collective.size), rank)
    yield


def scatter(collective: Collective, whole: Array, mine: Array, root: int) -> Rounds[None]:
    """Fills `mine` on every rank but the root."""
    if collective.rank != root:
        collective.recv(mine, root)
    else:
        for rank in _others(collective):
            collective.send(block(whole, rank, collective.size), rank)
    yield


def alltoall(collective: Collective, given: Array, result: Array) -> Rounds[None]:
    for rank in _others(collective):
        collective.recv(block(result, rank, collective.size), rank)
    for rank in _others(collective):
        collective.send(block(given, rank, collective.size), rank)
    block(result, collective.rank, collective.size)[:] = block(given, collective.rank, collective.size)
    yield


def _others(collective: Collective) -> list[int]:
    """From the next rank on, so that not all begin with the same one."""
    return [(collective.rank + step) % collective.size for step in range(1, collective.size)]
