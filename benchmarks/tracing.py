"""What PYUCP_TRACE costs, and how long a trace takes to draw: `python -m benchmarks.tracing`.

Two workers of one process play ping-pong over loopback tcp, with tracing off and on in alternate rounds. So the time
for a message is the work of both its ends, and no scheduler stands between them.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import pyucp
from pyucp.study import Trace

SIZES = (8, 1 << 20)


def seconds_per_message(size: int, messages: int, directory: str) -> float:
    with pyucp.Context({"TLS": "tcp", "NET_DEVICES": "lo", "TRACE": directory}) as context:
        a, b = context.create_worker(), context.create_worker()
        ways = [(a.connect(b.address), b), (b.connect(a.address), a)]
        pyucp.wait_all([endpoint.ready() for endpoint, _ in ways], 30)
        sent, received = b"x" * size, bytearray(size)
        started = time.perf_counter()
        for turn in range(messages):
            endpoint, receiver = ways[turn % 2]
            pyucp.wait_all([receiver.tag_recv(received, 1), endpoint.tag_send(sent, 1)], 30)
        elapsed = time.perf_counter() - started
    if received != sent:
        raise SystemExit("a message arrived changed")
    return elapsed / messages


def measure(size: int, messages: int, rounds: int) -> dict[str, float]:
    off, on = [], []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as directory:
            off.append(seconds_per_message(size, messages, ""))
            on.append(seconds_per_message(size, messages, directory))
            lines = [line for path in Path(directory).iterdir() for line in path.read_bytes().splitlines(True)]
    return {
        "size": size,
        "off_us": statistics.median(off) * 1e6,
        "on_us": statistics.median(on) * 1e6,
        "ratio": statistics.median(traced / plain for plain, traced in zip(off, on, strict=True)),
        "events_per_message": len(lines) / messages,
        "trace_bytes_per_message": sum(map(len, lines)) / messages,
    }


def measure_view(messages: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        seconds_per_message(8, messages, directory)
        started = time.perf_counter()
        trace = Trace.read(directory)
        page = trace.html()
        return {"events": len(trace.events), "seconds": time.perf_counter() - started, "page_bytes": len(page)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only show that it runs")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    share, rounds = (100, 1) if options.quick else (1, 5)
    costs = [measure(size, (4000 if size < 1024 else 400) // share, rounds) for size in SIZES]
    view = measure_view(12_500 // share)
    if options.json:
        print(json.dumps({"costs": costs, "view": view}, indent=2))
        return
    for cost in costs:
        print(
            "{size:>8} B: {off_us:.1f} us a message, {on_us:.1f} us traced ({ratio:.2f} times),"
            " in {events_per_message:.0f} events of {trace_bytes_per_message:.0f} bytes together".format(**cost)
        )
    print("{events} events become a page of {page_bytes} bytes in {seconds:.1f} s".format(**view))


if __name__ == "__main__":
    main()
