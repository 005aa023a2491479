"""Runs one libfabric device for one worker: its progress, its sleep, and the peers that it knows."""

import functools
import hashlib
import hmac
import re
import time
from typing import Final

from pyucp import ConnectionReset, ProtocolError, UcpError, Unreachable
from pyucp.transports import Capability, Channel, ChannelOwner, Device, DeviceKind, Driver, Interface, Receiver, Timer
from pyucp_ofi.endpoint import Endpoint
from pyucp_ofi.libfabric import Offer, ip_of
from pyucp_ofi.peer import Peer
from pyucp_ofi.presence import Presence, is_present, this_place
from pyucp_ofi.wire import HEADER, Address, Kind, key_check, token

# These times are in seconds.
PEER_TIMEOUT = 60.0  # A peer on another machine is lost once nothing has got through to it for this long.
_CHECK_INTERVAL: Final = 0.5  # The peers are checked for life at this interval.
_GRACE: Final = 0.1  # The last messages of a peer that has gone get this long to arrive.
_SHORTEST_SLEEP: Final = 0.001
_LONGEST_SLEEP: Final = 0.02
_LINGER: Final = 0.05  # A closing interface gives its own last messages this long to leave.

_SHM_NAME: Final = re.compile(rb"fi_shm://[0-9:]+\0+")


def describe(transport: str, offer: Offer) -> Device:
    """Make the `Device` for an offer. Its rough costs rank it behind pyucp's own, which call into C less often."""
    return Device(
        transport=transport,
        name=offer.device,
        kind=DeviceKind.SHARED_MEMORY if offer.is_shared_memory else DeviceKind.NETWORK,
        capabilities=Capability.ACTIVE_MESSAGES | Capability.CONNECT_TO_IFACE | Capability.EVENT_RECV,
        max_short=offer.message_size - HEADER.size,
        max_bcopy=offer.message_size - HEADER.size,
        overhead=10e-6 if offer.is_shared_memory else 20e-6,
        unexpected_copies=1,
        latency=50e-6 if offer.exposed else 5e-6,
        bandwidth=300e6,
        exposed=offer.exposed,
    )


