"""Runs one side of one test, from the first byte on the control socket to the last.

    client -> server    parameter block
    both                record: worker address, and any remote key; then connect, and swap a status
    both                warm-up: runs of 1, 2, 4, ... iterations, each followed by a status
    both                the measured run
    both                barrier; close the endpoint; barrier

Each run is a barrier, the iterations, a flush, and two more barriers.
"""

import contextlib
import ipaddress
import struct
import time
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from pyucp import ConnectionReset, Context, Memory, Status
from pyucp.cli.perftest.block import RELEASES, WARMUP_SECONDS, Refusal, Release, pack_plan, read_plan
from pyucp.cli.perftest.catalog import Plan, WaitMode
from pyucp.cli.perftest.control import ControlSocket, PeerSilent, PerftestError
from pyucp.cli.perftest.meter import Meter
from pyucp.cli.perftest.one_sided import OneSided
from pyucp.cli.perftest.patterns import Tick
from pyucp.cli.perftest.report import Report
from pyucp.cli.perftest.traffic import Regions, Traffic
from pyucp.cli.perftest.waiter import Waiter
from pyucp.config.reading import read_settings
from pyucp.transports.tcp.paths import device_name

# The fields are the address's length, the length of the whole entry, an unused word, the key's length, and the address
# of the mapped memory. The worker address and the key follow.
ENDPOINT_INFO: Final = struct.Struct("<QQ8xQQ")
UNLIMITED: Final = 1 << 64

Loop = Callable[[int, Tick], None]


class NoAnswer(PerftestError):
    """The server did not answer the parameter block."""


class EndpointInfo(NamedTuple):
    """What one side tells the other: its worker address, and for a one-sided test its remote key and memory."""

    worker_address: bytes
    key: bytes = b""
    memory_address: int = 0


def run_client(control: ControlSocket, plan: Plan, release: Release, report: Report) -> None:
    """Send a plan to the server, and run the client's side of that test."""
    with _open_side(control) as side:
        try:
            control.write(pack_plan(plan, release))
            # The client waits for the server's address before it sends its own. A server that expects a longer block
            # would otherwise take the client's address for the rest of the block.
            theirs = _read_info(control)
        except PeerSilent as silence:
            others = " or ".join(name for name in RELEASES if name != release.name)
            raise NoAnswer(
                f"{silence.message}, after test parameters in the layout of UCX {release.name}. "
                f"If it is the ucx_perftest of UCX {others}, start it again and pass --peer-release {others}"
            ) from None
        _write_info(control, side.prepare(plan))
        with side.connect(theirs, plan, release) as session:
            session.measure(session.pattern.client, report)


def run_server(control: ControlSocket, report: Report) -> None:
    """Serve one client: a single test, or each test of a sweep."""
    while _serve_one(control, report).more_follow:
        pass


def _serve_one(control: ControlSocket, report: Report) -> Plan:
    """Read a plan and run the server's side of it. A refused plan is answered with a status, so the client ends."""
    with _open_side(control) as side:
        try:
            plan, release = read_plan(control.read)
        except Refusal:
            # An error in telling the client must not hide the reason for the refusal.
            with contextlib.suppress(PerftestError):
                _write_info(control, EndpointInfo(side.worker.address))
                control.read_record()
                control.swap_status(Status.UNSUPPORTED)
                # The stock client swaps a status once more as it gives up.
                control.swap_status(Status.UNSUPPORTED)
            raise
        except PeerSilent as silence:
            raise PerftestError(
                f"{silence.message} before its test parameters were complete; "
                f"a client must be pyucp perftest, or ucx_perftest of UCX {' or '.join(RELEASES)}"
            ) from None
        _write_info(control, side.prepare(plan))
        with side.connect(_read_info(control), plan, release) as session:
            session.measure(session.pattern.server, report)
    return plan


def run_alone(control: ControlSocket, plan: Plan, release: Release, report: Report) -> None:
    """Run both roles in one worker, which connects to itself (-l)."""
    with _open_side(control) as side, side.connect(side.prepare(plan), plan, release) as session:
        session.measure(session.pattern.alone, report)


class Side:
    """This side's worker, and the memory that it opens to the peer."""

    def __init__(self, context: Context, control: ControlSocket) -> None:
        self.context = context
        self.control = control
        self.worker = context.create_worker(name="perftest")
        self.memory: Memory | None = None

    def prepare(self, plan: Plan) -> EndpointInfo:
        """Map memory if the test is one-sided, and return what the peer needs in order to connect."""
        if not issubclass(plan.test.traffic, OneSided):
            return EndpointInfo(self.worker.address)
        self.memory = self.context.mem_map(plan.size)
        return EndpointInfo(self.worker.address, self.memory.pack_rkey(), self.memory.address)

    @contextlib.contextmanager
    def connect(self, theirs: EndpointInfo, plan: Plan, release: Release) -> Iterator["Session"]:
        """Connect to the peer, and yield the session that runs the test."""
        waiter = Waiter(self.worker, self.control, poll=plan.wait_mode is WaitMode.POLL)
        mode = "peer" if plan.peer_errors else "none"
        endpoint = self.worker.connect(theirs.worker_address, error_mode=mode, on_error=waiter.on_error)
        try:
            regions = None
            if self.memory is not None:
                # A server that refuses the test sends no key.
                if not theirs.key:
                    self.control.swap_status(Status.UNSUPPORTED)
                    raise PerftestError(f"{self.control.peer} has mapped no memory for this test; its output says why")
                regions = Regions(self.memory, theirs.memory_address, endpoint.unpack_rkey(theirs.key))
            yield Session(plan, release, plan.test.traffic(plan, endpoint, waiter, regions))
        except BaseException:
            # Without this, closing the worker would wait for sends that nobody will receive.
            endpoint.close(force=True)
            raise


