"""The session with one other interface, which carries the channels of both directions.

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

_MOST_EARLY: Final = 1024  # messages kept for their turn; far more than a provider has in hand at once


class Peer:
    def __init__(self, interface: "OfiInterface", address: Address) -> None:
        self.address = address
        self.label = f"{ip_of(address.name) or 'a process'} ({interface.device}, {address.identity.hex()})"
        self.destination: int | None = None
        self.greeted = False  # its HELLO has come
        self.error: UcpError | None = None
        self.sent = 0
        self.confirmed = 0  # of those sent, how many it has handled
        self.handled = 0  # of its messages
        self.held: deque[bytes] = deque()  # sent, but not yet taken by libfabric
        self.refused_since: float | None = None
        self.last_sign = 0, interface.driver.now()  # `handled`, and when a roll call last had no doubt of it
        self.channels: dict[int, OfiChannel] = {}
        self._interface = interface
        self._token = token(interface.key, interface.address, address.pack())
        self._channels_made = 0
        self._told = 0  # the last `handled` that went out
        self._early: dict[int, bytes] = {}
        self._origins: dict[int, OfiOrigin | None] = {}  # None once dropped

    # Sending.

    def open_channel(self, owner: ChannelOwner) -> OfiChannel:
        number = self._channels_made = self._channels_made + 1
        name = channel_name(self._interface.own.identity, self.address.identity, number)
        channel = self.channels[number] = OfiChannel(self, number, name, owner)
        return channel

    def has_room(self) -> bool:
        return self.greeted and self.sent - self.confirmed < WINDOW and self.error is None

    def send(self, kind: Kind, channel: int = 0, am_id: int = 0, body: bytes = b"") -> bool:
        """Takes the message, room or not. Says whether libfabric has it already."""
        if self.error is not None:
            return False
        message = HEADER.pack(self._token, self.sent, self.handled, channel, kind, am_id) + body
        self._told = self.handled
        self.sent += 1
        self.held.append(message)
        return self.push()

    def push(self) -> bool:
        interface, held = self._interface, self.held
        while held and self.destination is not None and interface.endpoint.send(self.destination, held[0]):
            held.popleft()  # only now: after Ctrl-C a message may go twice, which its number shows, but is never lost
            self.refused_since = None
        if held and self.refused_since is None:
            self.refused_since = interface.driver.now()
            interface.retry(self)
        return not held

    # Receiving.

    def receive(self, number: int, message: bytes) -> None:
        if number >= self.handled and self.error is None:
            self._early[number] = message
        try:
            if len(self._early) > _MOST_EARLY:
                raise ProtocolError(f"its message {self.handled} never came")
            while True:
                if self.handled not in self._early or self._interface.closed:
                    break
                self._handle(self._early[self.handled])
        except ProtocolError as error:
            self.abandon(ProtocolError(f"{self.label} broke the protocol: {error}"))
        except BaseException as exception:
            self._start_afresh(ConnectionReset(f"{type(exception).__name__} struck while a message was being handled"))
            raise

    def _handle(self, message: bytes) -> None:
        _, _, confirmed, channel, kind, am_id = HEADER.unpack_from(message)
        if not self.confirmed <= confirmed <= self.sent or (kind == Kind.HELLO) == self.greeted:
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
            self.greeted, self.confirmed = True, confirmed
            for each in list(self.channels.values()):
                each.on_confirmed()
        if kind == Kind.BYE:
            self._interface.forget(self, PeerClosed(f"{self.label} has closed"))

    def _deliver(self, channel: int, am_id: int, frame: memoryview) -> None:
        interface = self._interface
        if channel not in self._origins:
            name = channel_name(self.address.identity, interface.own.identity, channel)
            trusted = interface.device.kind is DeviceKind.SHARED_MEMORY  # only this user can open shm's files
            self._origins[channel] = OfiOrigin(name, self.label, trusted=trusted)
        if (origin := self._origins[channel]) is not None:
            try:
                interface.receiver.handlers[am_id](frame, origin)
            except UcpError as error:
                self._drop(channel, error)

    def _count_handled(self) -> None:
        if self.handled in self._early:  # else the session has ended meanwhile
            del self._early[self.handled]
            self.handled += 1

    # Ending.

    def _drop(self, channel: int, error: UcpError) -> None:
        origin, self._origins[channel] = self._origins.get(channel), None
        self.send(Kind.DROP, channel, body=str(error).encode(errors="replace")[:500])
        if origin is not None:
            self._interface.receiver.on_origin_lost(origin, error)

    def _start_afresh(self, error: UcpError) -> None:
        """After Ctrl-C every channel ends, both ways. The numbering is still sound, so new ones can be made."""
        doubtful = {number for number, origin in self._origins.items() if origin}
        if (message := self._early.get(self.handled)) is not None:
            _, _, _, channel, kind, _ = HEADER.unpack_from(message)
            if kind == Kind.FRAME:  # any other kind can be handled twice
                doubtful.add(channel)
                self._count_handled()
        self.greeted = self.handled > 0
        for number in doubtful:
            self._drop(number, error)
        for each in list(self.channels.values()):
            each.abort(error)
        self.send(Kind.ACK)

    def abandon(self, error: UcpError) -> None:
        """Give up a peer that may be alive, and tell it so if that can be done."""
        self.send(Kind.ABORT)
        self.lose(error)  # what is held still goes out, and that last

    def lose(self, error: UcpError) -> None:
        """Also reports to the channels that were made since the last time."""
        self.error = self.error or error
        self._early.clear()
        while self._origins and not self._interface.closed:
            if origin := self._origins.popitem()[1]:
                self._interface.receiver.on_origin_lost(origin, self.error)
        while self.channels and not self._interface.closed:
            self.channels.popitem()[1].fail(self.error)
