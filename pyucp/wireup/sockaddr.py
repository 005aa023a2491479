"""Connects and disconnects one link that was made from a socket address: what its client and server share.

                client                              server
    session     request(id, channel) -->
                                                    <-- reply(id, channel), or reject
                notify -->
    lane                                            <-- PRE_REQUEST(its interfaces)
                REQUEST(channel) -->
                                                    <-- REPLY(channel)
                ACK -->                             libucp may have swapped its channel; the ACK takes the new one

Either side disconnects by flushing the lane and hanging up the session. It is done when the other has hung up too.
The session and the lane are in no order with each other, so the other side flushes before it gives up the lane.
"""

import abc
from collections.abc import Callable

import attrs

from pyucp.base.errors import Canceled, ConnectionReset, PeerClosed, ProtocolError, UcpError, Unreachable, interruption
from pyucp.base.status import NO_RESOURCE, OK
from pyucp.drivers.driver import Timer
from pyucp.proto.engine import Engine
from pyucp.proto.flush import Flush
from pyucp.proto.lane import Lane
from pyucp.proto.link import Link, State, Wiring
from pyucp.tracing.trace import Handshake
from pyucp.transports.base import Channel, Completion, Interface
from pyucp.transports.cm import HostPort, ReplaceableChannel, Session
from pyucp.wireup.address import ChannelAddress, DeviceEntry, WorkerAddress, transport_name
from pyucp.wireup.greeting import RESOURCE_INDEX, Greeting
from pyucp.wireup.identity import Identity, interface_entry
from pyucp.wireup.lanes import LaneChooser, Route
from pyucp.wireup.pairs import Pair, pairs
from pyucp.wireup.release import Release
from pyucp.wireup.wire import NO_CONN_SN, WIREUP, ErrorMode, Kind

_FIRST_DATA_LANE = 1  # libucp's lane 0 is the session
_LINGER = 1.0  # seconds for which the lane of a peer that has hung up may stay silent


def offered_pair(interface: Interface, address: WorkerAddress) -> Pair:
    """The peer's interface that has a channel for ours."""
    offered = [pair for pair in pairs([interface], address) if pair.entry.channels and pair.why_no_frames() is None]
    if not offered:
        theirs = ", ".join(transport_name(entry.checksum) for device in address.devices for entry in device.interfaces)
        raise Unreachable(f"it offers no lane for {interface.device}, only {theirs or 'nothing'}; see UCX_TLS")
    return min(offered, key=lambda pair: pair.entry.channels[0].lane)


@attrs.define(eq=False)
class _Step:
    """Takes its turn among a link's sends."""

    advance: Callable[[], bool]

    def abort(self, error: UcpError) -> None:
        pass


