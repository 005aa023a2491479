"""Endpoint matching: the n-th endpoint that A's user makes to B pairs with the n-th from B to A (`ep_match.c`).

A REQUEST for a number that our user has not reached makes a link with no endpoint on it. It answers the peer
meanwhile, and becomes the user's when they get that far.
"""

from collections.abc import Sequence

from pyucp.base.errors import Canceled, ConnectionReset, InvalidParam, PeerClosed, ProtocolError, UcpError, Unreachable
from pyucp.proto.engine import Engine
from pyucp.proto.flush import Ready
from pyucp.proto.handle import Handle
from pyucp.proto.lane import PeerKind
from pyucp.proto.link import Link, State
from pyucp.transports.base import Interface, Origin, TrustedOrigin
from pyucp.wireup.address import WorkerAddress
from pyucp.wireup.identity import Identity, peer_name
from pyucp.wireup.lanes import LaneChooser, peer_kind
from pyucp.wireup.numbering import Numberings
from pyucp.wireup.release import Release
from pyucp.wireup.sockaddr import SockaddrWiring
from pyucp.wireup.wire import CONN_SN_COUNT, WIREUP, ErrorMode, Kind
from pyucp.wireup.wiring import AddressWiring


class Wireup:
    """Makes a worker's links, and routes the wireup messages that come for them."""

    def __init__(self, engine: Engine, interfaces: Sequence[Interface]) -> None:
        self._engine = engine
        self.identity = Identity(engine, interfaces)
        self._numberings = Numberings()
        engine.handle(WIREUP, self._on_message)

    def connect(self, packed: bytes, error_mode: ErrorMode) -> Link:
        """The link for the user's next endpoint to that worker."""
        try:
            address = WorkerAddress.parse(packed)
        except ProtocolError as error:
            raise InvalidParam(f"{error}. Pass the peer's `worker.address` unchanged") from None
        if address.uuid is None:
            raise InvalidParam("the address has no worker uuid. Pass the peer's `worker.address` unchanged")
        numbering = self._numberings.of(address.uuid)
        number = numbering.made
        try:
            wiring = numbering.wirings.get(number)
            if wiring is None:
                wiring = self._open(address, number, error_mode)
                if address.uuid == self._engine.uuid:
                    wiring.link.learn_remote_id(wiring.link.id)  # an endpoint to oneself pairs with itself
                elif wiring.link.state is State.WIRING:
                    wiring.request_remote_id()
            elif wiring.link.error is not None:
                del numbering.wirings[number]
                self._report_ended(wiring.link, wiring.link.error)
            wiring.claimable = False
            numbering.made += 1
        finally:
            self._numberings.put_back(address.uuid)
        return wiring.link

    def release_of(self, link: Link) -> Release:
        """What ends the link once it is unused. One that was made from a socket address must have its handle."""
        if isinstance(link.wiring, AddressWiring):
            return link.wiring.release
        wiring = link.wiring
        assert isinstance(wiring, SockaddrWiring)
        if wiring.release is None:
            wiring.release = Release(link, _SockaddrEnding(link, self.identity))
        return wiring.release

    def _open(
        self, address: WorkerAddress, number: int | None, error_mode: ErrorMode, origin: Origin | None = None
    ) -> AddressWiring:
        """`origin` brought the address, if the user did not."""
        engine, uuid = self._engine, address.uuid or 0
        name = engine.name if uuid == engine.uuid else peer_name(address)
        direct = uuid == engine.uuid or number is None
        trusted = origin is None or (isinstance(origin, TrustedOrigin) and origin.trusted)
        chooser = LaneChooser(self.identity, engine.settings, address, error_mode)
        route = chooser.choose(name, direct=direct, answering=origin is not None, trusted=trusted)
        wiring = AddressWiring(self.identity, engine.new_link(name), route, uuid, number, error_mode, self._forget)
        if number is not None:
            numbering = self._numberings.of(uuid)
            numbering.wirings[number] = wiring
            wiring.claimable = number >= numbering.made
            if numbering.was_dropped(number):
                wiring.link.meet_user(can_be_dropped=True)
        return wiring

    def _match(
        self, address: WorkerAddress, conn_sn: int, source_id: int, error_mode: ErrorMode, origin: Origin
    ) -> AddressWiring:
        """The link for a REQUEST that names none of ours."""
        uuid = address.uuid or 0
        numbering = self._numberings.of(uuid)
        try:
            if peer_kind(address) is not PeerKind.PYUCP:
                number = numbering.whole_number(conn_sn)
            elif (number := address.client_id or conn_sn) % CONN_SN_COUNT != conn_sn:
                raise ProtocolError(f"a wireup REQUEST has conn_sn {conn_sn} for endpoint number {number}")
            wiring = numbering.wirings.get(number)
            # A peer with a new id has ended the old link, and its word of that is still on the way.
            if wiring is None or wiring.link.error is not None or wiring.link.remote_id not in (0, source_id):
                if wiring is not None and wiring.link.handle is not None and not wiring.claimable:
                    numbering.set_dropped(number, _is_dropped(wiring.link))
                wiring = self._open(address, number, error_mode, origin)
            return wiring
        finally:
            self._numberings.put_back(uuid)

    def _report_ended(self, link: Link, error: UcpError) -> None:
        # By then the user's handler is in place.
        self._engine.driver.call_soon(lambda: link.on_failure and link.on_failure(error))

    def _forget(self, wiring: AddressWiring) -> None:
        if wiring.number is None:
            return
        link, numbering = wiring.link, self._numberings.of(wiring.peer_uuid)
        numbering.gone |= isinstance(link.error, PeerClosed)
        awaits_user = wiring.claimable and link.has_unread_data()
        if numbering.wirings.get(wiring.number) is wiring and not awaits_user:
            if not wiring.claimable:
                numbering.set_dropped(wiring.number, _is_dropped(link))
            del numbering.wirings[wiring.number]
        self._numberings.put_back(wiring.peer_uuid)

    def _on_message(self, frame: memoryview, origin: Origin) -> None:
        kind_code, mode_code, conn_sn, source_id, destination_id = WIREUP.parse(frame)
        try:
            kind, error_mode = Kind(kind_code), ErrorMode(mode_code)
        except ValueError:
            raise ProtocolError(f"a wireup message has type {kind_code} and error mode {mode_code}") from None
        address = WorkerAddress.parse(frame[WIREUP.size :], in_wireup=True)
        if address.uuid is None or (not source_id and kind is not Kind.EP_REMOVED):
            raise ProtocolError(f"a wireup {kind.name} does not say whom it is from")
        try:
            if kind is Kind.REQUEST and not destination_id:
                wiring = self._match(address, conn_sn, source_id, error_mode, origin)
                wiring.depend_on(origin)
                wiring.on_request(source_id, error_mode, address)
            elif kind is Kind.EP_CHECK:
                if self._engine.links.get(destination_id) is None:
                    self._report_removed(source_id, error_mode, address, origin)
            elif (link := self._engine.links.find(destination_id)) is None:
                pass
            elif kind is Kind.EP_UNUSED:
                self._on_unused(link, conn_sn)
            else:
                _pass_on(link, kind, source_id, error_mode, address, origin)
        except Unreachable as error:
            # To drop the connection is the one way left to tell the peer that no answer will come.
            raise ProtocolError(f"its wireup {kind.name} cannot be answered: {error}") from None

    def _on_unused(self, link: Link, numbers: int) -> None:
        if isinstance(link.wiring, AddressWiring) or link.handle is not None:
            self.release_of(link).on_peer_unused(numbers)

    def _report_removed(self, remote_id: int, error_mode: ErrorMode, address: WorkerAddress, origin: Origin) -> None:
        """EP_REMOVED is what a link says as it ends, so make one only to end it."""
        link = self._open(address, None, error_mode, origin).link
        link.learn_remote_id(remote_id)
        ready = Ready(link)
        ready.add_done_callback(lambda _: link.close(Canceled("the link has answered a keepalive")))
        ready.start()