class OfiInterface(Interface):
    """One libfabric endpoint, opened for one worker, with a `Peer` for each interface that it talks to."""

    def __init__(self, device: Device, offer: Offer, driver: Driver, receiver: Receiver, key: bytes | None) -> None:
        self.device = device
        self.driver = driver
        self.receiver = receiver
        self.key = key or b""
        self.closed = False
        self.endpoint = Endpoint(offer)
        identity = driver.random.randbytes(8)
        protocol = hashlib.sha256(f"{offer.layers} {offer.info.ep_attr[0].protocol}".encode()).digest()[:4]
        self.own = Address(this_place(), identity, protocol, key_check(self.key, identity), self.endpoint.name)
        self.device_address = b""
        self.address = self.own.pack()
        self._retries_for_ever = offer.retries_for_ever
        self._presence = Presence(identity)
        self._peers: dict[bytes, Peer] = {}  # The key is the token that starts the peer's messages.
        self._stalled: dict[Peer, None] = {}  # These peers have messages that libfabric has not taken yet.
        self._last_work = driver.now()
        self._wake_timer: Timer | None = None
        self._wake_time = 0.0
        self._check_timer: Timer | None = None
        self._remove_poller = driver.add_poller(self._poll, self._arm)
        if self.endpoint.fd is not None:
            driver.watch(self.endpoint.fd, self._on_readable)

    # These methods keep track of peers.

    def why_unreachable(self, device_address: bytes, interface_address: bytes) -> str | None:
        """Check that the peer has the same provider and key, and an address that this endpoint can reach."""
        try:
            address = Address.parse(interface_address)
        except ProtocolError as error:
            return str(error)
        if address.protocol != self.own.protocol:
            return "it uses another provider or protocol of libfabric"
        if address.key_check != key_check(self.key, address.identity):
            return "its PYUCP_KEY is not this side's"
        ours, theirs = ip_of(self.own.name), ip_of(address.name)
        if address.place != self.own.place and (not self.device.exposed or (theirs and theirs.is_loopback)):
            return "it is on another machine, or in another network namespace"
        # libfabric is given no length with a name, so it must be one that it will not read beyond.
        if self.device.kind is DeviceKind.SHARED_MEMORY:
            return None if _SHM_NAME.fullmatch(address.name) else "its address is malformed"
        if len(address.name) != len(self.own.name) or type(ours) is not type(theirs):
            return "its address is of another family"
        if ours and theirs and ours.is_loopback != theirs.is_loopback:
            return "only one of the two is a loopback device"
        return None

    def connect(self, device_address: bytes, interface_address: bytes, owner: ChannelOwner) -> Channel:
        """Open a channel in the session with that peer. It can send once the peer's HELLO has come."""
        peer = self._find_or_add_peer(interface_address)
        if peer.error is not None:
            self.driver.call_soon(functools.partial(peer.lose, peer.error))
        return peer.open_channel(owner)

    def _find_or_add_peer(self, packed: bytes) -> Peer:
        """Give the session with the interface at that address. A new one sends its HELLO, or has `error` set."""
        expected = token(self.key, packed, self.address)
        if expected in self._peers:
            return self._peers[expected]
        peer = Peer(self, Address.parse(packed))
        try:
            if self._has_gone(peer):
                raise UcpError("it has closed, or its process has ended")
            peer.destination = self.endpoint.insert(peer.address.name)
        except UcpError as error:
            peer.error = Unreachable(f"{peer.label} cannot be reached: {error}")
            return peer
        self._peers[expected] = peer
        peer.send(Kind.HELLO, body=self.address)
        if self._check_timer is None:
            self._check_timer = self.driver.call_at(self.driver.now() + _CHECK_INTERVAL, self._check_peers)
        return peer

    def forget(self, peer: Peer, error: UcpError) -> None:
        """End the session with a peer that will never send again."""
        self._peers.pop(token(self.key, peer.address.pack(), self.address), None)
        peer.held.clear()
        peer.lose(error)

    def _has_gone(self, peer: Peer) -> bool:
        return peer.address.place == self.own.place and not is_present(peer.address.identity)

    def _check_peers(self) -> None:
        """Look for peers that have died, since libfabric does not report them."""
        now = self.driver.now()
        self._check_timer = self.driver.call_at(now + _CHECK_INTERVAL, self._check_peers) if self._peers else None
        for peer in list(self._peers.values()):
            if self._has_gone(peer):
                self._lose_soon(peer, "its process has ended")
            elif peer.address.place != self.own.place and peer.error is None:
                self._probe(peer, now)
            elif peer.error is not None and now - (peer.refused_since or now) > PEER_TIMEOUT:
                peer.held.clear()  # The ABORT for this peer will never get through.

    def _probe(self, peer: Peer, now: float) -> None:
        """Check a peer on another machine, by sending to it and timing how long nothing gets through."""
        unfinished = peer.destination in self.endpoint.sending.values()
        if not (unfinished and self._retries_for_ever and peer.last_alive[0] == peer.handled):
            peer.last_alive = peer.handled, now
        if now - min(peer.last_alive[1], peer.refused_since or now) > PEER_TIMEOUT:
            self._lose_soon(peer, f"libfabric has got nothing through to it in {PEER_TIMEOUT:g} s")
        elif peer.connected and not (peer.held or unfinished):
            peer.send(Kind.ACK)

    def _lose_soon(self, peer: Peer, reason: str) -> None:
        """Report a peer as lost once its last messages, among which may be a BYE, have stopped coming."""
        handled = peer.handled

        def lose() -> None:
            self._poll()
            error = (ConnectionReset if peer.connected else Unreachable)(f"{peer.label} is lost: {reason}")
            if not self._has_gone(peer):
                peer.abandon(error)
            elif peer.handled == handled:  # If more has come, the next `_check_peers` tries again.
                self.forget(peer, error)

        self.driver.call_at(self.driver.now() + _GRACE, lose)

    # These methods make progress, sleep and close.

    def retry(self, peer: Peer) -> None:
        """Offer the peer's held messages to libfabric in every poll, until it has taken them."""
        self._stalled[peer] = None
        self.driver.call_soon(self._poll)  # A driver that is asleep must arm again, to set the timer.

    def _on_readable(self) -> None:
        if not self._poll():
            self.endpoint.may_sleep()  # The descriptor stays ready until this call.

    def _poll(self) -> int:
        """Handle the messages and failed sends that libfabric has completed, and retry held messages."""
        endpoint = self.endpoint
        count = endpoint.progress()
        for _ in range(len(endpoint.inbox)):
            if self.closed:
                return count
            count += 1
            self._receive(endpoint.inbox[0])
            endpoint.inbox.popleft()  # A message whose handling raises stays queued. Its number exposes a repeat.
        while endpoint.failures:
            destination, reason = endpoint.failures.popleft()
            for peer in self._peers.values():
                if peer.destination == destination:
                    self._lose_soon(peer, reason)
        if self._stalled:
            for peer in list(self._stalled):
                if peer.push():
                    del self._stalled[peer]
        if count:
            self._last_work = self.driver.now()
        return count

    def _receive(self, message: bytes) -> None:
        """Pass a message to its session. An unknown sender's is dropped, unless it is a HELLO with our key."""
        if len(message) < HEADER.size:
            return
        sender, number, _, _, kind, _ = HEADER.unpack_from(message)
        if (peer := self._peers.get(sender)) is None:
            packed = message[HEADER.size :]
            if kind != Kind.HELLO or len(packed) > 255 or self.why_unreachable(b"", packed) is not None:
                return
            if not hmac.compare_digest(sender, token(self.key, packed, self.address)):
                return
            peer = self._find_or_add_peer(packed)
        peer.receive(number, message)

    def _arm(self) -> bool:
        """Prepare to sleep. If no descriptor will show the next work, set a timer that grows with the idle time."""
        endpoint = self.endpoint
        if endpoint.inbox or endpoint.failures or (endpoint.fd is not None and not endpoint.may_sleep()):
            return False
        if endpoint.fd is None or endpoint.sending or self._stalled:
            now = self.driver.now()
            end = now + min(max((now - self._last_work) / 8, _SHORTEST_SLEEP), _LONGEST_SLEEP)
            if self._wake_timer is None or end < self._wake_time:
                if self._wake_timer is not None:
                    self._wake_timer.cancel()
                self._wake_timer, self._wake_time = self.driver.call_at(end, self._on_wake), end
        return True

    def _on_wake(self) -> None:
        self._wake_timer = None

    def close(self) -> None:
        """Stop polling, tell the peers, and release the endpoint."""
        if self.closed:
            return
        self.closed = True
        self._remove_poller()
        if self.endpoint.fd is not None:
            self.driver.watch(self.endpoint.fd, None)
        for timer in self._wake_timer, self._check_timer:
            if timer is not None:
                timer.cancel()
        try:
            self._send_bye([peer for peer in self._peers.values() if not self._has_gone(peer)])
        finally:
            self._peers.clear()
            self._stalled.clear()
            self.endpoint.close()
            self._presence.close()

    def _send_bye(self, peers: list[Peer]) -> None:
        """Tell the peers that this interface is closing, and wait up to `_LINGER` for that to leave."""
        peers = [peer for peer in peers if peer.connected and peer.error is None]
        for peer in peers:
            peer.send(Kind.BYE)
        destinations, deadline = {peer.destination for peer in peers}, time.monotonic() + _LINGER
        while time.monotonic() < deadline:
            self.endpoint.progress()
            held = [peer for peer in peers if not peer.push()]
            if not held and destinations.isdisjoint(self.endpoint.sending.values()):
                return
            time.sleep(_SHORTEST_SLEEP)
