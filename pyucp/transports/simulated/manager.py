"""Simulates the connection manager, which serves listeners and endpoints that are made by socket address.

Each end of a session is a small interface with one channel to the other, so delays, partitions and crashes strike
it as they strike any lane. The hosts of a network share one set of ports, and the port alone finds a listener.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final

from pyucp.base.errors import Busy, ConnectionReset, ProtocolError, Rejected, UcpError, Unreachable
from pyucp.base.status import NO_RESOURCE
from pyucp.transports.base import AM_ID_COUNT, Channel, Interface, Origin
from pyucp.transports.cm import ConnectionManager, HostPort, OnClient, Port, Session, SessionOwner
from pyucp.transports.simulated.devices import SimulatedDevice
from pyucp.transports.simulated.interface import SimulatedInterface
from pyucp.transports.simulated.network import Host, Network

_DEVICE: Final = SimulatedDevice("cm", segment_size=4096).as_device()
_FRAME_ID: Final = 1  # A fault's trigger sees a session's message as a WIREUP frame.
# A session's frame starts with one of these bytes.
_MESSAGE, _REJECT = b"m", b"r"
_FIRST_FREE_PORT: Final = 32768


class SimulatedManager(ConnectionManager):
    """One host's listening ports and sessions. `rails` holds its interfaces, by device address."""

    def __init__(self, network: Network, host: Host, interfaces: Sequence[Interface]) -> None:
        self.network = network
        self.host = host
        self.rails = {each.device_address: each for each in interfaces if isinstance(each, SimulatedInterface)}
        self.ports: dict[int, SimulatedPort] = {}
        self.sessions: dict[SimulatedSession, None] = {}
        host.manager = self

    def listen(self, address: HostPort, on_client: OnClient) -> Port:
        """Take a port, or for port 0 the lowest free one from `_FIRST_FREE_PORT`."""
        if self.find(address.port) is not None:
            raise Busy(f"cannot listen on {address}: the port is in use; port 0 picks a free one")
        number = address.port or next(port for port in itertools.count(_FIRST_FREE_PORT) if self.find(port) is None)
        port = self.ports[number] = SimulatedPort(self, HostPort(address.host, number), on_client)
        return port

    def connect(self, address: HostPort, owner: SessionOwner, on_connected: Callable[[], object]) -> Session:
        """Make the client's end of a session, which dials in a later step."""
        session = SimulatedSession(self)
        session.owner = owner
        self.host.driver.call_soon(lambda: session.dial(address.port, on_connected))
        return session

    def close(self) -> None:
        self.ports.clear()
        for session in list(self.sessions):
            session.release()

    def find(self, port: int) -> "SimulatedPort | None":
        """Find the listener that has this port, on any host."""
        managers = (host.manager for host in self.network.hosts.values())
        return next((each.ports[port] for each in managers if each is not None and port in each.ports), None)


class SimulatedPort(Port):
    """A port on which a host listens."""

    def __init__(self, manager: SimulatedManager, address: HostPort, on_client: OnClient) -> None:
        self.manager = manager
        self.address = address
        self.on_client = on_client

    @property
    def is_open(self) -> bool:
        return self.manager.ports.get(self.address.port) is self

    def close(self) -> None:
        if self.is_open:
            del self.manager.ports[self.address.port]


class _NewClient:
    """Owns the server's end of a session until the client's first message, and then passes it to the listener."""

    def __init__(self, port: SimulatedPort, session: Session) -> None:
        self._port = port
        self._session = session

    def on_message(self, data: bytes) -> None:
        if self._port.is_open:
            self._port.on_client(self._session, data)
        else:
            self._session.close()

    def on_session_end(self, error: UcpError) -> None:
        self._session.close()


class SimulatedSession(Session):
    """One end of a session. It is the receiver of its own interface, and the owner of its channel."""

    _peer: SimulatedManager

    def __init__(self, manager: SimulatedManager) -> None:
        self.handlers = [self._on_frame] * AM_ID_COUNT
        self._manager = manager
        self._interface = SimulatedInterface(manager.network, manager.host, _DEVICE, self)
        self._channel: Channel | None = None
        self._unsent: deque[bytes] = deque()
        self._when_sent: Callable[[], object] | None = None  # This is called once `_unsent` is empty.
        manager.sessions[self] = None

    def dial(self, number: int, on_connected: Callable[[], object]) -> None:
        """Find the listener on port `number`, make the server's end, and connect the two ends."""
        if self.owner is None:
            return
        port = self._manager.find(number)
        if port is None:
            self._end(Unreachable("the connection was refused, so nothing listens on that port"))
            return
        server = SimulatedSession(port.manager)
        server.owner = _NewClient(port, server)
        client_port = _FIRST_FREE_PORT + self._interface.number % _FIRST_FREE_PORT
        self.local_address = server.peer_address = HostPort(self._manager.host.name, client_port)
        self.peer_address = server.local_address = port.address
        for one, other in (self, server), (server, self):
            one._peer = other._manager
            one._channel = one._interface.connect(other._interface.device_address, other._interface.address, one)
        on_connected()

    def route(self) -> tuple[Interface, bytes]:
        """Choose the rail for the endpoint's lanes: the first, by name, that both hosts have."""
        ours, theirs = self._manager.rails, self._peer.rails
        if not (shared := ours.keys() & theirs.keys()):
            names = [b", ".join(rails).decode() for rails in (ours, theirs)]
            raise Unreachable(f"the two have no device in common: this worker has {names[0]}; that one has {names[1]}")
        return ours[min(shared)], min(shared)

    def send(self, data: bytes) -> None:
        self._unsent.append(_MESSAGE + data)
        self.on_room()

    def reject(self) -> None:
        self._unsent.append(_REJECT)
        self.close()

    def hang_up(self) -> None:
        """Close the sending side once the queued messages have gone, and go on receiving."""
        if self._channel is not None:
            self._when_sent = self._channel.close
            self.on_room()

    def close(self) -> None:
        self.owner, self._when_sent = None, self.release
        self.on_room()

    def release(self) -> None:
        self.owner = None
        self._manager.sessions.pop(self, None)
        self._interface.close()

    # The interface and the channel call these methods.

    def on_room(self) -> None:
        """Send the queued messages while the channel takes them, and then finish a pending close."""
        while self._unsent and self._channel is not None:
            if self._channel.am_send(_FRAME_ID, self._unsent[0], b"", None) is NO_RESOURCE:
                return
            self._unsent.popleft()
        if self._when_sent is not None:
            self._when_sent()

    def fail(self, error: UcpError) -> None:
        self._channel = None
        self._end(error)
        self.on_room()

    @property
    def uuid(self) -> int:
        return 0  # A simulated address is never reused, so no interface checks it.

    def place(self, am_id: int, head: memoryview, length: int, origin: Origin) -> None:
        return None

    def on_origin_lost(self, origin: Origin, error: UcpError) -> None:
        self._end(ConnectionReset(str(error), error.status))  # A socket does not say whether its end was meant.

    def _on_frame(self, frame: memoryview, origin: Origin) -> None:
        if frame == _REJECT:
            self._end(Rejected("it rejected the connection"))
        elif self.owner is not None:
            try:
                self.owner.on_message(bytes(frame[len(_MESSAGE) :]))
            except ProtocolError as error:
                self._end(error)

    def _end(self, error: UcpError) -> None:
        """Tell the owner, once, that the session is over."""
        owner, self.owner = self.owner, None
        if owner is not None:
            owner.on_session_end(error)
