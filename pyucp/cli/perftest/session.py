"""One side of one test, from the first byte on the set-up socket to the last.

    client -> server    parameter block
    both                record: worker address; then connect, and swap a status
    both                warm-up: runs of 1, 2, 4, ... iterations, each followed by a status
    both                the run
    both                barrier; close the endpoint; barrier

A run is: barrier; the iterations; flush; barrier; barrier.
"""

import contextlib
import ipaddress
import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import Final

import psutil

from pyucp import ConnectionReset, Context, Endpoint, Status, Worker
from pyucp.cli.perftest.block import RELEASES, WARMUP_SECONDS, Refusal, Release, pack_plan, read_plan
from pyucp.cli.perftest.catalog import Plan, WaitMode
from pyucp.cli.perftest.channel import Channel, PeerSilent, PerftestError
from pyucp.cli.perftest.meter import Meter
from pyucp.cli.perftest.report import Report
from pyucp.cli.perftest.traffic import Tick, Waiter

# Address length, length of the whole entry, (unused), key length, receive buffer. The address follows.
ENDPOINT_INFO: Final = struct.Struct("<QQ8xQQ")
UNLIMITED: Final = 1 << 64

Loop = Callable[[int, Tick], None]


def run_client(channel: Channel, plan: Plan, release: Release, report: Report) -> None:
    with _open_worker(channel) as worker:
        try:
            channel.write(pack_plan(plan, release))
            # The server speaks first, so one that expects a longer block cannot take our address for the rest.
            address = _read_address(channel)
        except PeerSilent as silence:
            others = " or ".join(name for name in RELEASES if name != release.name)
            raise PerftestError(
                f"{silence.message}, after test parameters in the layout of UCX {release.name}. "
                f"If it is the ucx_perftest of UCX {others}, start it again and pass --peer-release {others}"
            ) from None
        _write_address(channel, worker)
        with _connect(channel, worker, address, plan, release) as session:
            session.measure(session.pattern.client, report)


def run_server(channel: Channel, report: Report) -> None:
    with _open_worker(channel) as worker:
        try:
            plan, release = read_plan(channel.read)
        except Refusal:
            with contextlib.suppress(PerftestError):  # our reason matters more than how the client took it
                _write_address(channel, worker)
                channel.read_record()
                channel.swap_status(Status.UNSUPPORTED)
                channel.swap_status(Status.UNSUPPORTED)  # the stock client asks again as it gives up
            raise
        except PeerSilent as silence:
            raise PerftestError(
                f"{silence.message} before its test parameters were complete; "
                f"a client must be pyucp perftest, or ucx_perftest of UCX {' or '.join(RELEASES)}"
            ) from None
        _write_address(channel, worker)
        with _connect(channel, worker, _read_address(channel), plan, release) as session:
            session.measure(session.pattern.server, report)


def run_alone(channel: Channel, plan: Plan, release: Release, report: Report) -> None:
    with _open_worker(channel) as worker, _connect(channel, worker, worker.address, plan, release) as session:
        session.measure(session.pattern.alone, report)


class Session:
    """A test between two connected workers."""

    def __init__(self, plan: Plan, release: Release, endpoint: Endpoint, waiter: Waiter) -> None:
        self.plan = plan
        self.endpoint = endpoint
        self.waiter = waiter
        self.channel = waiter.channel
        self.traffic = plan.test.traffic(plan, endpoint, waiter)
        self.pattern = plan.test.pattern(self.traffic, release.acknowledges_streams)

    def measure(self, loop: Loop, report: Report) -> None:
        self._agree(Status.OK)
        with report.running(self.plan):
            self._warm_up(loop)
            meter = self._run(loop, self.plan.iterations or UNLIMITED, report.pulse)
        report.finish(meter.take_row(), self.endpoint.transports)
        self.channel.barrier()
        with contextlib.suppress(ConnectionReset):  # the peer is closing too, and may be first
            self.waiter.finish(self.endpoint.close())
        self.channel.barrier()

    def _warm_up(self, loop: Loop) -> None:
        deadline = time.monotonic() + WARMUP_SECONDS
        count, total = 1, 0
        while total < self.plan.warmup_iterations:
            self._run(loop, count)
            if self._agree(Status.OK if time.monotonic() > deadline else Status.INPROGRESS):
                return
            total += count
            count *= 2

    def _run(self, loop: Loop, count: int, listener: Callable[[Meter], None] | None = None) -> Meter:
        self.channel.barrier()
        meter = Meter(self.plan.size, self.pattern.legs, self.plan.percentile, listener)
        loop(count, meter.tick)
        self.traffic.finish_receives()
        self.traffic.finish_sends()
        self.waiter.finish(self.waiter.worker.flush())
        meter.stop()
        self.channel.barrier()
        self.channel.barrier()
        return meter

    def _agree(self, ours: Status) -> bool:
        """Swap statuses; true if both are OK."""
        theirs = self.channel.swap_status(ours)
        if theirs < 0:
            raise PerftestError(f"{self.channel.peer} cannot run this test (status {theirs}); its output says why")
        return theirs == ours == Status.OK


@contextlib.contextmanager
def _open_worker(channel: Channel) -> Iterator[Worker]:
    with Context(_settings_to_reach(channel.local_host)) as context:
        worker = context.create_worker(name="perftest")
        channel.progress = worker.progress
        yield worker


def _settings_to_reach(local_host: str | None) -> dict[str, str]:
    """A worker stays on loopback unless asked. Meeting a peer over another interface is asking for that one."""
    if local_host is None or "UCX_NET_DEVICES" in os.environ or ipaddress.ip_address(local_host).is_loopback:
        return {}
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == local_host for entry in addresses):
            return {"NET_DEVICES": interface}
    return {}


@contextlib.contextmanager
def _connect(channel: Channel, worker: Worker, address: bytes, plan: Plan, release: Release) -> Iterator[Session]:
    waiter = Waiter(worker, channel, poll=plan.wait_mode is WaitMode.POLL)
    endpoint = worker.connect(address, error_mode="peer" if plan.peer_errors else "none", on_error=waiter.on_error)
    try:
        yield Session(plan, release, endpoint, waiter)
    except BaseException:
        endpoint.close(force=True)  # or closing the worker would wait for sends that nobody will receive
        raise


def _write_address(channel: Channel, worker: Worker) -> None:
    address = worker.address
    channel.write_record(ENDPOINT_INFO.pack(len(address), ENDPOINT_INFO.size + len(address), 0, 0) + address)


def _read_address(channel: Channel) -> bytes:
    record = channel.read_record()
    if len(record) >= ENDPOINT_INFO.size:
        end = ENDPOINT_INFO.size + ENDPOINT_INFO.unpack_from(record)[0]
        if end <= len(record):
            return record[ENDPOINT_INFO.size : end]
    raise PerftestError(f"{channel.peer} sent a record of {len(record)} bytes that holds no whole worker address")
