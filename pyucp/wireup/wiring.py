"""Connects one link that was made from a worker address.

A lane that connects to an interface works at once, and wireup is lazy: it happens only when a protocol needs
an answer, and so the peer's id for the link.

    REQUEST(our id, our interfaces) -->        <-- REPLY(its id)

Lanes that connect channel to channel need wireup first, over an auxiliary lane. One that the peer has no channel
for is dropped; if that is the `am` lane, the auxiliary one takes its place.

    REQUEST(our id, our channels) -->          <-- REPLY(its id, its channels)       ACK, on the `am` lane -->

When two REQUESTs cross, only the worker with the larger uuid replies.

libucp drops its end of a link in silence. So in error mode peer we ask now and then, by EP_CHECK, which it answers
with EP_REMOVED if the end has gone.

A peer that knows our id may go on sending with it, so a link outlives the user's endpoint. `release.py` ends it.
"""

import contextlib
import enum
from collections.abc import Callable
from typing import Final

import attrs

from pyucp.base.errors import Canceled, ProtocolError, UcpError, Unreachable
from pyucp.base.states import Transitions
from pyucp.proto.lane import Lane, PeerKind
from pyucp.proto.link import Link, Wiring
from pyucp.proto.link import State as LinkState
from pyucp.transports.base import Completion, DroppableOrigin, Interface, Origin
from pyucp.wireup.address import ChannelAddress, WorkerAddress
from pyucp.wireup.identity import Identity, peer_name
from pyucp.wireup.keepalive import Keepalive, needs_keepalive
from pyucp.wireup.lanes import Route
from pyucp.wireup.owners import AuxiliaryLane, SecondaryLaneOwner, connect_lane
from pyucp.wireup.pairs import pairs
from pyucp.wireup.release import Release
from pyucp.wireup.wire import CONN_SN_COUNT, NO_CONN_SN, WIREUP, ErrorMode, Kind


class State(enum.Enum):
    """How far the exchange of wireup messages has come. The link's own state says whether its lanes can be used."""

    IDLE = enum.auto()  # No REQUEST has been sent or received.
    AWAITING_REPLY = enum.auto()  # We have sent a REQUEST.
    AWAITING_ACK = enum.auto()  # We have replied with our channels, to which the peer has yet to connect its own.
    CROSSED_AWAITING_REPLY = enum.auto()  # Both sides have sent a REQUEST, and the peer has the larger uuid.
    CROSSED_AWAITING_ACK = enum.auto()  # Both sides have sent a REQUEST, and we have replied with our channels.
    ANSWERED = enum.auto()  # Wireup is complete, and we never sent a REQUEST.
    CONNECTED = enum.auto()  # Wireup is complete, and we did send a REQUEST.


class Event(enum.Enum):
    SEND_REQUEST = enum.auto()
    REQUEST = enum.auto()  # A REQUEST has come, and our REPLY completes wireup.
    REQUEST_WITH_CHANNELS = enum.auto()  # A REQUEST has come with channels that pair with ours, so an ACK must follow.
    REQUEST_IGNORED = enum.auto()  # A REQUEST has crossed ours, and it is the peer that must reply.
    REPLY = enum.auto()
    ACK = enum.auto()


