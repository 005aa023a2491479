"""Spread heat over a plate that is cut into one strip for each rank, and check the result against plain numpy.

pyucp run -n 4 examples/heat.py --size 256 --steps 200
"""

import argparse
import sys

import numpy as np

import pyucp


def first_plate(size: int) -> np.ndarray:
    """`size` by `size` cells, in a rim that keeps its temperature. The top edge is hot."""
    plate = np.pad(np.random.default_rng(0).random((size, size)), 1)
    plate[0] = 1.0
    return plate


def relax(plate: np.ndarray) -> None:
    """One Jacobi step: each inner cell becomes the mean of its four neighbours."""
    plate[1:-1, 1:-1] = (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]) / 4


def exchange_halos(world: pyucp.cluster.World, strip: np.ndarray) -> None:
    """A strip's first and last rows are copies of its neighbours' outermost cells."""
    requests = []
    for neighbour, edge, halo in ((world.rank - 1, 1, 0), (world.rank + 1, -2, -1)):
        if 0 <= neighbour < world.size:
            requests += [world.recv(strip[halo], source=neighbour), world.send(strip[edge], dest=neighbour)]
    pyucp.wait_all(requests)  # post all, then wait: a large send ends only once its receive is posted


def solve(world: pyucp.cluster.World, size: int, steps: int) -> np.ndarray | None:
    """The inner rows of the whole plate, on rank 0."""
    cuts = [size * rank // world.size for rank in range(world.size + 1)]
    strip = first_plate(size)[cuts[world.rank] : cuts[world.rank + 1] + 2].copy()
    for _ in range(steps):
        relax(strip)
        exchange_halos(world, strip)
    if world.rank:
        return world.send(strip[1:-1], dest=0, tag=1).wait()
    rows = np.empty((size, size + 2))
    rows[: cuts[1]] = strip[1:-1]
    pyucp.wait_all([world.recv(rows[cuts[rank] : cuts[rank + 1]], rank, tag=1) for rank in range(1, world.size)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=128, help="cells along each edge")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    with pyucp.cluster.join() as world:
        if options.size < world.size:
            sys.exit(f"{options.size} rows are too few for {world.size} ranks")
        world.barrier().wait()
        if world.rank == 0:
            print(f"solving on {world.size} ranks", flush=True)
        rows = solve(world, options.size, options.steps)
        if world.rank == 0:
            plate = first_plate(options.size)
            for _ in range(options.steps):
                relax(plate)
            if not np.array_equal(rows, plate[1:-1]):
                sys.exit("the ranks' result differs from the serial one")
            print(f"heat ok: {options.steps} steps on {world.size} ranks equal the serial result")


if __name__ == "__main__":
    main()
