"""Implements a channel, and the origin that it is at the other end. Each is a number within a `Peer`'s session."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from pyucp import Status, UcpError
from pyucp.transports import Channel, ChannelOwner
from pyucp_ofi.wire import Kind

if TYPE_CHECKING:
    from pyucp_ofi.peer import Peer

Completion = Callable[[], object]


def channel_name(sender: bytes, receiver: bytes, number: int) -> str:
    return f"ofi {sender.hex()}>{receiver.hex()}#{number}"


class OfiOrigin:
    """The receiving end of one of a peer's channels."""

    def __init__(self, name: str, peer: str, *, trusted: bool) -> None:
        self.name = name
        self.peer = peer
        self.trusted = trusted


class OfiChannel(Channel):
    """Sends frames through its peer's session, whose window all channels to that peer share."""

    def __init__(self, peer: "Peer", number: int, name: str, owner: ChannelOwner) -> None:
        self.name = name
        self.connected = peer.connected
        self._peer = peer
        self._number = number
        self._owner: ChannelOwner | None = owner
        self._refusing = not self.connected
        # Each waits until the peer has handled so many messages.
        self._waiting: deque[tuple[int, Completion]] = deque()

    def am_send(self, am_id: int, header: bytes, payload: bytes | memoryview, completion: Completion | None) -> Status:
        """Copy a frame into the session. If libfabric cannot take it yet, its completion waits for the peer."""
        if self._refusing or not self._peer.has_room():
            self._refusing = True
            return Status.NO_RESOURCE
        if self._peer.send(Kind.FRAME, self._number, am_id, header + payload):
            return Status.OK
        return Status.INPROGRESS if completion is None else self.flush(completion)

    def flush(self, completion: Completion) -> Status:
        """Ask the peer for an ACK, and complete once it has handled everything up to that request."""
        if self._refusing:
            return Status.NO_RESOURCE
        self._peer.send(Kind.ASK)
        self._waiting.append((self._peer.sent, completion))
        return Status.INPROGRESS

    def close(self, farewell: tuple[int, bytes] | None = None) -> None:
        """Send the farewell and then CLOSE, whether or not the window has room."""
        if self._end() is not None and self.connected:
            if farewell is not None:
                self._peer.send(Kind.FRAME, self._number, *farewell)
            self._peer.send(Kind.CLOSE, self._number)

    def on_confirmed(self) -> None:
        """Run the completions that the peer has confirmed, and report room. Any call up may close this channel."""
        while self._waiting and self._waiting[0][0] <= self._peer.confirmed:
            self._waiting.popleft()[1]()
        if self._refusing and self._owner is not None and self._peer.has_room():
            self.connected, self._refusing = True, False
            self._owner.on_room()

    def fail(self, error: UcpError) -> None:
        if (owner := self._end()) is not None:
            owner.fail(error)

    def abort(self, error: UcpError) -> None:
        """Fail with the session still up, so that the owner's farewell reaches the peer."""
        if self._owner is not None:
            self._owner.fail(error)
        self.close()

    def _end(self) -> ChannelOwner | None:
        """Leave the session, and give the owner if the channel still had one."""
        owner, self._owner, self._refusing = self._owner, None, True
        self._waiting.clear()
        self._peer.channels.pop(self._number, None)
        return owner
