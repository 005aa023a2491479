"""The server's half of the handshake in `sockaddr.py`."""

from collections.abc import Callable

from pyucp.base.errors import ProtocolError, UcpError, interruption
from pyucp.proto.engine import Engine
from pyucp.proto.link import Link
from pyucp.tracing.trace import Handshake
from pyucp.transports.cm import Session
from pyucp.wireup.address import WorkerAddress
from pyucp.wireup.greeting import Greeting
from pyucp.wireup.identity import Identity
from pyucp.wireup.sockaddr import SockaddrWiring, offered_pair
from pyucp.wireup.wire import Kind


class Applicant:
    """A client that waits to be accepted or rejected. It has no link yet.

    Raises `ProtocolError` for a stranger's bytes, and another `UcpError` if no lane could reach the client.
    """

    def __init__(self, engine: Engine, identity: Identity, session: Session, data: bytes) -> None:
        assert session.peer_address is not None
        self.address = session.peer_address
        self.session = session
        self.request = Greeting.parse(data)
        self.pair = offered_pair(session.route()[0], self.request.address)
        self.error: UcpError | None = None  # why the client has gone
        self.on_gone: Callable[[], object] | None = None
        self._engine = engine
        self._identity = identity
        session.owner = self
        self._trace("request", sent=False)

    def accept(self) -> Link:
        try:
            return ServerWiring(self._engine, self._identity, self).link
        except BaseException as exception:  # Ctrl-C, after which the client might never have its reply
            self.abandon(interruption(exception))
            raise

    def abandon(self, error: UcpError) -> None:
        """Drop the client, however far its acceptance has come."""
        if isinstance(owner := self.session.owner, ServerWiring):
            owner.abandon(error)
        self.session.close()

    def reject(self) -> None:
        self._trace("reject", sent=True)
        self.session.reject()

    def on_message(self, data: bytes) -> None:
        raise ProtocolError("it did not wait for the reply to its request")

    def on_session_end(self, error: UcpError) -> None:
        self.error = error
        self.session.close()
        if self.on_gone is not None:
            self.on_gone()

    def _trace(self, step: str, *, sent: bool) -> None:
        if self._engine.trace is not None:
            self._engine.trace.emit(Handshake, 0, f"the client at {self.address}", step, sent)


class ServerWiring(SockaddrWiring):
    def __init__(self, engine: Engine, identity: Identity, client: Applicant) -> None:
        super().__init__(engine, identity, f"the client at {client.address}", client.request.error_mode)
        self._session = client.session
        self._notified = False
        if (error := client.error) is not None:
            engine.driver.call_soon(lambda: self.fail(error))  # by when the user's handler is in place
            return
        self._session.owner = self
        self._lane_number = client.pair.entry.channels[0].lane
        self._create_channel()
        self._greet("reply", client.request.version)
        self._pair(client.pair, client.request)

    def on_message(self, data: bytes) -> None:
        if self._notified:
            raise ProtocolError("it sent a second notify")
        self._notified = True
        self._trace("notify", sent=False)
        if self.link.engine.settings.cm_use_all_devices:
            self._send(Kind.PRE_REQUEST, self._await_request)
        else:
            self._open()

    def _await_request(self) -> None:
        self._expected = Kind.REQUEST

    def _on_expected(self, kind: Kind, address: WorkerAddress) -> None:
        if kind is Kind.ACK:
            self._open()
            return
        pair = offered_pair(self._interface, address)

        def await_ack() -> None:
            self._expected = Kind.ACK
            self._follow(pair)  # only now, since the REPLY must take the old channel

        self._lane_number = pair.entry.channels[0].lane
        self._renew()
        self._send(Kind.REPLY, await_ack)
