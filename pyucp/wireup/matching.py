"""Endpoint matching: the n-th endpoint that A's user makes to B pairs with the n-th from B to A (`ep_match.c`).

A REQUEST for a number that our user has not reached makes a link with no endpoint on it. It answers the peer
meanwhile, and becomes the user's when they get that far.
"""

from collections import Counter
from collections.abc import Sequence

from pyucp.base.errors import Canceled, ConnectionReset, InvalidParam, ProtocolError, UcpError, Unreachable
from pyucp.proto.engine import Engine
from pyucp.proto.flush import Ready
from pyucp.proto.link import Link, State
from pyucp.transports.base import Interface, Origin
from pyucp.wireup.address import WorkerAddress
from pyucp.wireup.hints import memory_hint
from pyucp.wireup.identity import Identity, peer_name
from pyucp.wireup.lanes import LaneChooser
from pyucp.wireup.sockaddr import SockaddrWiring
from pyucp.wireup.wire import NO_CONN_SN, WIREUP, ErrorMode, Kind
from pyucp.wireup.wiring import AddressWiring


class Wireup:
    """Makes a worker's links, and routes the wireup messages that come for them."""

    def __init__(self, engine: Engine, interfaces: Sequence[Interface]) -> None:
        self._engine = engine
        self.identity = Identity(engine, interfaces)
        self._endpoints_made: Counter[int] = Counter()  # by the peer's uuid
        self._numbered: dict[tuple[int, int], AddressWiring] = {}  # by the peer's uuid and the conn_sn
        engine.handle(WIREUP, self._on_message)

    def connect(self, packed: bytes, error_mode: ErrorMode) -> Link:
        """The link for the user's next endpoint to that worker."""
        try:
            address = WorkerAddress.parse(packed)
        except ProtocolError as error:
            raise InvalidParam(f"{error}. Pass the peer's `worker.address` unchanged") from None
        if address.uuid is None:
            raise InvalidParam("the address has no worker uuid. Pass the peer's `worker.address` unchanged")
        conn_sn = self._endpoints_made[address.uuid] % NO_CONN_SN
        wiring = self._numbered.get((address.uuid, conn_sn))
        if wiring is None or self._endpoints_made[address.uuid] >= NO_CONN_SN:
            wiring = self._open(address, conn_sn, error_mode)
            if address.uuid == self._engine.uuid:
                wiring.link.learn_remote_id(wiring.link.id)  # an endpoint to oneself pairs with itself
            elif wiring.link.state is State.WIRING:
                wiring.request_remote_id()
        elif wiring.link.error is not None:
            self._claim_ended(wiring, wiring.link.error)
        self._endpoints_made[address.uuid] += 1
        return wiring.link

    def _open(
        self, address: WorkerAddress, conn_sn: int, error_mode: ErrorMode, origin: Origin | None = None
    ) -> AddressWiring:
        """`origin` brought the address, if the user did not."""
        engine, uuid = self._engine, address.uuid or 0
        name = engine.name if uuid == engine.uuid else peer_name(address)
        direct = uuid == engine.uuid or conn_sn == NO_CONN_SN
        trusted = origin is None or getattr(origin, "trusted", False)
        chooser = LaneChooser(self.identity, engine.settings, address, error_mode)
        route = chooser.choose(name, direct=direct, answering=origin is not None, trusted=trusted)
        wiring = AddressWiring(self.identity, Link(engine, name), route, uuid, conn_sn, error_mode, self._forget)
        wiring.claimable = conn_sn >= self._endpoints_made[uuid]
        if conn_sn != NO_CONN_SN:
            self._numbered[uuid, conn_sn] = wiring
        return wiring

    def _claim_ended(self, wiring: AddressWiring, error: UcpError) -> None:
        link = wiring.link
        del self._numbered[wiring.peer_uuid, wiring.conn_sn]
        # By then the user's handler is in place.
        self._engine.driver.call_soon(lambda: link.on_failure and link.on_failure(error))

    def _forget(self, wiring: AddressWiring) -> None:
        stream = wiring.link.stream
        if stream is not None and stream.size and wiring.conn_sn >= self._endpoints_made[wiring.peer_uuid]:
            return  # it holds bytes for an endpoint that the user has yet to make
        if self._numbered.get((wiring.peer_uuid, wiring.conn_sn)) is wiring:
            del self._numbered[wiring.peer_uuid, wiring.conn_sn]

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
                wiring = self._numbered.get((address.uuid, conn_sn))
                # A peer with a new id has ended the old link, and its word of that is still on the way.
                if wiring is None or wiring.link.error is not None or wiring.link.remote_id not in (0, source_id):
                    wiring = self._open(address, conn_sn, error_mode, origin)
                wiring.depend_on(origin)
                wiring.on_request(source_id, error_mode, address)
            elif kind is Kind.EP_CHECK:
                if self._engine.links.get(destination_id) is None:
                    self._report_removed(source_id, error_mode, address, origin)
            elif (link := self._engine.links.find(destination_id)) is not None:
                _pass_on(link, kind, source_id, error_mode, address, origin)
        except Unreachable as error:
            # To drop the connection is the one way left to tell the peer that no answer will come.
            raise ProtocolError(f"its wireup {kind.name} cannot be answered: {error}") from None

    def _report_removed(self, remote_id: int, error_mode: ErrorMode, address: WorkerAddress, origin: Origin) -> None:
        """EP_REMOVED is what a link says as it ends, so make one only to end it."""
        link = self._open(address, NO_CONN_SN, error_mode, origin).link
        link.learn_remote_id(remote_id)
        ready = Ready(link)
        ready.add_done_callback(lambda _: link.close(Canceled("the link has answered a keepalive")))
        ready.start()


def _pass_on(
    link: Link, kind: Kind, source_id: int, error_mode: ErrorMode, address: WorkerAddress, origin: Origin
) -> None:
    wiring = link.wiring
    if kind is Kind.EP_REMOVED:
        if link.endpoint is not None and link.endpoint.closed and not (link.operations or link.owes_reply):
            link.close(Canceled(f"the endpoint to {link.peer} was closed"))  # by both sides, and so no failure
            return
        dropped = f"{link.peer} has dropped its end of the endpoint, by force or after a failure"
        link.fail(ConnectionReset(dropped + memory_hint(link)))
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
        case Kind.EP_UNUSED:
            wiring.on_unused()
        case _:
            raise ProtocolError(f"a wireup {kind.name} came for an endpoint that was made from a worker address")