class SockaddrWiring(Wiring):
    """It owns the session and the lane's channel."""

    _session: Session
    _interface: Interface
    _route: Route

    def __init__(self, engine: Engine, identity: Identity, peer: str, error_mode: ErrorMode) -> None:
        self.link: Link = engine.new_link(peer)
        self.link.set_wiring(self)
        self.release: Release | None = None
        self.error_mode = error_mode
        self._identity = identity
        self._channel: Channel | None = None
        self._lane: Lane | None = None
        self._lane_number = _FIRST_DATA_LANE
        self._peer_device = b""
        self._expected: Kind | None = None
        self._unsent: tuple[bytes, Completion] | None = None  # the sides take turns, so there is never a second
        self._on_disconnected: Completion | None = None
        self._hung_up = False
        self._linger: Timer | None = None

    @property
    def local_address(self) -> HostPort | None:
        return self._session.local_address

    @property
    def peer_address(self) -> HostPort | None:
        return self._session.peer_address

    def why_blocked(self) -> str | None:
        if self._on_disconnected is not None:
            return "waiting for the peer to disconnect too, which it does only while its worker makes progress"
        if self._channel is not None and self._lane is not None and not self._channel.connected:
            return (
                "waiting for the peer to dial this worker's data port, which it does only while its worker makes"
                " progress; no firewall or NAT may stand in the way"
            )
        return None

    # The handshake.

    def on_wireup(self, kind: Kind, source_id: int, address: WorkerAddress) -> None:
        if kind is not self._expected or source_id != self.link.remote_id:
            raise ProtocolError(f"a wireup {kind.name} came out of turn")
        self._expected = None
        self._on_expected(kind, address)

    @abc.abstractmethod
    def _on_expected(self, kind: Kind, address: WorkerAddress) -> None: ...

    def _create_channel(self) -> None:
        self._interface, self._peer_device = self._session.route()
        self._channel = self._interface.create_channel(self)

    def _greet(self, step: str, version: int, client_id: int | None = None) -> None:
        settings = self.link.engine.settings
        address = WorkerAddress(version=settings.address_version, client_id=client_id, devices=(self._own_device(b""),))
        self._trace(step, sent=True)
        self._session.send(
            Greeting(self.link.id, self.error_mode, address, version, settings.cm_use_all_devices).pack()
        )

    def _pair(self, pair: Pair, greeting: Greeting) -> None:
        assert self._channel is not None
        self._channel.connect_to(self._peer_device, pair.entry.channels[0].address)
        self._route = LaneChooser(self._identity, self.link.engine.settings, greeting.address, self.error_mode).only(
            pair
        )
        self._lane = self.link.make_lane(self._route.lanes[0].config, self._channel, self._interface)
        self.link.learn_remote_id(greeting.link_id)

    def _renew(self) -> None:
        if isinstance(self._channel, ReplaceableChannel):
            self._channel.renew()

    def _follow(self, pair: Pair) -> None:
        if isinstance(self._channel, ReplaceableChannel):
            self._channel.follow(pair.device.address, pair.entry.channels[0].address)

    def _open(self) -> None:
        assert self._lane is not None
        if self.link.state is State.WIRING:
            self.link.open([self._lane], self._route.locality, self._route.peer)

    def _own_device(self, device_address: bytes) -> DeviceEntry:
        """The same in the greeting and in wireup, or libucp would replace the lane for no gain."""
        assert self._channel is not None
        channel = ChannelAddress(self._lane_number, self._channel.address)
        return DeviceEntry(
            md_index=self._identity.md_index(self._interface),
            address=device_address,
            interfaces=(interface_entry(self._interface, RESOURCE_INDEX, channel),),
        )

    def _send(self, kind: Kind, then: Completion) -> None:
        link, address = self.link, self._identity.address(())
        if kind is not Kind.ACK:
            address = attrs.evolve(address, devices=(self._own_device(self._interface.device_address),))
        header = WIREUP.pack(kind, self.error_mode, NO_CONN_SN, link.id, link.remote_id)
        self._unsent = header + address.pack(in_wireup=True), then
        self.on_room()

    def on_room(self) -> None:
        if self._unsent is not None and self._lane is not None:
            frame, then = self._unsent
            try:
                if self._lane.channel.am_send(WIREUP.am_id, frame, b"", None) is NO_RESOURCE:
                    return
                self._unsent = None
                then()
            except BaseException as exception:  # Ctrl-C, and the handshake has lost its place
                self.fail(interruption(exception))
                raise
        self.link.on_room()

    # For the link.

    def request_remote_id(self) -> None:
        """It comes in the greeting."""

    def disconnect(self, completion: Completion) -> None:
        self._on_disconnected = completion
        if self._lane is None:  # the server has not answered, and perhaps never will
            self._disconnected()
        else:
            # The user's sends are confirmed. The peer is still owed our answers to its own.
            self._flush(self._hang_up, when_open=True)

    def abandon(self, error: UcpError) -> None:
        self.link.close(error)

    def on_end(self) -> tuple[int, bytes] | None:
        self._unsent = self._expected = None
        if self._linger is not None:
            self._linger.cancel()
        self._session.close()
        if self._channel is not None and not self.link.lanes:
            self._channel.close()
        return None

    # The end.

    def on_session_end(self, error: UcpError) -> None:
        if isinstance(error, ConnectionReset):
            self._trace("disconnect", sent=False)
        hung_up_on_us = isinstance(error, ConnectionReset) and not error._interrupted
        if self._hung_up or not hung_up_on_us or not (self._channel and self._channel.connected):
            self.fail(error)
            return
        # A peer that closes in good order answers the flush. One that has died ends the lane, after its last data.
        self._start_lingering(error)
        if isinstance(self._channel, ReplaceableChannel):
            self._channel.touch()
        self._flush(lambda: self.fail(PeerClosed("it closed its endpoint")), when_open=False)

    def fail(self, error: UcpError) -> None:
        if self._on_disconnected is not None:
            self._disconnected()
            return
        explained = type(error)(self._explain(error), error.status)
        explained.__cause__ = error.__cause__
        self.link.fail(explained)

    def _explain(self, error: UcpError) -> str:
        hint = self.link.why_dropped() if isinstance(error, ConnectionReset) else ""
        return f"the connection with {self.link.peer} has ended: {error}{hint}"

    def _flush(self, then: Completion, when_open: bool) -> None:
        def advance() -> bool:
            assert self._channel is not None
            if when_open and self.link.state is not State.OPEN:
                return False
            status = self._channel.flush(then)
            if status is OK:
                then()
            return status is not NO_RESOURCE

        self.link.enqueue(_Step(advance))

    def _hang_up(self) -> None:
        self._hung_up = True
        self._trace("disconnect", sent=True)
        self._session.hang_up()
        if self._linger is not None:  # the peer was first
            self._disconnected()

    def _start_lingering(self, error: UcpError) -> None:
        driver = self.link.engine.driver
        self._linger = driver.call_at(driver.now() + _LINGER, lambda: self._stop_lingering(error))

    def _stop_lingering(self, error: UcpError) -> None:
        link = self.link
        if isinstance(self._channel, ReplaceableChannel) and self._channel.is_receiving(_LINGER):
            self._start_lingering(error)  # the peer's last frames are still coming, or our own user has been busy
            return
        # A user who waits for a flush wants the peer's answer, however late.
        if link.state is not State.OPEN or not any(isinstance(operation, Flush) for operation in link.operations):
            self.fail(error)

    def _disconnected(self) -> None:
        assert self._on_disconnected is not None
        self._on_disconnected()
        self.link.close(Canceled(f"the endpoint to {self.link.peer} was closed"))

    def _trace(self, step: str, *, sent: bool) -> None:
        trace = self.link.engine.trace
        if trace is not None:
            trace.emit(Handshake, self.link.id, self.link.peer, step, sent)
