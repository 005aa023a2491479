"""Hosts, the paths between them, and what breaks them."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pyucp.base.errors import ConnectionReset
from pyucp.base.status import Status
from pyucp.drivers.driver import Driver
from pyucp.transports.simulated.choices import Question
from pyucp.transports.simulated.regions import Regions
from pyucp.transports.simulated.scheduler import Scheduler

if TYPE_CHECKING:
    from pyucp.transports.simulated.connection import Connection
    from pyucp.transports.simulated.interface import SimulatedInterface
    from pyucp.transports.simulated.manager import SimulatedManager

Watcher = Callable[[int, "Host", "Host", bool], bool]
"""Shown (frame id, sender, receiver, whether it has been handled). True holds an unhandled frame for one step."""


class Host:
    """The simulated process of one worker."""

    def __init__(self, number: int, name: str, driver: Driver) -> None:
        self.number = number
        self.name = name
        self.driver = driver
        self.interfaces: list[SimulatedInterface] = []
        self.manager: SimulatedManager | None = None  # once its worker listens or dials
        self.paths: dict[Host, Path] = {}

    def path_to(self, other: "Host") -> "Path":
        path = self.paths.get(other)
        if path is None:
            path = self.paths[other] = other.paths[self] = Path()
        return path

    def connections(self) -> Iterator["Connection"]:
        """Those that start or end here. The caller may end them as it goes."""
        for path in list(self.paths.values()):
            yield from list(path.connections)


class Path:
    """Every connection between two hosts, either way and on any rail."""

    __slots__ = ("connections", "cut", "given_up")

    def __init__(self) -> None:
        self.connections: dict[Connection, None] = {}  # a set that keeps its order
        self.cut = False
        self.given_up = False  # it is cut, and both sides know

    def set_cut(self, cut: bool) -> None:
        """A cut loses nothing, since the transport would retry: it holds everything back until it heals."""
        self.cut = cut
        self.given_up &= cut
        for connection in self.connections:
            if not connection.severed:
                connection.hold(cut)

    def give_up(self) -> None:
        """Both sides time out."""
        self.given_up = self.cut
        for connection in list(self.connections):
            source, target = connection.source.host.name, connection.target.host.name
            connection.sever(
                ConnectionReset(f"{target} was declared lost to {source}", Status.ENDPOINT_TIMEOUT),
                ConnectionReset(f"{source} was declared lost to {target}", Status.ENDPOINT_TIMEOUT),
            )

    def report_gone(self, interface: "SimulatedInterface") -> None:
        """Tell those who send to an interface that it has gone, once all that it sent them has arrived.

        So an answer is never overtaken by the news that its sender then closed, as on a socket.
        """
        if any(connection.source is interface and connection.receiving for connection in self.connections):
            return
        for connection in list(self.connections):
            if connection.target is interface:
                connection.report_target_gone()


class Network:
    """What the simulated transport's interfaces share."""

    def __init__(self, scheduler: Scheduler, *, unkind: bool = False) -> None:
        self.scheduler = scheduler
        self.choose = scheduler.choices.choose
        self.unkind = unkind  # no send completes at once
        self.hosts: dict[Driver, Host] = {}
        self.interfaces: list[SimulatedInterface] = []  # by number, the closed ones too
        self.mapped = Regions(-1)  # what users have mapped, which every interface serves
        self.watcher: Watcher | None = None

    def add_host(self, name: str, driver: Driver) -> Host:
        host = self.hosts[driver] = Host(len(self.hosts), name, driver)
        return host

    def crash(self, host: Host, *, lose_all: bool) -> None:
        """The host says no more. Of what it had sent on each channel, the last part may be lost."""
        for connection in host.connections():
            if connection.source.host is host and not connection.severed:
                in_flight = len(connection.forward.entries)
                lost = in_flight if lose_all else self.choose(Question.LOSS, in_flight + 1)
                connection.forward.truncate(in_flight - lost)
        for interface in host.interfaces:
            interface.go_down(ConnectionReset, f"{host.name} crashed")
