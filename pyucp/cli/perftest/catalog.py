"""The tests, and the plan for running one. A new test is a line here and, for a new operation, a `Traffic`."""

import enum
from typing import Final

import attrs

from pyucp.cli.perftest.traffic import Pattern, PingPong, Stream, SyncTags, Tags, Traffic


@attrs.frozen
class Test:
    name: str
    description: str
    traffic: type[Traffic]
    pattern: type[Pattern]
    position: int  # among the UCP tests that `ucx_perftest -h` lists
    window: int  # unless -O gives one


TESTS: Final = {
    test.name: test
    for test in (
        Test("tag_lat", "tag match latency", Tags, PingPong, position=0, window=1),
        Test("tag_bw", "tag match bandwidth", Tags, Stream, position=1, window=32),
        Test("tag_sync_lat", "tag sync match latency", SyncTags, PingPong, position=2, window=1),
        Test("tag_sync_bw", "tag sync match bandwidth", SyncTags, Stream, position=3, window=32),
    )
}


class WaitMode(enum.IntEnum):
    POLL = 0
    SLEEP = 1
    DEFAULT = 3


@attrs.frozen(kw_only=True)
class Plan:
    """What the client asks for, and both sides then do."""

    test: Test
    size: int
    iterations: int  # zero: until interrupted
    warmup_iterations: int
    window: int
    percentile: float = 50.0
    wait_mode: WaitMode = WaitMode.DEFAULT
    wildcard: bool = False
    probe_first: bool = False
    peer_errors: bool = False
