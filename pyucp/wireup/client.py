"""The client's half of the handshake in `sockaddr.py`."""

from collections.abc import Callable

from pyucp.base.errors import ConnectionReset, ProtocolError, Rejected, UcpError, Unreachable
from pyucp.proto.engine import Engine
from pyucp.transports.cm import ConnectionManager, HostPort, ReplaceableChannel
from pyucp.wireup.address import WorkerAddress
from pyucp.wireup.greeting import Greeting
from pyucp.wireup.identity import Identity
from pyucp.wireup.sockaddr import SockaddrWiring, offered_pair
from pyucp.wireup.wire import ErrorMode, Kind


class ClientWiring(SockaddrWiring):
    def __init__(
        self,
        engine: Engine,
        identity: Identity,
        manager: ConnectionManager,
        target: HostPort,
        error_mode: ErrorMode,
        client_id: int | None,
    ) -> None:
        super().__init__(engine, identity, str(target), error_mode)
        self._client_id = client_id
        self._dial_callbacks: list[Callable[[], object]] = []
        try:
            self._session = manager.connect(target, self, self._on_connected)
            self._session.on_dialled = self._on_dialled
        except BaseException:  # such as Ctrl-C, while a name is looked up
            engine.links.remove(self.link.id)
            raise

    def when_dialled(self, callback: Callable[[], object]) -> None:
        """Call back once the server's host has taken the connection, and never if the link fails before that.

        The server's worker need not have made progress by then. The callback runs as a user's callbacks do, when the
        stack is at rest, and never inside this call.
        """
        self._dial_callbacks.append(callback)
        if self._session.dialled:
            self.link.engine.driver.call_soon(self._on_dialled)

    def _on_dialled(self) -> None:
        callbacks, self._dial_callbacks = self._dial_callbacks, []
        if self.link.error is None:
            for callback in callbacks:
                self.link.engine.driver.defer(callback)

    def why_blocked(self) -> str | None:
        if self._channel is None:
            silent = "waiting for that host to answer; is it up, and the port open in its firewall?"
            return self._session.why_blocked() or silent
        if self._lane is None:
            return (
                "the server has taken the connection and says nothing; it has yet to accept or reject the request,"
                " or its worker makes no progress, or it is not a UCX listener"
            )
        return super().why_blocked()

    def _on_connected(self) -> None:
        try:
            self._create_channel()
        except UcpError as error:
            self.fail(error)
        else:
            self._greet("request", version=1, client_id=self._client_id)
            self._on_dialled()

    def on_message(self, data: bytes) -> None:
        if self._lane is not None:
            raise ProtocolError("it sent a second reply")
        reply = Greeting.parse(data)
        self._trace("reply", sent=False)
        try:
            self._pair(offered_pair(self._interface, reply.address), reply)
        except Unreachable as error:
            self.fail(error)
            return
        self._expected = Kind.PRE_REQUEST
        self._trace("notify", sent=True)
        self._session.send(b"")
        if not reply.indexed:  # libucp up to 1.13, which will start wireup, or any that is set not to
            self._open()

    def _on_expected(self, kind: Kind, address: WorkerAddress) -> None:
        if kind is Kind.PRE_REQUEST:
            self._renew()
            self._send(Kind.REQUEST, self._await_reply)
        else:
            self._follow(offered_pair(self._interface, address))
            self._send(Kind.ACK, self._open)

    def _await_reply(self) -> None:
        self._expected = Kind.REPLY
        if isinstance(self._channel, ReplaceableChannel):
            self._channel.pause()  # if the server swaps its channel, it reads no further on the old one

    def on_session_end(self, error: UcpError) -> None:
        if isinstance(error, Rejected):
            self._trace("reject", sent=False)
        super().on_session_end(error)

    def fail(self, error: UcpError) -> None:
        if isinstance(error, ConnectionReset) and self._lane is None:
            error = Unreachable(f"the server took the request and gave no reply ({error}). {self._mode_hint()}")
        elif (
            isinstance(error, ConnectionReset) and self._expected is Kind.PRE_REQUEST and not self.link.sends.confirmed
        ):
            error = type(error)(f"{error}, before wireup. {self._mode_hint()}", error.status)
        super().fail(error)

    def _explain(self, error: UcpError) -> str:
        return f"cannot connect to {self.link.peer}: {error}" if self._lane is None else super()._explain(error)

    def _mode_hint(self) -> str:
        return (
            "The server may have closed; a libucp server also does this when its error mode is not the client's,"
            f" which is error_mode={self.error_mode.name.lower()!r}"
        )
