"""The parameter block, in which a client tells the server what test to run.

The block is `ucx_perftest`'s own structure as it lies in memory on a 64-bit little-endian machine, followed by one u64
for each message size. It has no version or length, and its fields move between releases. A server can still tell the
release, because two fields that no flag changes sit at different offsets. A client must be told the server's release:
the server is silent until it has read a whole block, and no block is valid in both layouts.
"""

import struct
from collections.abc import Callable, Mapping
from typing import Any, Final

import attrs
import psutil

from pyucp.cli.perftest.catalog import TESTS, Plan, Test, WaitMode
from pyucp.cli.perftest.control import PerftestError

WARMUP_SECONDS: Final = 0.1
REPORT_SECONDS: Final = 1.0
MAX_WINDOW: Final = 1 << 16
MAX_SIZE_COUNT: Final = 1 << 16
# This limit only bounds a client's request. The worker has a lower one, which depends on its transports.
MAX_AM_HEADER: Final = 1 << 20

API_UCP: Final = 1
# The stock program says "no accelerator" with the number after its last memory type.
NO_DEVICE: Final = 10
SIZE: Final = struct.Struct("<Q")
VERBOSE: Final = 1 << 7
# These are the bits of the block's `flags`, by their names in `Plan`.
FLAGS: Final = {
    "wildcard": 1 << 4,
    "probe_first": 1 << 5,
    "lend_stream_data": 1 << 8,
    "peer_errors": 1 << 11,
    "copy_am_data": 1 << 14,
    # This bit is pyucp's own, and the stock program ignores it.
    "more_follow": 1 << 30,
}

# Each field has its `struct` format, its offset in 1.13 and its offset in 1.22, or None if that release lacks it. The
# servers accept zero in every other byte.
FIELDS: Final = {
    "api": ("I", 0, 0),
    "command": ("I", 4, 4),
    "test_type": ("I", 8, 8),
    "threads": ("I", 16, 16),
    "async_mode": ("I", 20, 20),
    "wait_mode": ("I", 24, 24),
    "send_memory": ("I", 28, 28),
    "recv_memory": ("I", 32, 32),
    "send_device": ("I", None, 36),
    "recv_device": ("I", None, 44),
    "flags": ("I", 36, 56),
    "size_count": ("Q", 48, 72),
    "alignment": ("Q", 64, 88),
    "window": ("I", 72, 96),
    "warmup_iterations": ("Q", 80, 104),
    "warmup_seconds": ("d", 88, 112),
    "iterations": ("Q", 96, 120),
    "report_seconds": ("d", 112, 136),
    "percentile": ("d", 120, 144),
    "uct_device": ("8s", 152, 216),
    "uct_transport": ("8s", 184, 248),
    "send_layout": ("I", 236, 296),
    "recv_layout": ("I", 240, 300),
    "am_header": ("Q", 248, 304),
    "daemon": ("I", None, 312),
    "test_index": ("i", 256, 576),
    # Bytes that 1.22 ignores and 1.13 reads. With them, a 1.13 server that was taken for a 1.22 one says
    # "missing test name" and exits, where it would otherwise hang or crash.
    "size_count_of_1_13": ("I", None, 48),
    "test_index_of_1_13": ("i", None, 256),
}

# Each of these fields must have the value given. The words say what a client asks for with any other value.
NEEDED: Final = {
    "api": (API_UCP, "a UCT test"),
    "threads": (1, "several threads (-T)"),
    "send_memory": (0, "memory other than the host's (-m)"),
    "recv_memory": (0, "memory other than the host's (-m)"),
    "send_device": (NO_DEVICE, "an accelerator (-a)"),
    "recv_device": (NO_DEVICE, "an accelerator (-a)"),
    "send_layout": (0, "a scatter-gather layout (-D)"),
    "recv_layout": (0, "a scatter-gather layout (-D)"),
    "daemon": (0, "an offload daemon (-g, -G)"),
}


class Refusal(PerftestError):
    """The test is understood, but this program or this machine cannot run it."""


@attrs.frozen
class Release:
    """How one release of `ucx_perftest` differs from the others."""

    name: str
    block_size: int
    offsets: Mapping[str, int]
    first_ucp_test: int  # This is the index of the first UCP test in the stock list, which starts with the UCT tests.
    acknowledges_streams: bool  # In such a release, the server ends a one-way stream by sending one byte back.

    def pack(self, values: Mapping[str, object]) -> bytes:
        block = bytearray(self.block_size)
        for name, offset in self.offsets.items():
            struct.pack_into("<" + FIELDS[name][0], block, offset, values[name])
        return bytes(block)

    def field(self, block: bytes, name: str) -> Any:
        return struct.unpack_from("<" + FIELDS[name][0], block, self.offsets[name])[0]

    def wrote(self, start: bytes) -> bool:
        """Say whether a block that begins with `start` has this release's layout."""
        marks = self.field(start, "warmup_seconds"), self.field(start, "report_seconds")
        return marks == (WARMUP_SECONDS, REPORT_SECONDS)


