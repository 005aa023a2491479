"""Endpoint matching: the n-th endpoint that A's user makes to B pairs with the n-th from B to A (`ep_match.c`).

Both users may connect to each other's address, in either order, and neither accepts. For their two endpoints to be the
ends of one link, as a stream needs, each side counts its connects to the other and sends that number in its REQUEST.

A REQUEST for a number that our user has not reached makes a link with no endpoint on it, which libucp calls an
unexpected endpoint. That link answers the peer meanwhile, and the user's connect with that number claims it.
"""

from pyucp.base.errors import InvalidParam, PeerClosed, ProtocolError, UcpError
from pyucp.proto.engine import Engine
from pyucp.proto.handle import Handle
from pyucp.proto.lane import PeerKind
from pyucp.proto.link import Link, State
from pyucp.transports.base import Origin, TrustedOrigin
from pyucp.wireup.address import WorkerAddress
from pyucp.wireup.identity import Identity, peer_name
from pyucp.wireup.lanes import LaneChooser, peer_kind
from pyucp.wireup.numbering import Numberings
from pyucp.wireup.wire import CONN_SN_COUNT, ErrorMode
from pyucp.wireup.wiring import AddressWiring


class EndpointMatcher:
    """Finds or makes the link for each connect to a worker address, and for each REQUEST that names no link."""

    def __init__(self, engine: Engine, identity: Identity) -> None:
        self._engine = engine
        self._identity = identity
        self._numberings = Numberings()

    def connect(self, packed: bytes, error_mode: ErrorMode) -> Link:
        """Give the link for the user's next endpoint to a worker. The peer's REQUEST may have made it already."""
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
                    wiring.link.learn_remote_id(wiring.link.id)  # An endpoint to its own worker pairs with itself.
                elif wiring.link.state is State.WIRING:
                    wiring.request_remote_id()
            elif wiring.link.error is not None:  # The link has ended, and was kept for its unread stream data.
                del numbering.wirings[number]
                self._report_ended(wiring.link, wiring.link.error)
            wiring.claimable = False
            numbering.made += 1
        finally:
            self._numberings.put_back(address.uuid)
        return wiring.link

    def open_unmatched(self, address: WorkerAddress, error_mode: ErrorMode, origin: Origin) -> Link:
        """Make a link that pairs with no endpoint, only so that the worker at `address` can be answered."""
        return self._open(address, None, error_mode, origin).link

    def _open(
        self, address: WorkerAddress, number: int | None, error_mode: ErrorMode, origin: Origin | None = None
    ) -> AddressWiring:
        """Choose lanes to the worker at `address`, and make a link with them.

        `origin` is the connection on which the address came, or None if the user gave it. Raises `Unreachable` if no
        lane fits.
        """
        engine, uuid = self._engine, address.uuid or 0
        name = engine.name if uuid == engine.uuid else peer_name(address)
        direct = uuid == engine.uuid or number is None
        trusted = origin is None or (isinstance(origin, TrustedOrigin) and origin.trusted)
        chooser = LaneChooser(self._identity, engine.settings, address, error_mode)
        route = chooser.choose(name, direct=direct, answering=origin is not None, trusted=trusted)
        wiring = AddressWiring(self._identity, engine.new_link(name), route, uuid, number, error_mode, self._forget)
        if number is not None:
            numbering = self._numberings.of(uuid)
            numbering.wirings[number] = wiring
            wiring.claimable = number >= numbering.made
            if numbering.was_dropped(number):
                wiring.link.meet_user(can_be_dropped=True)
        return wiring

    def match(
        self, address: WorkerAddress, conn_sn: int, source_id: int, error_mode: ErrorMode, origin: Origin
    ) -> AddressWiring:
        """Give the wiring of the link that a REQUEST means by its `conn_sn`, and make the link if there is none."""
        uuid = address.uuid or 0
        numbering = self._numberings.of(uuid)
        try:
            if peer_kind(address) is not PeerKind.PYUCP:
                number = numbering.whole_number(conn_sn)
            elif (number := address.client_id or conn_sn) % CONN_SN_COUNT != conn_sn:
                raise ProtocolError(f"a wireup REQUEST has conn_sn {conn_sn} for endpoint number {number}")
            wiring = numbering.wirings.get(number)
            # If the peer's id has changed, the peer has ended the old link, and its EP_REMOVED is still on the way.
            if wiring is None or wiring.link.error is not None or wiring.link.remote_id not in (0, source_id):
                if wiring is not None and wiring.link.handle is not None and not wiring.claimable:
                    numbering.set_dropped(number, is_dropped(wiring.link))
                wiring = self._open(address, number, error_mode, origin)
            return wiring
        finally:
            self._numberings.put_back(uuid)

    def _report_ended(self, link: Link, error: UcpError) -> None:
        """Tell the user that the link has ended. This is put off until `connect` has set the user's error handler."""
        self._engine.driver.call_soon(lambda: link.on_failure and link.on_failure(error))

    def _forget(self, wiring: AddressWiring) -> None:
        """Remove a link that has ended from its numbering, unless it has stream data for an endpoint yet to be made."""
        if wiring.number is None:
            return
        link, numbering = wiring.link, self._numberings.of(wiring.peer_uuid)
        numbering.gone |= isinstance(link.error, PeerClosed)
        awaits_user = wiring.claimable and link.has_unread_data()
        if numbering.wirings.get(wiring.number) is wiring and not awaits_user:
            if not wiring.claimable:
                numbering.set_dropped(wiring.number, is_dropped(link))
            del numbering.wirings[wiring.number]
        self._numberings.put_back(wiring.peer_uuid)


def is_dropped(link: Link) -> bool:
    """Say whether the user has had an endpoint on the link, and has let go of it without closing it."""
    handle: Handle | None = link.handle
    return handle is not None and handle.get() is None