class Session:
    """A test between two connected workers."""

    def __init__(self, plan: Plan, release: Release, traffic: Traffic) -> None:
        self.plan = plan
        self.traffic = traffic
        self.endpoint = traffic.endpoint
        self.waiter = traffic.waiter
        self.control = traffic.waiter.control
        self.pattern = plan.test.pattern(self.traffic, release.acknowledges_streams)

    def measure(self, loop: Loop, report: Report) -> None:
        """Warm up, run `loop` for the planned iterations, report the figures, and close the endpoint."""

        def update(meter: Meter) -> None:
            # Operations on shared memory go on succeeding after the peer has died, so the socket is checked.
            self.control.check_alive(time.monotonic())
            report.update(meter)

        self._agree(Status.OK)
        with report.running(self.plan):
            self._warm_up(loop)
            meter = self._run(loop, self.plan.iterations or UNLIMITED, update)
        report.finish(meter.take_row(), self.endpoint.transports)
        self.control.barrier()
        # The peer is closing too, and may do so first.
        with contextlib.suppress(ConnectionReset):
            self.waiter.finish(self.endpoint.close())
        self.control.barrier()

    def _warm_up(self, loop: Loop) -> None:
        """Run doubling numbers of iterations, until the planned number is reached or both sides' time is up."""
        deadline = time.monotonic() + WARMUP_SECONDS
        count, total = 1, 0
        while total < self.plan.warmup_iterations:
            self._run(loop, count)
            if self._agree(Status.OK if time.monotonic() > deadline else Status.INPROGRESS):
                return
            total += count
            count *= 2

    def _run(self, loop: Loop, count: int, listener: Callable[[Meter], None] | None = None) -> Meter:
        """Run `count` iterations between barriers, and return the meter that timed them up to the end of the flush."""
        self.traffic.reset()
        self.control.barrier()
        meter = Meter(self.plan.size, self.pattern.legs, self.plan.percentile, listener)
        loop(count, meter.tick)
        self.traffic.finish_receives()
        self.traffic.finish_sends()
        self.waiter.finish(self.waiter.worker.flush())
        meter.stop()
        self.control.barrier()
        self.control.barrier()
        return meter

    def _agree(self, ours: Status) -> bool:
        """Swap statuses with the peer, and say whether both are OK. Raise if the peer's is an error."""
        theirs = self.control.swap_status(ours)
        if theirs < 0:
            raise PerftestError(f"{self.control.peer} cannot run this test (status {theirs}); its output says why")
        return theirs == ours == Status.OK


@contextlib.contextmanager
def _open_side(control: ControlSocket) -> Iterator[Side]:
    """Open a context and a worker, which the control socket keeps making progress while it waits."""
    with Context(_settings_to_reach(control.local_host)) as context:
        side = Side(context, control)
        control.progress = side.worker.progress
        yield side


def _settings_to_reach(local_host: str | None) -> dict[str, str]:
    """Return the settings that open the network device on which the control socket reached the peer.

    A worker listens only on loopback by default. A user who runs a test over another device has asked for that one,
    unless UCX_NET_DEVICES says otherwise.
    """
    if local_host is None or (ip := ipaddress.ip_address(local_host)).is_loopback:
        return {}
    device = device_name(ip.packed) if read_settings().is_default("net_devices") else None
    return {} if device is None else {"NET_DEVICES": device}


def _write_info(control: ControlSocket, info: EndpointInfo) -> None:
    address, key = info.worker_address, info.key
    head = ENDPOINT_INFO.pack(len(address), ENDPOINT_INFO.size + len(address + key), len(key), info.memory_address)
    control.write_record(head + address + key)


def _read_info(control: ControlSocket) -> EndpointInfo:
    record = control.read_record()
    if len(record) >= ENDPOINT_INFO.size:
        address_length, _, key_length, memory_address = ENDPOINT_INFO.unpack_from(record)
        rest = record[ENDPOINT_INFO.size :]
        if address_length + key_length <= len(rest):
            return EndpointInfo(rest[:address_length], rest[address_length:][:key_length], memory_address)
    raise PerftestError(f"{control.peer} sent a record of {len(record)} bytes that holds no whole worker address")
