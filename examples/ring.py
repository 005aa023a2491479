"""Pass numpy arrays once round a ring of ranks, and check every one that arrives.

pyucp run -n 4 examples/ring.py
"""

import sys

import numpy as np

import pyucp

# The first is sent eagerly. The second goes by rendezvous: it waits at the sender until its receive is posted.
LENGTHS = (128, 256 * 1024)


def array_of(rank: int, length: int) -> np.ndarray:
    return np.arange(length, dtype=np.float64) + rank * length


def pass_round(world: pyucp.cluster.World, length: int) -> None:
    left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    held, incoming = array_of(world.rank, length), np.empty(length)
    for step in range(1, world.size + 1):
        # Post both, then wait. Ranks that all waited for a large send before receiving would deadlock.
        pyucp.wait_all([world.recv(incoming, source=left, tag=step), world.send(held, dest=right, tag=step)])
        origin = (world.rank - step) % world.size
        if not np.array_equal(incoming, array_of(origin, length)):
            sys.exit(f"rank {world.rank}: the array from rank {origin} arrived changed")
        held, incoming = incoming, held


def main() -> None:
    with pyucp.cluster.join() as world:
        for length in LENGTHS:
            pass_round(world, length)
        world.barrier().wait()  # past it, every rank's checks have held
        if world.rank == 0:
            sizes = " and ".join(f"{length * 8 // 1024} KiB" for length in LENGTHS)
            ranks = f"{world.size} ranks" if world.size > 1 else "1 rank"
            print(f"ring ok: arrays of {sizes} went round {ranks} and came back unchanged")


if __name__ == "__main__":
    main()