TRANSITIONS: Final = Transitions(
    "wireup by worker address",
    {
        (State.IDLE, Event.SEND_REQUEST): State.AWAITING_REPLY,
        (State.IDLE, Event.REQUEST): State.ANSWERED,
        (State.IDLE, Event.REQUEST_WITH_CHANNELS): State.AWAITING_ACK,
        (State.AWAITING_REPLY, Event.REPLY): State.CONNECTED,
        (State.AWAITING_ACK, Event.ACK): State.ANSWERED,
        # Two REQUESTs cross.
        (State.AWAITING_REPLY, Event.REQUEST): State.CONNECTED,
        (State.AWAITING_REPLY, Event.REQUEST_WITH_CHANNELS): State.CROSSED_AWAITING_ACK,
        (State.AWAITING_REPLY, Event.REQUEST_IGNORED): State.CROSSED_AWAITING_REPLY,
        (State.CROSSED_AWAITING_REPLY, Event.REPLY): State.CONNECTED,
        (State.CROSSED_AWAITING_ACK, Event.ACK): State.CONNECTED,
        # The peer replies although the REQUESTs crossed. It does so if the link that sent its REQUEST has ended.
        (State.CROSSED_AWAITING_ACK, Event.REPLY): State.CONNECTED,
        (State.CONNECTED, Event.REPLY): State.CONNECTED,
        # A further REQUEST is treated as the first was.
        (State.AWAITING_ACK, Event.REQUEST_WITH_CHANNELS): State.AWAITING_ACK,
        (State.CROSSED_AWAITING_ACK, Event.REQUEST_WITH_CHANNELS): State.CROSSED_AWAITING_ACK,
        (State.CROSSED_AWAITING_REPLY, Event.REQUEST_IGNORED): State.CROSSED_AWAITING_REPLY,
        (State.ANSWERED, Event.REQUEST): State.ANSWERED,
        (State.CONNECTED, Event.REQUEST): State.CONNECTED,
    },
)
_REPLY_IS_DUE: Final = (State.AWAITING_REPLY, State.CROSSED_AWAITING_REPLY)
_NEVER_REQUESTED: Final = (State.IDLE, State.AWAITING_ACK, State.ANSWERED)


