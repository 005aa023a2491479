"""A fuzz target: a function of any bytes, which returns unless it has found a fault."""

import contextlib
import functools
import time
import tracemalloc
from collections.abc import Callable

import attrs

import pyucp

MOST_SECONDS = 5  # of CPU, for one input
MOST_MEMORY = 64 * 2**20


@attrs.frozen
class Target:
    """`samples` gives valid inputs to start from. `examples` is how many inputs it gets for each change."""

    feed: Callable[[bytes], object]
    samples: Callable[[], list[bytes]] = attrs.field(converter=functools.cache)
    examples: int = 100

    def check(self, data):
        started = time.process_time()
        if len(data) % 4 == 0:  # it makes a run several times as slow
            tracemalloc.start()
        try:
            self.feed(data)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < MOST_MEMORY
        assert time.process_time() - started < MOST_SECONDS


def refusal():
    """Lets pyucp's own errors pass."""
    return contextlib.suppress(pyucp.UcpError)
