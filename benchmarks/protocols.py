"""Is the default choice of protocol a good one? Times it at each size beside every protocol that can be forced.

    python -m benchmarks.protocols [--tls tcp] [--window 16] [--json]

Two processes exchange tagged messages. The contenders take turns in short batches, and each keeps its
fastest exchange, so that other work on the machine matters little. For the same reason nobody sleeps.
"""

import itertools
import json
import multiprocessing
import os
import time
from contextlib import ExitStack

import click

import pyucp
from benchmarks.workloads import warm_up_messages
from pyucp.proto.protocol import Operation

SIZES = (8, 512, *(1024 << power for power in (2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14)))
LIMIT = 1.3
BATCH_SECONDS = 0.003
PATIENCE = 60
DATA, ACK = 7, 8


def eager(name):
    return {"RNDV_THRESH": "inf", "PROTOS": name}


def rendezvous(scheme, protocols="all"):
    return {"RNDV_THRESH": "0", "RNDV_SCHEME": scheme, "PROTOS": protocols}


CONTENDERS = {
    "default": {},
    "short": eager("egr/short"),
    "bcopy": eager("egr/single/bcopy"),
    "zcopy": eager("egr/single/zcopy"),
    "multi/bcopy": eager("egr/multi/bcopy"),
    "multi/zcopy": eager("egr/multi/zcopy"),
    "rndv/am/bcopy": rendezvous("am", "^rndv/am/zcopy"),
    "rndv/am/zcopy": rendezvous("am", "^rndv/am/bcopy"),
    "rndv/get": rendezvous("get_zcopy"),
    "rndv/put": rendezvous("put_zcopy"),
}


class Side:
    """One process's worker and endpoint for each contender."""

    def __init__(self, stack, pipe, tls, window):
        self.window, self.pairs = window, {}
        self.out, self.into = memoryview(bytearray(b"x" * max(SIZES))), memoryview(bytearray(b"y" * max(SIZES)))
        for name, config in CONTENDERS.items():
            context = pyucp.Context({"TLS": tls, "SPIN_TIME": "1s", **config})
            stack.callback(context.close, 0.1)
            worker = context.create_worker()
            pipe.send(worker.address)
            self.pairs[name] = worker, worker.connect(pipe.recv())

    def chosen(self, name, size):
        """What the contender sends that size with; None if its protocol cannot."""
        protocol = self.pairs[name][1]._link.tables[Operation.TAG_SEND, memoryview].protocol_for(size)
        missed = name.startswith("rndv") and protocol.name != "tag/rndv"
        missed |= name == "rndv/am/zcopy" and "zero-copy" not in protocol.description
        return None if missed or protocol.name == "reconfig" else protocol.description

    def run(self, name, size, count, first):
        """Seconds for each message. A window of them is answered by an empty one; a single one by its like."""
        (worker, endpoint), out, into = self.pairs[name], self.out[:size], self.into[:size]
        answer, window = (out[:0], self.window) if self.window > 1 else (out, 1)
        stamps = [time.perf_counter()]
        for _ in range(count):
            if first:
                answered = worker.tag_recv(into, ACK)
                pyucp.wait_all([endpoint.tag_send(out, DATA) for _ in range(window)], PATIENCE)
                answered.wait(PATIENCE)
            else:
                pyucp.wait_all([worker.tag_recv(into, DATA) for _ in range(window)], PATIENCE)
                endpoint.tag_send(answer, ACK).wait(PATIENCE)
            stamps.append(time.perf_counter())
        return min(after - before for before, after in itertools.pairwise(stamps)) / max(window, 2)


def pin(cores):
    if cores:
        os.sched_setaffinity(0, cores)


def follow(pipe, tls, window, cores):
    pin(cores)
    with ExitStack() as stack:
        side = Side(stack, pipe, tls, window)
        while order := pipe.recv():
            side.run(*order, first=False)


def measure(tls, window, rounds, sizes):
    ours, theirs = multiprocessing.Pipe()
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    partner = multiprocessing.get_context("spawn").Process(
        target=follow, args=(theirs, tls, window, cores[-1:]), daemon=True
    )
    partner.start()
    theirs.close()
    with ExitStack() as stack:
        stack.callback(partner.join, PATIENCE)
        stack.callback(ours.close)
        stack.callback(pin, cores)
        pin(cores[:1])
        side = Side(stack, ours, tls, window)

        def batch(name, size, count):
            ours.send((name, size, count))
            return side.run(name, size, count, first=True)

        for size in sizes:
            warm_up = max(3, warm_up_messages(size) // window)
            best = {name: batch(name, size, warm_up) for name in CONTENDERS if side.chosen(name, size)}
            for turn in range(rounds):
                for name, seconds in best.items():
                    if name == "default" or turn < 2 or seconds < 2 * min(best.values()):
                        count = max(2, int(BATCH_SECONDS / min(best.values()) / max(window, 2)))
                        best[name] = min(seconds, batch(name, size, count))
            forced = min(seconds for name, seconds in best.items() if name != "default")
            yield {
                "size": size,
                "choice": side.chosen("default", size),
                "ratio": best["default"] / forced,
                "microseconds": {name: seconds * 1e6 for name, seconds in best.items()},
            }
        ours.send(None)


@click.command(help=__doc__.splitlines()[0])
@click.option("--tls", "choices", multiple=True, default=("tcp", "posix,cma", "posix"), help="A value of UCX_TLS.")
@click.option("--window", type=click.IntRange(1), default=1, help="Messages in flight; 1 is a ping-pong.")
@click.option("--rounds", type=click.IntRange(1), default=7, help="Batches for each contender at each size.")
@click.option("--smallest", type=click.IntRange(0, max(SIZES)), default=0, help="The first size, in bytes.")
@click.option("--largest", type=click.IntRange(min(SIZES)), default=max(SIZES), help="The last size, in bytes.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def main(choices, window, rounds, smallest, largest, as_json):
    sizes = [size for size in SIZES if smallest <= size <= largest]
    if not sizes:
        raise click.UsageError(f"that leaves none of the sizes {SIZES}")
    results = ((tls, list(measure(tls, window, rounds, sizes))) for tls in choices)
    if as_json:
        click.echo(json.dumps(dict(results)))
        return
    for tls, rows in results:
        names = [name for name in CONTENDERS if any(name in row["microseconds"] for row in rows)]
        click.echo(f"\nUCX_TLS={tls}, microseconds a message\n{'bytes':>9}{''.join(f'{name:>14}' for name in names)}")
        for row in rows:
            cells = (
                f"{row['microseconds'][name]:14.1f}" if name in row["microseconds"] else " " * 14 for name in names
            )
            click.echo(f"{row['size']:9}{''.join(cells)}  {row['ratio']:.2f}  {row['choice']}")
        worst = max(row["ratio"] for row in rows)
        click.echo(f"At worst the default takes {worst:.2f} times as long as the best; the aim is at most {LIMIT}.")


if __name__ == "__main__":
    main()