class AddressWiring(Wiring):
    def __init__(
        self,
        identity: Identity,
        link: Link,
        route: Route,
        peer_uuid: int,
        number: int | None,
        error_mode: ErrorMode,
        on_end: Callable[["AddressWiring"], object],
    ) -> None:
        self.link = link
        self.state = State.IDLE
        self.peer_uuid = peer_uuid
        self.number = number  # see `numbering.py`. None for a link that pairs with no endpoint
        self.error_mode = error_mode
        self.claimable = True  # the user has yet to make the endpoint with this number
        self.release = Release(link, self)
        self._identity = identity
        self._route = route
        self._on_end = on_end
        self._crossed_id = 0  # of a peer whose REQUEST has given way to ours, and which now waits for that
        self._lanes: dict[int, Lane] = {}  # by their numbers in the route
        self._paired: dict[int, int] = {}  # for each lane that has been paired, the requester's number for it
        self._auxiliary: AuxiliaryLane | None = None
        self._keepalive: Keepalive | None = None
        self._origin: Origin | None = None
        link.set_wiring(self)
        with contextlib.ExitStack() as undo:
            undo.callback(link.close, Canceled(f"a lane to {link.peer} could not be connected"))
            self._connect_lanes()
            undo.pop_all()
        if route.auxiliary is None:
            self._open()

    @property
    def passed_over(self) -> tuple[str, ...]:
        return self._route.passed_over

    def _move(self, event: Event) -> None:
        self.state = TRANSITIONS.after(self.state, event)

    def _connect_lanes(self) -> None:
        link, route = self.link, self._route
        if route.auxiliary is not None:
            self._auxiliary = AuxiliaryLane(link, route.auxiliary, self.peer_uuid)
        for number, choice in enumerate(route.lanes):
            if choice is not route.auxiliary:
                self._lanes[number] = connect_lane(
                    link, choice, self.peer_uuid, SecondaryLaneOwner(link) if number else link
                )

    def _open(self) -> None:
        for number in list(self._lanes):
            if not self._route.lanes[number].pair.to_interface and number not in self._paired:
                self._lanes.pop(number).channel.close()
        lanes = list(self._lanes.values())
        if 0 not in self._lanes:
            assert self._auxiliary is not None
            lanes.insert(0, self._auxiliary.lane)
        self.link.open(lanes, self._route.locality, self._route.peer)

    # For the link.

    @property
    def awaits_answer(self) -> bool:
        link = self.link
        about_to_ask = not link.remote_id and bool(link.pending) and not link.am.connected
        return self._origin is None and (link.state is LinkState.WIRING or self.state in _REPLY_IS_DUE or about_to_ask)

    def request_remote_id(self) -> None:
        if self.state is State.IDLE:
            self._move(Event.SEND_REQUEST)
            self._send(Kind.REQUEST, self._own_address())

    def disconnect(self, completion: Completion) -> None:
        completion()
        self.release.when_unused()

    def abandon(self, error: UcpError) -> None:
        self.link.sends.confirm(self.link.sends.posted)
        if self.link.operations or self.link.state is LinkState.WIRING:
            self.link.close(error)
        else:
            self.release.when_unused()

    def on_end(self) -> tuple[int, bytes] | None:
        link = self.link
        self._on_end(self)
        if self._keepalive is not None:
            self._keepalive.stop()
        if self._origin is not None:
            link.engine.undepend(self, self._origin)
            self._hang_up_if_unanswered(self._origin)
        farewell = None
        link.note_remote_id(link.remote_id or self._crossed_id)
        if link.remote_id & 1 and link.remote_id != link.id:
            # libucp says this only when a keepalive asks. Said now, it ends the peer's half-done transfers at once.
            # An even id is a pointer of libucp's, which may have been freed by now.
            farewell = WIREUP.am_id, self._message(Kind.EP_REMOVED, self._identity.address(()))
        if not link.lanes:
            for lane in self._lanes.values():
                lane.channel.close()
        if self._auxiliary is not None and self._auxiliary.lane not in link.lanes:
            self._auxiliary.lane.channel.close(None if link.lanes else farewell)
        return farewell

    def _hang_up_if_unanswered(self, origin: Origin) -> None:
        """The peer waits for wireup, and has sent nothing since. With our lane gone, only this can tell it."""
        link = self.link
        unsent = {WIREUP.parse(frame)[0] for am_id, frame in link.control if am_id == WIREUP.am_id}
        if (
            link.state is LinkState.FAILED
            and unsent & {Kind.REQUEST, Kind.REPLY}
            and isinstance(origin, DroppableOrigin)
        ):
            assert link.error is not None
            origin.abandon(link.error)

    # For the release.

    @property
    def is_known_to_peer(self) -> bool:
        return self.state is not State.IDLE or self.link.remote_id not in (0, self.link.id)

    def say_unused(self, numbers: int) -> None:
        self.link.send_control(WIREUP.am_id, self._message(Kind.EP_UNUSED, self._identity.address(()), numbers))

    def end_unused(self) -> None:
        link = self.link
        link.close(error := Canceled(f"the endpoint to {link.peer} was closed"))
        link.on_endpoint_closed(error)

    # From the peer.

    def depend_on(self, origin: Origin) -> None:
        """The peer may answer on another connection than the one we send on, and that one can be lost alone."""
        lasts = self._auxiliary is None or self._route.peer is PeerKind.PYUCP  # libucp drops its auxiliary lane
        if self._origin is None and lasts and self.link.error is None:
            self.link.engine.depend(self, origin)
            self._origin = origin

    def abort(self, error: UcpError) -> None:
        if self._auxiliary is None or self.link.state is LinkState.WIRING:
            self.link.fail(error)

    def on_request(self, source_id: int, error_mode: ErrorMode, address: WorkerAddress) -> None:
        link = self.link
        if self.state in _NEVER_REQUESTED:
            self.error_mode = error_mode  # libucp fails if the two differ, and to us it makes no difference
        elif self.state in _REPLY_IS_DUE and self.peer_uuid > link.engine.uuid:
            self._move(Event.REQUEST_IGNORED)
            self._crossed_id = source_id
            return
        link.note_remote_id(source_id)
        if link.state is LinkState.WIRING and self._pair_channels(address, is_reply=False):
            self._move(Event.REQUEST_WITH_CHANNELS)
            self._send(Kind.REPLY, self._own_address())
        else:
            self._move(Event.REQUEST)
            self._send(Kind.REPLY, self._identity.address(()))
            if link.state is LinkState.WIRING:
                self._open()
        self._on_ids_exchanged(source_id)

    def on_reply(self, source_id: int, address: WorkerAddress, wants_ack: bool) -> None:
        link = self.link
        if not TRANSITIONS.allows(self.state, Event.REPLY):
            raise ProtocolError("a wireup REPLY came, but no REQUEST was sent")
        if address.uuid != self.peer_uuid:
            link.fail(Unreachable(f"the address of {link.peer} now leads to another worker, {peer_name(address)}"))
            return
        self._move(Event.REPLY)
        link.note_remote_id(source_id)
        paired = link.state is LinkState.WIRING and self._pair_channels(address, is_reply=True)
        if paired or wants_ack:
            link.send_control(WIREUP.am_id, self._message(Kind.ACK, self._identity.address(())))
        if link.state is LinkState.WIRING:
            self._open()
        self._on_ids_exchanged(source_id)

    def on_ack(self) -> None:
        if self.link.state is LinkState.WIRING:
            if not TRANSITIONS.allows(self.state, Event.ACK):
                raise ProtocolError("a wireup ACK came before its REQUEST")
            self._move(Event.ACK)
            self._open()

    def _on_ids_exchanged(self, remote_id: int) -> None:
        """Start all that needs the peer's id: keepalive, the operations that expect an answer, and the release."""
        link, device = self.link, self._route.lanes[0].config.device
        needed = link.error is None and needs_keepalive(device, self.error_mode, link.engine.settings)
        if needed and self._keepalive is None:
            self._keepalive = Keepalive(link, self._send_check)
        link.learn_remote_id(remote_id)
        self.release.check()

    def _pair_channels(self, address: WorkerAddress, is_reply: bool) -> bool:
        """Whether the peer has a channel for any of ours. A REPLY echoes our numbers for the lanes."""
        for number, lane in self._lanes.items():
            if number in self._paired or self._route.lanes[number].pair.to_interface:
                continue
            offers = (
                (pair, theirs)
                for pair in pairs([lane.interface], address)
                for theirs in pair.entry.channels
                if (theirs.lane == number if is_reply else theirs.lane not in self._paired.values())
                and pair.why_unreachable() is None
            )
            if (offer := next(offers, None)) is not None:
                pair, theirs = offer
                self._paired[number] = theirs.lane
                lane.channel.connect_to(pair.device.address, theirs.address)
        return bool(self._paired)

    # To the peer.

    def _send_check(self) -> None:
        self._send(Kind.EP_CHECK, self._identity.address([self._route.lanes[0].pair.interface]))

    def _own_address(self) -> WorkerAddress:
        route = self._route
        channels = {
            lane.interface: ChannelAddress(self._paired.get(number, number), lane.channel.address)
            for number, lane in self._lanes.items()
            if not route.lanes[number].pair.to_interface and (number in self._paired or not self._paired)
        }
        if route.peer is not PeerKind.PYUCP:
            # libucp selects again from this address, and may abort unless it gets what it got from the published one.
            lenient = self.error_mode is ErrorMode.NONE
            offered = (each for each in self._identity.interfaces if lenient or each.device.peer_failure)
            return self._identity.address(offered, channels)
        carrier = route.auxiliary or route.lanes[0]
        interfaces: list[Interface] = list(dict.fromkeys(each.pair.interface for each in (carrier, *route.lanes)))
        while True:  # the last lanes are left out if one frame cannot name them all
            address = self._identity.address(interfaces, channels)
            if len(interfaces) == 1 or len(self._message(Kind.REQUEST, address)) <= carrier.config.max_bcopy:
                return address
            interfaces.pop()

    def _message(self, kind: Kind, address: WorkerAddress, conn_sn: int | None = None) -> bytes:
        link, number = self.link, NO_CONN_SN if self.number is None else self.number
        if kind is Kind.REQUEST and number >= CONN_SN_COUNT and self._route.peer is PeerKind.PYUCP:
            address = attrs.evolve(address, client_id=number)  # a field that has no other use between workers
        conn_sn = number % CONN_SN_COUNT if conn_sn is None else conn_sn
        return WIREUP.pack(kind, self.error_mode, conn_sn, link.id, link.remote_id) + address.pack(in_wireup=True)

    def _send(self, kind: Kind, address: WorkerAddress) -> None:
        if self._auxiliary is None:
            self.link.send_control(WIREUP.am_id, self._message(kind, address))
        else:
            self._auxiliary.send(self._message(kind, address))