RELEASES: Final = {
    release.name: release
    for release in (
        Release("1.13", 264, {name: at for name, (_, at, _) in FIELDS.items() if at is not None}, 10, False),
        Release("1.22", 584, {name: at for name, (_, _, at) in FIELDS.items()}, 11, True),
    )
}
NEWEST: Final = RELEASES["1.22"]


def pack_plan(plan: Plan, release: Release) -> bytes:
    """Return the parameter block for a plan, with its one message size, in the layout of `release`."""
    values = {name: needed for name, (needed, _) in NEEDED.items()} | {
        "command": plan.test.traffic.command,
        "test_type": plan.test.pattern.test_type,
        "test_index": release.first_ucp_test + plan.test.position,
        "size_count_of_1_13": 1,
        "test_index_of_1_13": -1,
        "async_mode": 1,
        "wait_mode": plan.wait_mode,
        "flags": VERBOSE | sum(bit for name, bit in FLAGS.items() if getattr(plan, name)),
        "size_count": 1,
        "alignment": 4096,
        "window": plan.window,
        "am_header": plan.am_header,
        "warmup_iterations": plan.warmup_iterations,
        "warmup_seconds": WARMUP_SECONDS,
        "iterations": plan.iterations,
        "report_seconds": REPORT_SECONDS,
        "percentile": plan.percentile,
        "uct_device": b"<none>",
        "uct_transport": b"<none>",
    }
    return release.pack(values) + SIZE.pack(plan.size)


def read_plan(read: Callable[[int], bytes]) -> tuple[Plan, Release]:
    """Read a client's block and its sizes, and return the plan and the client's release.

    Every number is checked before it is used. Several sizes are the parts of one message, and are added up.
    """
    block = read(min(release.block_size for release in RELEASES.values()))
    release = next((release for release in RELEASES.values() if release.wrote(block)), None)
    if release is None:
        raise _unknown_release()
    block += read(release.block_size - len(block))
    fields = {name: release.field(block, name) for name in release.offsets}
    if not 1 <= fields["size_count"] <= MAX_SIZE_COUNT:
        raise PerftestError(f"the client lists {fields['size_count']} message sizes; 1 to {MAX_SIZE_COUNT} can be")
    size = sum(part for (part,) in SIZE.iter_unpack(read(SIZE.size * fields["size_count"])))

    for name, (needed, feature) in NEEDED.items():
        if fields.get(name, needed) != needed:
            raise Refusal(f"the client asks for {feature}, which pyucp perftest does not offer")
    test = _find_test(fields, release)
    plan = Plan(
        test=test,
        size=size,
        iterations=fields["iterations"],
        warmup_iterations=fields["warmup_iterations"],
        window=fields["window"] or test.window,
        percentile=fields["percentile"],
        am_header=fields["am_header"],
        wait_mode=next((mode for mode in WaitMode if mode == fields["wait_mode"]), WaitMode.DEFAULT),
        **{name: bool(fields["flags"] & bit) for name, bit in FLAGS.items()},
    )
    check_plan(plan)
    return plan, release


def check_plan(plan: Plan) -> None:
    """Raise `Refusal` if a plan is out of range, or needs more memory than this machine has free."""
    if 2 * plan.size > (free := psutil.virtual_memory().available):
        raise Refusal(f"two buffers of {plan.size} bytes (-s) do not fit in the {free} bytes of free memory")
    if plan.size not in plan.test.traffic.sizes:
        raise Refusal(f"{plan.test.name} takes {plan.test.traffic.sizes_in_words} bytes (-s), not {plan.size}")
    if plan.am_header > MAX_AM_HEADER:
        raise Refusal(f"a header of {plan.am_header} bytes (-H) is above the limit of {MAX_AM_HEADER}")
    if max(plan.iterations, plan.warmup_iterations) >= 1 << 64:
        raise Refusal("a number of iterations (-n, -w) must fit in 64 bits")
    if plan.window > MAX_WINDOW:
        raise Refusal(f"a window of {plan.window} (-O) is above the limit of {MAX_WINDOW}")
    if not 0 <= plan.percentile <= 100:
        raise Refusal(f"a percentile rank (-R) is from 0 to 100, not {plan.percentile}")


def _find_test(fields: Mapping[str, Any], release: Release) -> Test:
    """Return the test that a block's command and test type name."""
    for test in TESTS.values():
        if (test.traffic.command, test.pattern.test_type) == (fields["command"], fields["test_type"]):
            if fields["test_index"] != release.first_ucp_test + test.position:
                # The block starts like a known release's, but its last fields are elsewhere.
                raise _unknown_release()
            return test
    raise Refusal(f"the client asks for a test (-t) other than {', '.join(TESTS)}")


def _unknown_release() -> PerftestError:
    return PerftestError(f"the client is neither pyucp perftest nor ucx_perftest of UCX {' or '.join(RELEASES)}")