class _SockaddrEnding:
    """A link that was made from a socket address ends, once unused, as if its endpoint had been closed."""

    claimable = False
    is_known_to_peer = True

    def __init__(self, link: Link, identity: Identity) -> None:
        self._link = link
        self._identity = identity

    def say_unused(self, numbers: int) -> None:
        link = self._link
        assert isinstance(link.wiring, SockaddrWiring)
        if link.handle is not None and not link.handle.closed:  # else it is disconnecting already
            header = WIREUP.pack(Kind.EP_UNUSED, link.wiring.error_mode, numbers, link.id, link.remote_id)
            link.send_control(WIREUP.am_id, header + self._identity.address(()).pack(in_wireup=True))

    def end_unused(self) -> None:
        if self._link.handle is not None and not self._link.handle.closed:
            self._link.wiring.disconnect(lambda: None)


def _is_dropped(link: Link) -> bool:
    handle: Handle | None = link.handle
    return handle is not None and handle.get() is None


def _pass_on(
    link: Link, kind: Kind, source_id: int, error_mode: ErrorMode, address: WorkerAddress, origin: Origin
) -> None:
    wiring = link.wiring
    if kind is Kind.EP_REMOVED:
        given_up = link.handle is not None and (link.handle.closed or _is_dropped(link))
        if given_up and not link.sends.unconfirmed and not link.operations:
            link.close(Canceled(f"the endpoint to {link.peer} was closed"))  # by both sides, and so no failure
            return
        dropped = f"{link.peer} has dropped its end of the endpoint, by force or after a failure"
        link.fail(ConnectionReset(dropped + link.why_dropped()))
        return
    if isinstance(wiring, SockaddrWiring):
        wiring.on_wireup(Kind.REPLY if kind is Kind.REPLY_RECONFIG else kind, source_id, address)
        return
    assert isinstance(wiring, AddressWiring)
    wiring.depend_on(origin)
    match kind:
        case Kind.REQUEST:
            wiring.on_request(source_id, error_mode, address)
        case Kind.REPLY | Kind.REPLY_RECONFIG:
            wiring.on_reply(source_id, address, wants_ack=kind is Kind.REPLY_RECONFIG)
        case Kind.ACK:
            wiring.on_ack()
        case _:
            raise ProtocolError(f"a wireup {kind.name} came for an endpoint that was made from a worker address")
