"""Endpoint matching: the n-th endpoint that A's user makes to B pairs with the n-th from B to A (`ep_match.c`).

A REQUEST for a number that our user has not reached makes a link with no endpoint on it. It answers the peer
meanwhile, and becomes the user's when they get that far.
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
    def __init__(self, engine: Engine, identity: Identity) -> None:
        self._engine = engine
        self._identity = identity
        self._numberings = Numberings()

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

    def open_unmatched(self, address: WorkerAddress, error_mode: ErrorMode, origin: Origin) -> Link:
        """Make a link that pairs with no endpoint, only so that the worker at `address` can be answered."""
        return self._open(address, None, error_mode, origin).link

    def _open(
        self, address: WorkerAddress, number: int | None, error_mode: ErrorMode, origin: Origin | None = None
    ) -> AddressWiring:
        """`origin` brought the address, if the user did not."""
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
                    numbering.set_dropped(number, is_dropped(wiring.link))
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
                numbering.set_dropped(wiring.number, is_dropped(link))
            del numbering.wirings[wiring.number]
        self._numberings.put_back(wiring.peer_uuid)


def is_dropped(link: Link) -> bool:
    handle: Handle | None = link.handle
    return handle is not None and handle.get() is None
