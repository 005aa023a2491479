"""What a connection manager is. It lets two workers that share only a host and a port swap their addresses.

    ConnectionManager   one worker's way to listen and to dial          uct_cm
    Port                a socket address that is listened on            uct_listener
    Session             the socket between one client and its server    the `uct_ep` of a cm

A session carries a few small messages, reliably and in order, and never the user's data: that takes a lane of its
own, in no order with the session. Like a transport, a manager calls up only from the driver.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple, Protocol, runtime_checkable

from pyucp.base.errors import UcpError
from pyucp.drivers.driver import Driver
from pyucp.transports.base import Channel, Interface, Receiver

ADDRESS_SIZES: Final = {"tcp": (2, 10)}
"""The sizes of an interface address and a channel address, for each transport that libucp's clients connect by.

The private data of a session has two layouts and no flag to tell them apart, so its parser goes by these sizes.
"""


class HostPort(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class SessionOwner(Protocol):
    """The layer above, as a session sees it."""

    def on_message(self, data: bytes) -> None:
        """`ProtocolError` tells the session to end with that error."""

    def on_session_end(self, error: UcpError) -> None:
        """No more will come: `Unreachable`, `Rejected`, or the peer has hung up. The owner must still close it."""


class Session(abc.ABC):
    owner: SessionOwner | None = None  # None once it has ended
    on_dialled: Callable[[], object] | None = None  # called if `dialled` becomes true before the session is connected
    local_address: HostPort | None = None  # these two are None until it is connected
    peer_address: HostPort | None = None

    @property
    def dialled(self) -> bool:
        """Whether the server's host has taken the connection, which needs no progress of the server's worker."""
        return self.peer_address is not None

    def why_blocked(self) -> str | None:
        """What a client that is not yet connected waits for, if it is more than an answer from the host."""
        return None

    @abc.abstractmethod
    def route(self) -> tuple[Interface, bytes]:
        """For the data lane: the interface on this session's device, opened if need be, and the peer's device address.

        Raises `UcpError` if that device may not or cannot be used.
        """

    @abc.abstractmethod
    def send(self, data: bytes) -> None:
        """Send one message, which may be empty. A loss is reported to the owner, later."""

    @abc.abstractmethod
    def reject(self) -> None:
        """Refuse the client, and close."""

    @abc.abstractmethod
    def hang_up(self) -> None:
        """Send no more, and go on listening for the peer to do the same."""

    @abc.abstractmethod
    def close(self) -> None:
        """Hang up, and call up no more."""


OnClient = Callable[[Session, bytes], object]
"""Takes a client's session and its first message, and becomes its owner. `ProtocolError` marks a stranger."""


class Port(abc.ABC):
    address: HostPort

    @abc.abstractmethod
    def close(self) -> None:
        """Stop listening. Sessions that have been handed over go on."""


class ConnectionManager(abc.ABC):
    @abc.abstractmethod
    def listen(self, address: HostPort, on_client: OnClient) -> Port:
        """Port 0 picks a free one. Raises `Busy` for one that is in use."""

    @abc.abstractmethod
    def connect(self, address: HostPort, owner: SessionOwner, on_connected: Callable[[], object]) -> Session:
        """Every failure goes to the owner, later."""

    @abc.abstractmethod
    def close(self) -> None:
        """Close every port and session, and the interfaces that were opened for them."""


@runtime_checkable
class ManagesConnections(Protocol):
    """A transport that has a connection manager."""

    def open_manager(self, driver: Driver, receiver: Receiver, interfaces: Sequence[Interface]) -> ConnectionManager:
        """`interfaces` are all that the worker has open, of any transport."""


class ReplaceableChannel(Channel):
    """A channel to a peer that may swap its own end for another during wireup, as libucp does."""

    @abc.abstractmethod
    def renew(self) -> None:
        """Take a fresh `address`, for the peer to use if it does swap."""

    @abc.abstractmethod
    def pause(self) -> None:
        """Refuse sends until `follow`."""

    @abc.abstractmethod
    def follow(self, device_address: bytes, channel_address: bytes) -> None:
        """Go on, with the end that the peer now names, be it the old one or not."""

    @abc.abstractmethod
    def is_receiving(self, seconds: float) -> bool:
        """Whether bytes of the peer's are unread, or have come within so many seconds."""

    @abc.abstractmethod
    def touch(self) -> None:
        """Make the next flush wait for the peer's answer, and so for all that the peer sent before it."""
