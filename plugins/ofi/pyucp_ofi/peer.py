"""Runs the session with one other interface, which carries the channels of both directions.

libfabric delivers every message, but may complete them out of order, buffers without limit, and does not say when one
has been handled. So messages are numbered, and each tells how many of the other side's have been handled. That one
count is the window, and it ends flushes. Since all channels share the numbering, nothing overtakes a last frame.
"""

from collections import deque
from typing import TYPE_CHECKING, Final

from pyucp import Canceled, ConnectionReset, ProtocolError, UcpError
from pyucp.transports import AM_ID_COUNT, ChannelOwner, DeviceKind, PeerClosed
from pyucp_ofi.channel import OfiChannel, OfiOrigin, channel_name
from pyucp_ofi.libfabric import ip_of
from pyucp_ofi.wire import HEADER, WINDOW, Address, Kind, token

if TYPE_CHECKING:
    from pyucp_ofi.interface import OfiInterface

_MOST_EARLY: Final = 1024  # So many early messages are kept, which is far more than a provider has in hand at once.


class Peer:
    """The session with one other interface. It ends for good once `error` is set."""

    def __init__(self, interface: "OfiInterface", address: Address) -> None:
        self.address = address
        self.label = f"{ip_of(address.name) or 'a process'} ({interface.device}, {address.identity.hex()})"
        self.destination: int | None = None  # This is the peer's `fi_addr_t`.
        self.connected = False  # The peer's HELLO has come.
        self.error: UcpError | None = None
        self.sent = 0
        self.confirmed = 0  # The peer has handled so many of the messages that were `sent`.
        self.handled = 0  # This side has handled so many of the peer's messages.
        self.held: deque[bytes] = deque()  # These count as sent, but libfabric has not taken them yet.
        self.refused_since: float | None = None  # libfabric has taken none of them since this time.
        self.last_alive = 0, interface.driver.now()  # This is `handled`, and the time, at the last good probe.
        self.channels: dict[int, OfiChannel] = {}
        self._interface = interface
        self._token = token(interface.key, interface.address, address.pack())
        self._channels_made = 0
        self._told = 0  # This is the last value of `handled` that went out in a header.
        self._early: dict[int, bytes] = {}  # Messages wait here for their turn, by number.
        self._origins: dict[int, OfiOrigin | None] = {}  # The key is the channel. A dropped one has None.

    # These methods send.

    def open_channel(self, owner: ChannelOwner) -> OfiChannel:
        number = self._channels_made = self._channels_made + 1
        name = channel_name(self._interface.own.identity, self.address.identity, number)
        channel = self.channels[number] = OfiChannel(self, number, name, owner)
        return channel

    def has_room(self) -> bool:
        return self.connected and self.sent - self.confirmed < WINDOW and self.error is None

    def send(self, kind: Kind, channel: int = 0, am_id: int = 0, body: bytes = b"") -> bool:
        """Number and queue a message, whether or not the window has room. Says whether libfabric has taken it."""
        if self.error is not None:
            return False
        message = HEADER.pack(self._token, self.sent, self.handled, channel, kind, am_id) + body
        self._told = self.handled
        self.sent += 1
        self.held.append(message)
        return self.push()

    def push(self) -> bool:
        """Offer the held messages to libfabric in order, and say whether it has taken them all."""
        interface, held = self._interface, self.held
        while held and self.destination is not None and interface.endpoint.send(self.destination, held[0]):
            held.popleft()
            self.refused_since = None
        if held and self.refused_since is None:
            self.refused_since = interface.driver.now()
            interface.retry(self)
        return not held

    # These methods receive.

    def receive(self, number: int, message: bytes) -> None:
        """Take a message, and handle all whose turn has come. A repeated message is ignored."""
        if number >= self.handled and self.error is None:
            self._early[number] = message
        try:
            if len(self._early) > _MOST_EARLY:
                raise ProtocolError(f"its message {self.handled} never came")
            while self.handled in self._early and not self._interface.closed:
                self._handle(self._early[self.handled])
        except ProtocolError as error:
            self.abandon(ProtocolError(f"{self.label} broke the protocol: {error}"))
        except BaseException as exception:
            self._fail_channels(ConnectionReset(f"{type(exception).__name__} struck while a message was being handled"))
            raise

    def _handle(self, message: bytes) -> None:
        """Act on the next message, acknowledge it if that is due, and tell the channels what it confirms."""
        _, _, confirmed, channel, kind, am_id = HEADER.unpack_from(message)
        if not self.confirmed <= confirmed <= self.sent or (kind == Kind.HELLO) == self.connected:
            raise ProtocolError(f"a message of kind {kind} confirms {confirmed} messages of {self.sent}")
        if kind == Kind.FRAME and am_id < AM_ID_COUNT:
            self._deliver(channel, am_id, memoryview(message)[HEADER.size :])
        elif kind == Kind.CLOSE:
            if origin := self._origins.pop(channel, None):
                self._interface.receiver.on_origin_lost(origin, Canceled(f"{self.label} has closed its endpoint"))
        elif kind == Kind.DROP:
            if channel in self.channels:
                reason = message[HEADER.size :].decode(errors="replace")
                self.channels[channel].fail(ConnectionReset(f"{self.label} has dropped the connection: {reason!r}"))
        elif kind == Kind.ABORT:
            self.lose(ConnectionReset(f"{self.label} has dropped the connection"))
        elif kind not in (Kind.HELLO, Kind.ASK, Kind.ACK, Kind.BYE):
            raise ProtocolError(f"no message has kind {kind} and id {am_id}")
        self._count_handled()
        if kind == Kind.ASK or self.handled - self._told >= WINDOW // 2:
            self.send(Kind.ACK)
        if confirmed > self.confirmed or kind == Kind.HELLO:
            self.connected, self.confirmed = True, confirmed
            for each in list(self.channels.values()):
                each.on_confirmed()
        if kind == Kind.BYE:
            self._interface.forget(self, PeerClosed(f"{self.label} has closed"))

    def _deliver(self, channel: int, am_id: int, frame: memoryview) -> None:
        """Hand a frame up. The first frame on a channel creates its origin."""
        interface = self._interface
        if channel not in self._origins:
            name = channel_name(self.address.identity, interface.own.identity, channel)
            trusted = interface.device.kind is DeviceKind.SHARED_MEMORY  # Only this user can open shm's files.
            self._origins[channel] = OfiOrigin(name, self.label, trusted=trusted)
        if (origin := self._origins[channel]) is not None:
            try:
                interface.receiver.handlers[am_id](frame, origin)
            except UcpError as error:
                self._drop(channel, error)

    def _count_handled(self) -> None:
        if self.handled in self._early:  # The message is missing if the session ended while it was handled.
            del self._early[self.handled]
            self.handled += 1

    # These methods end channels, or the session.

    def _drop(self, channel: int, error: UcpError) -> None:
        """Take no more frames from one of the peer's channels, and tell both the peer and the receiver."""
        origin, self._origins[channel] = self._origins.get(channel), None
        self.send(Kind.DROP, channel, body=str(error).encode(errors="replace")[:500])
        if origin is not None:
            self._interface.receiver.on_origin_lost(origin, error)

    def _fail_channels(self, error: UcpError) -> None:
        """End every channel, in both directions, after an exception cut the handling of a message short.

        The numbering is still sound, so the session stays up and new channels can be made.
        """
        doubtful = {number for number, origin in self._origins.items() if origin}
        if (message := self._early.get(self.handled)) is not None:
            _, _, _, channel, kind, _ = HEADER.unpack_from(message)
            if kind == Kind.FRAME:  # A message of any other kind can safely be handled twice.
                doubtful.add(channel)
                self._count_handled()
        self.connected = self.handled > 0
        for number in doubtful:
            self._drop(number, error)
        for each in list(self.channels.values()):
            each.abort(error)
        self.send(Kind.ACK)

    def abandon(self, error: UcpError) -> None:
        """Give up a peer that may be alive, and tell it so if that can be done."""
        self.send(Kind.ABORT)
        self.lose(error)  # The held messages still go out, with the ABORT last.

    def lose(self, error: UcpError) -> None:
        """End the session, and fail its origins and channels. A later call fails the channels made since."""
        self.error = self.error or error
        self._early.clear()
        while self._origins and not self._interface.closed:
            if origin := self._origins.popitem()[1]:
                self._interface.receiver.on_origin_lost(origin, self.error)
        while self.channels and not self._interface.closed:
            self.channels.popitem()[1].fail(self.error)
