"""How fast the simulation runs, and how large: `python -m benchmarks.simulation`.

Each figure comes from a process of its own, so that the peak memory is its own. The messages are checked.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import pyucp
from pyucp.testing import Simulation

WINDOW = 100


def eager_rate(messages: int, seed: int, keep_events: bool) -> float:
    """Messages of 8 bytes a second, from one worker to another, a window at a time."""
    with Simulation(seed=seed, keep_events=keep_events) as sim:
        sender, receiver = sim.create_worker(), sim.create_worker()
        endpoint = sender.connect(receiver.address)
        sent = np.arange(messages - messages % WINDOW, dtype=np.int64).reshape(-1, WINDOW, 1)
        received = np.full_like(sent, -1)
        started = time.perf_counter()
        for sources, destinations in zip(sent, received, strict=True):
            requests = [receiver.tag_recv(destination, tag=1) for destination in destinations]
            requests += [endpoint.tag_send(source, tag=1) for source in sources]
            pyucp.wait_all(requests)
        elapsed = time.perf_counter() - started
    check(sent, received)
    return sent.size / elapsed


def all_to_all(size: int, keep_events: bool) -> dict[str, float]:
    """Every worker connects to every other and sends it 8 bytes. The time includes opening and closing."""
    sent = np.arange(size * size, dtype=np.int64).reshape(size, size, 1)
    received = sent * np.eye(size, dtype=np.int64)[..., None]
    started = time.perf_counter()
    with Simulation(seed=1, keep_events=keep_events) as sim:
        workers = [sim.create_worker() for _ in range(size)]
        requests = []
        for rank, worker in enumerate(workers):
            for other, peer in enumerate(workers):
                if other != rank:
                    requests.append(worker.tag_recv(received[other, rank], tag=other))
                    requests.append(worker.connect(peer.address).tag_send(sent[rank, other], tag=rank))
        pyucp.wait_all(requests)
    elapsed = time.perf_counter() - started
    check(sent, received)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": elapsed, "peak_mib": peak / 2**20}


def check(sent: np.ndarray, received: np.ndarray) -> None:
    if not np.array_equal(sent, received):
        raise RuntimeError("what was received is not what was sent")


def measure(messages: int, workers: int, seeds: int, keep_events: bool) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        rates = [pool.submit(eager_rate, messages, seed, keep_events).result() for seed in range(seeds)]
        large = pool.submit(all_to_all, workers, keep_events).result()
    return {"median_rate": statistics.median(rates), "lowest_rate": min(rates), **large}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=50_000, help="eager messages under each seed")
    parser.add_argument("--seeds", type=int, default=5, help="seeds differ in how much trouble they make")
    parser.add_argument("--workers", type=int, default=256, help="in the all-to-all")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.messages < WINDOW or options.seeds < 1 or options.workers < 2:
        parser.error(f"give at least {WINDOW} messages, 1 seed and 2 workers")
    results = {
        name: measure(options.messages, options.workers, options.seeds, keep_events)
        for name, keep_events in (("events kept", True), ("no events", False))
    }
    if options.json:
        print(json.dumps(results))
        return
    print(f"{'':12}{'eager messages/s: median':>26}{'lowest':>9}{f'all-to-all of {options.workers}':>20}{'peak':>10}")
    for name, figures in results.items():
        rates = f"{figures['median_rate']:26,.0f}{figures['lowest_rate']:9,.0f}"
        print(f"{name:12}{rates}{figures['seconds']:18.1f} s{figures['peak_mib']:6.0f} MiB")


if __name__ == "__main__":
    main()
