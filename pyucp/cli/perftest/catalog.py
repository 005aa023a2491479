"""The list of tests, and the plan for running one.

A new test needs a line in `TESTS`, and a new `Traffic` class if it measures a new operation.
"""

import enum
from typing import Final

import attrs

from pyucp.cli.perftest.one_sided import Adds, CompareAndSwaps, FetchingAdds, Gets, NumberedPuts, Puts, Swaps
from pyucp.cli.perftest.patterns import Fetches, OneSidedStream, Pattern, PingPong, Stream
from pyucp.cli.perftest.traffic import ActiveMessages, Streams, SyncTags, Tags, Traffic


@attrs.frozen
class Test:
    """One test that -t can name: an operation, and the pattern in which it is repeated."""

    name: str
    description: str
    traffic: type[Traffic]
    pattern: type[Pattern]
    position: int  # This is its index among the UCP tests that `ucx_perftest -h` lists.
    window: int  # This many operations may be unfinished, unless -O gives another number.


TESTS: Final = {
    test.name: test
    for test in (
        Test("tag_lat", "tag match latency", Tags, PingPong, position=0, window=1),
        Test("tag_bw", "tag match bandwidth", Tags, Stream, position=1, window=32),
        Test("tag_sync_lat", "tag sync match latency", SyncTags, PingPong, position=2, window=1),
        Test("tag_sync_bw", "tag sync match bandwidth", SyncTags, Stream, position=3, window=32),
        Test("ucp_put_lat", "put latency", NumberedPuts, PingPong, position=4, window=1),
        Test("ucp_put_bw", "put bandwidth", Puts, OneSidedStream, position=5, window=32),
        Test("ucp_get", "get latency", Gets, Fetches, position=6, window=1),
        Test("ucp_add", "atomic add rate", Adds, OneSidedStream, position=7, window=1),
        Test("ucp_fadd", "atomic fetch-and-add latency", FetchingAdds, Fetches, position=8, window=1),
        Test("ucp_swap", "atomic swap latency", Swaps, Fetches, position=9, window=1),
        Test("ucp_cswap", "atomic compare-and-swap latency", CompareAndSwaps, Fetches, position=10, window=1),
        Test("stream_bw", "stream bandwidth", Streams, Stream, position=11, window=1),
        Test("stream_lat", "stream latency", Streams, PingPong, position=12, window=1),
        Test("ucp_am_lat", "active message latency", ActiveMessages, PingPong, position=13, window=1),
        Test("ucp_am_bw", "active message bandwidth", ActiveMessages, Stream, position=14, window=32),
    )
}


class WaitMode(enum.IntEnum):
    """How a side waits, numbered as `ucx_perf_wait_mode_t` is. POLL never sleeps."""

    POLL = 0
    SLEEP = 1
    DEFAULT = 3


@attrs.frozen(kw_only=True)
class Plan:
    """The parameters of one test, which the client chooses and both sides follow. `command` has each one's flag."""

    test: Test
    size: int
    iterations: int  # Zero means that the test runs until it is interrupted.
    warmup_iterations: int
    window: int
    percentile: float = 50.0
    wait_mode: WaitMode = WaitMode.DEFAULT
    wildcard: bool = False
    probe_first: bool = False
    peer_errors: bool = False
    lend_stream_data: bool = False
    am_header: int = 0
    copy_am_data: bool = False
    more_follow: bool = False  # In a sweep, another plan follows this test on the same control socket.
