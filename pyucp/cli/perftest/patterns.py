"""The order in which the two sides of a test send and receive."""

import abc
from typing import ClassVar, Protocol

from pyucp.cli.perftest.one_sided import OneSided
from pyucp.cli.perftest.traffic import Traffic


class Tick(Protocol):
    def __call__(self, iterations: int = 1, /) -> None: ...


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
    """The same, where each operation waits for an answer."""

    heading = "latency"
