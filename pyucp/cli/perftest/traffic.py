"""What a test sends (its `Traffic`), and in what order (its `Pattern`)."""

import abc
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Final

from pyucp import TAG_MASK_FULL, Endpoint, Request, UcpError, Worker
from pyucp.cli.perftest.channel import Channel

if TYPE_CHECKING:
    from pyucp.cli.perftest.catalog import Plan

TAG: Final = 0x1337A880
LOOK_UP_EVERY: Final = 0.25  # seconds of waiting between checks that the peer is still there

Tick = Callable[[], None]


class Waiter:
    """Waits for the peer, but not for one that has gone: a posted receive would never notice that."""

    def __init__(self, worker: Worker, channel: Channel, poll: bool) -> None:
        self.worker = worker
        self.channel = channel
        self.poll = poll
        self.failure: UcpError | None = None

    def on_error(self, endpoint: Endpoint, error: UcpError) -> None:
        self.failure = error

    def finish(self, request: Request[Any]) -> None:
        if self.poll:
            self.spin_until(lambda: request.done)
        since = time.monotonic()
        while not request.done:
            try:
                request.wait(LOOK_UP_EVERY)
            except TimeoutError:
                self._check_peer(since)
        request.result()

    def spin_until(self, condition: Callable[[], object]) -> None:
        since = checked = time.monotonic()
        while not condition():
            if not self.worker.progress() and (now := time.monotonic()) - checked > LOOK_UP_EVERY:
                checked = now
                self._check_peer(since)

    def _check_peer(self, since: float) -> None:
        if self.failure is not None:
            raise self.failure
        self.channel.check_alive(since)


class Traffic(abc.ABC):
    """One kind of operation, with at most a window of them unfinished in each direction."""

    command: ClassVar[int]  # its `ucx_perf_cmd_t`

    def __init__(self, plan: "Plan", endpoint: Endpoint, waiter: Waiter) -> None:
        self.plan = plan
        self.worker = waiter.worker
        self.endpoint = endpoint
        self.waiter = waiter
        self.outgoing = bytearray(plan.size)
        self.incoming = bytearray(plan.size)
        self._sends: deque[Request[Any]] = deque()
        self._receives: deque[Request[Any]] = deque()

    @abc.abstractmethod
    def start_send(self, buffer: bytearray) -> Request[Any]: ...

    @abc.abstractmethod
    def start_receive(self, buffer: bytearray) -> Request[Any]: ...

    def send(self, buffer: bytearray) -> None:
        if len(self._sends) >= self.plan.window:
            self.waiter.finish(self._sends.popleft())
        self._sends.append(self.start_send(buffer))

    def receive(self, buffer: bytearray) -> None:
        if len(self._receives) >= self.plan.window:
            self.waiter.finish(self._receives.popleft())
        self._receives.append(self.start_receive(buffer))

    def finish_sends(self) -> None:
        while self._sends:
            self.waiter.finish(self._sends.popleft())

    def finish_receives(self) -> None:
        while self._receives:
            self.waiter.finish(self._receives.popleft())


class Tags(Traffic):
    command = 7

    def start_send(self, buffer: bytearray) -> Request[Any]:
        return self.endpoint.tag_send(buffer, TAG)

    def start_receive(self, buffer: bytearray) -> Request[Any]:
        mask = 0 if self.plan.wildcard else TAG_MASK_FULL
        if self.plan.probe_first:
            self.waiter.spin_until(lambda: self.worker.tag_probe(TAG, mask) is not None)
        return self.worker.tag_recv(buffer, TAG, mask)


class SyncTags(Tags):
    command = 8

    def start_send(self, buffer: bytearray) -> Request[Any]:
        return self.endpoint.tag_send(buffer, TAG, sync=True)


class Pattern(abc.ABC):
    """The loop of each role. Each runs `count` iterations, and ticks after every one."""

    test_type: ClassVar[int]  # its `ucx_perf_test_type_t`
    legs: ClassVar[int]  # messages in an iteration
    heading: ClassVar[str]  # what the time per message is called

    def __init__(self, traffic: Traffic, acknowledged: bool) -> None:
        self.traffic = traffic
        self.acknowledged = acknowledged  # whether a stream ends with one byte the other way

    @abc.abstractmethod
    def server(self, count: int, tick: Tick) -> None: ...

    @abc.abstractmethod
    def client(self, count: int, tick: Tick) -> None: ...

    @abc.abstractmethod
    def alone(self, count: int, tick: Tick) -> None:
        """Both roles at once, over an endpoint to our own worker."""


class PingPong(Pattern):
    """The server sends first, and the client answers."""

    test_type = 0
    legs = 2
    heading = "latency"

    def server(self, count: int, tick: Tick) -> None:
        traffic = self.traffic
        for _ in range(count):
            traffic.send(traffic.outgoing)
            traffic.receive(traffic.incoming)
            traffic.finish_receives()
            tick()

    def client(self, count: int, tick: Tick) -> None:
        traffic = self.traffic
        for _ in range(count):
            traffic.receive(traffic.incoming)
            traffic.finish_receives()
            traffic.send(traffic.outgoing)
            tick()

    alone = server


class Stream(Pattern):
    """The client sends as fast as its window allows."""

    test_type = 2
    legs = 1
    heading = "overhead"

    def server(self, count: int, tick: Tick) -> None:
        traffic = self.traffic
        for _ in range(count):
            traffic.receive(traffic.incoming)
            tick()
        if self.acknowledged:
            traffic.finish_receives()
            traffic.send(bytearray(1))

    def client(self, count: int, tick: Tick) -> None:
        traffic = self.traffic
        for _ in range(count):
            traffic.send(traffic.outgoing)
            tick()
        if self.acknowledged:
            traffic.receive(bytearray(1))

    def alone(self, count: int, tick: Tick) -> None:
        traffic = self.traffic
        for _ in range(count):
            traffic.send(traffic.outgoing)
            traffic.receive(traffic.incoming)
            tick()
