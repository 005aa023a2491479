"""Turn an array's rows into columns on a Dask cluster that talks over pyucp, and check the result against numpy.

python examples/dask_shuffle.py
"""

import sys

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster


def main() -> None:
    cluster = LocalCluster(
        protocol="pyucp://",
        host="127.0.0.1",
        n_workers=2,
        threads_per_worker=1,
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    with cluster, Client(cluster) as client:
        matrix = np.random.default_rng(0).random((1000, 1000))
        rows = da.from_array(matrix, chunks=(125, -1)).persist()
        columns = rows.rechunk((-1, 125), method="p2p")  # every worker sends part of every chunk to the other
        if not np.array_equal((columns * 2).compute(), matrix * 2):
            sys.exit("the cluster's result differs from numpy's")
        for address in client.nthreads():
            print(f"worker at {address}")
        print(f"shuffle ok: {matrix.nbytes // 10**6} MB went from rows to columns through {cluster.scheduler_address}")


if __name__ == "__main__":
    main()
