"""The loops of a test: the order in which its two sides send and receive."""

import abc
from typing import ClassVar, Protocol

from pyucp.cli.perftest.one_sided import OneSided
from pyucp.cli.perftest.traffic import Traffic


class Tick(Protocol):
    """The function that a loop calls when iterations have ended, which is `Meter.tick`."""

    def __call__(self, iterations: int = 1, /) -> None: ...


class Pattern(abc.ABC):
    """The loop of each role in a test. Each loop runs `count` iterations, and reports them to `tick`."""

    test_type: ClassVar[int]  # This is the pattern's `ucx_perf_test_type_t`.
    legs: ClassVar[int]  # An iteration has this many messages.
    heading: ClassVar[str]  # The report gives the time for each message this name.

    def __init__(self, traffic: Traffic, acknowledged: bool) -> None:
        self.traffic = traffic
        self.acknowledged = acknowledged  # If this is true, the server ends a stream by sending one byte back.

    @abc.abstractmethod
    def server(self, count: int, tick: Tick) -> None: ...

    @abc.abstractmethod
    def client(self, count: int, tick: Tick) -> None: ...

    @abc.abstractmethod
    def alone(self, count: int, tick: Tick) -> None:
        """Play both roles at once, over an endpoint from the worker to itself."""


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
            traffic.send(memoryview(bytearray(1)))

    def client(self, count: int, tick: Tick) -> None:
        traffic = self.traffic
        for _ in range(count):
            traffic.send(traffic.outgoing)
            tick()
        if self.acknowledged:
            traffic.receive(memoryview(bytearray(1)))

    def alone(self, count: int, tick: Tick) -> None:
        traffic = self.traffic
        for _ in range(count):
            traffic.send(traffic.outgoing)
            traffic.receive(traffic.incoming)
            tick()


class OneSidedStream(Pattern):
    """The client works on the server's memory, and the server only makes progress."""

    test_type = 2
    legs = 1
    heading = "overhead"
    traffic: OneSided

    def server(self, count: int, tick: Tick) -> None:
        self.traffic.waiter.progress_until_control_input()
        tick(count)

    def client(self, count: int, tick: Tick) -> None:
        traffic = self.traffic
        for _ in range(count):
            traffic.send(traffic.outgoing)
            tick()
        traffic.send_last()

    alone = client


class Fetches(OneSidedStream):
    """A one-sided stream of gets or fetching atomics. Each needs an answer, so its time is reported as latency."""

    heading = "latency"
