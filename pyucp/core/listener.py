"""The listener, and the requests of its clients (`ucp_listener_h`, `ucp_conn_request_h`)."""

from __future__ import annotations

import functools
import logging
import weakref
from collections import deque
from collections.abc import Callable
from typing import Self

from pyucp.base.errors import Canceled, InvalidParam, ProtocolError, UcpError, Unsupported, interruption
from pyucp.core.endpoint import Endpoint, ErrorHandler
from pyucp.core.targets import Target, checked_address, parse_target
from pyucp.core.worker_base import Devices, WorkerBase
from pyucp.proto.link import Link
from pyucp.proto.request import Reclaim, Request
from pyucp.tag.receive import checked_tag
from pyucp.transports.cm import ConnectionManager, HostPort, ManagesConnections, OnClient, Session
from pyucp.wireup.client import ClientWiring
from pyucp.wireup.server import PendingClient
from pyucp.wireup.wire import ErrorMode

logger = logging.getLogger("pyucp")

RequestHandler = Callable[["ConnectionRequest"], object]
EndpointFor = Callable[[Link, ErrorHandler | None], Endpoint]
"""`Worker._endpoint_for`, which gives the user's endpoint on a link and sets its error handler."""


class Connections:
    """A worker's part in client and server: it makes links from socket addresses, and listeners."""

    def __init__(self, worker: WorkerBase, devices: Devices, endpoint_for: EndpointFor) -> None:
        self._endpoint_for = endpoint_for
        self._worker = worker
        self._devices = devices
        self._manager: ConnectionManager | None = None
        self._listeners: weakref.WeakKeyDictionary[Listener, None] = weakref.WeakKeyDictionary()

    def connect(self, target: Target, error_mode: ErrorMode | None, client_id: int | None) -> Link:
        address = parse_target(target)
        if client_id is not None:
            client_id = checked_tag(client_id, "client id")
        engine, identity = self._worker._engine, self._worker._wireup.identity
        error_mode = ErrorMode.PEER if error_mode is None else error_mode
        return ClientWiring(engine, identity, self._open_manager(), address, error_mode, client_id).link

    def listen(self, host: str, port: int, on_request: RequestHandler | None) -> Listener:
        address = checked_address(host, port)
        _check_callback("on_request", on_request)
        listener = Listener(self._worker, self._endpoint_for, self._open_manager(), address, on_request, self._forget)
        self._listeners[listener] = None
        return listener

    def close(self) -> None:
        for listener in list(self._listeners):
            listener._stop()
        if self._manager is not None:
            self._manager.close()

    def _forget(self, listener: Listener) -> None:
        self._listeners.pop(listener, None)

    def _open_manager(self) -> ConnectionManager:
        if self._manager is None:
            engine = self._worker._engine
            transport = next((each for each, _ in self._devices if isinstance(each, ManagesConnections)), None)
            if transport is None:
                raise Unsupported(
                    f"a socket address needs tcp, and this worker has {', '.join(str(d) for _, d in self._devices)}"
                    f" ({engine.settings.describe('tls')}; {engine.settings.describe('net_devices')})"
                )
            self._manager = transport.open_manager(engine.driver, engine, self._worker._wireup.identity.interfaces)
        return self._manager


class ConnectionRequest:
    """A client that asks to connect. It may be kept and decided later; the client's operations wait meanwhile.

    If the program drops it undecided, the client is rejected.
    """

    def __init__(self, worker: WorkerBase, endpoint_for: EndpointFor, applicant: PendingClient) -> None:
        self._worker = worker
        self._endpoint_for = endpoint_for
        self._in_users_hands = False  # This is set once `on_request` has been given the request.
        self._applicant = applicant
        self._decision: str | None = None

    @property
    def client_address(self) -> tuple[str, int]:
        """The host and the port from which the client connected."""
        return self._applicant.address.host, self._applicant.address.port

    @property
    def client_id(self) -> int | None:
        """The number that the client chose to send, if any. Nothing vouches for it."""
        return self._applicant.request.address.client_id

    def accept(self, on_error: ErrorHandler | None = None) -> Endpoint:
        """The endpoint to the client, in the client's error mode. If the client has gone, the endpoint fails."""
        with self._worker._driver.lock:
            self._worker._check_open()
            _check_callback("on_error", on_error)
            self._decide("accepted")
            return self._endpoint_for(self._applicant.accept(), on_error)

    def reject(self) -> None:
        """Refuse the client, whose endpoint fails with `Rejected`."""
        with self._worker._driver.lock:
            self._decide("rejected")
            if not self._worker._closed:
                self._applicant.reject()

    def __repr__(self) -> str:
        return f"<ConnectionRequest from {self._applicant.address}: {self._decision or 'undecided'}>"

    def __del__(self) -> None:
        if self._in_users_hands and self._decision is None and not self._worker._closed:
            self._worker._engine.driver.defer(self._reject_dropped)

    def _reject_dropped(self) -> None:
        if self._applicant.error is None:
            logger.warning("rejected the client at %s: its request was dropped undecided", self._applicant.address)
            self.reject()

    def _decide(self, decision: str) -> None:
        if self._decision is not None:
            raise InvalidParam(f"the request from {self._applicant.address} has been {self._decision} already")
        self._decision = decision


class Listener:
    """Made by `Worker.listen`. Clients are served only while its worker makes progress.

    One that has `on_request` serves until it is closed. Any other can take no client once the program has dropped it
    and has no `accept` pending, so it is closed then.
    """

    _closed = True  # until it has a port

    def __init__(
        self,
        worker: WorkerBase,
        endpoint_for: EndpointFor,
        manager: ConnectionManager,
        address: HostPort,
        on_request: RequestHandler | None,
        on_close: Callable[[Listener], object],
    ) -> None:
        self._worker = worker
        self._engine = worker._engine
        self._endpoint_for = endpoint_for
        self._on_request = on_request
        self._on_close = on_close
        self._waiting: dict[ConnectionRequest, None] = {}  # not yet shown to the user, oldest first
        self._accepts: dict[_Accept, None] = {}
        self._given_back: deque[Endpoint] = deque()  # These clients were accepted for tasks that were cancelled.
        self._port = manager.listen(address, _weakly(self._on_client) if on_request is None else self._on_client)
        self._closed = False

    @property
    def host(self) -> str:
        """The address that it listens on, as numbers."""
        return self._port.address.host

    @property
    def port(self) -> int:
        return self._port.address.port

    def accept(self, on_error: ErrorHandler | None = None) -> Request[Endpoint]:
        """The endpoint to the next client. It can be canceled until one has come."""
        with self._engine.driver.lock:
            self._worker._check_open()
            _check_callback("on_error", on_error)
            if self._closed:
                raise InvalidParam(f"the listener on {self._port.address} is closed")
            if self._on_request is not None:
                raise InvalidParam("this listener gives its clients to on_request; call accept() on the request there")
            accept = _Accept(self, on_error)
            self._match()
            self._engine.driver.announce_finished()
        return accept

    def close(self) -> None:
        """Stop listening, and reject the clients that the user has not seen. Endpoints and kept requests go on."""
        driver = self._engine.driver
        with driver.lock:
            if not self._worker._closed:
                self._stop()
                driver.announce_finished()
                driver.settle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Listener of {self._engine.name} on {self._port.address}{': closed' if self._closed else ''}>"

    def __del__(self) -> None:
        if not self._closed and not self._worker._closed:
            self._engine.driver.defer(self.close)

    def _stop(self) -> None:
        self._closed = True
        self._port.close()
        while self._waiting:
            self._waiting.popitem()[0]._applicant.reject()
        while self._given_back:
            self._given_back.pop().close(force=True)
        for accept in list(self._accepts):
            accept.end(None, Canceled(f"the listener on {self._port.address} was closed"))
        self._on_close(self)

    def _on_client(self, session: Session, data: bytes) -> None:
        try:
            applicant = PendingClient(self._engine, self._worker._wireup.identity, session, data)
        except ProtocolError:
            raise
        except UcpError as error:
            logger.warning("%s rejected the client at %s: %s", self._port.address, session.peer_address, error)
            session.reject()
            return
        request = ConnectionRequest(self._worker, self._endpoint_for, applicant)
        self._waiting[request] = None
        applicant.on_gone = functools.partial(self._waiting.pop, request, None)
        if self._on_request is None:
            self._match()
        else:
            self._engine.driver.deferred.append(lambda: self._show(request))

    def _match(self) -> None:
        while self._given_back and self._accepts:
            next(iter(self._accepts)).take_over(self._given_back.popleft())
        while self._waiting and self._accepts:
            request, accept = next(iter(self._waiting)), next(iter(self._accepts))
            del self._waiting[request]
            try:
                accept.end(request.accept(accept.on_error), None)
            except BaseException as exception:  # The client would otherwise wait for an endpoint that nobody has.
                request._applicant.abandon(interruption(exception))
                raise

    def _show(self, request: ConnectionRequest) -> None:
        if self._on_request is None or request not in self._waiting:
            return
        del self._waiting[request]
        request._applicant.on_gone, request._in_users_hands = None, True  # so only the program keeps it alive
        try:
            self._on_request(request)
        except BaseException:
            if request._decision is None:  # or the client would wait for ever
                request.reject()
            raise


class _Accept(Request[Endpoint]):
    __slots__ = ("_listener", "on_error")

    def __init__(self, listener: Listener, on_error: ErrorHandler | None) -> None:
        super().__init__(listener._engine)
        self.on_error = on_error
        self._listener = listener
        listener._accepts[self] = self._engine.unattached[self] = None

    def _cancel(self) -> bool:
        if self.done:
            return False
        self.end(None, Canceled("the accept was canceled"))
        self._engine.driver.settle()
        return True

    def end(self, endpoint: Endpoint | None, error: UcpError | None) -> None:
        if not self.done:
            self._finish(endpoint, error)
        del self._listener._accepts[self], self._engine.unattached[self]

    def take_over(self, endpoint: Endpoint) -> None:
        """End with a client that an earlier accept gave back."""
        link = endpoint._link
        self._listener._endpoint_for(link, self.on_error)
        self.end(endpoint, None)
        if link.error is not None and link.on_failure is not None:
            link.on_failure(link.error)

    def _give_back(self, buffer: object) -> Reclaim | None:
        listener, endpoint = self._listener, self._value
        if listener._closed or endpoint is None:
            return None
        endpoint._link.report_failure_to(None)
        self._value = None
        self._end_given_back()
        listener._given_back.append(endpoint)
        listener._match()

        def reclaim(at_once: bool) -> bool:
            if not listener._given_back:
                return False
            self._reopen()
            listener._accepts[self] = self._engine.unattached[self] = None
            listener._match()
            return True

        return reclaim

    def _describe(self) -> str:
        return f"accept on {self._listener._port.address} by {self._engine.name}"

    def _stage(self) -> str:
        return "waiting for a client"


def _weakly(on_client: OnClient) -> OnClient:
    """Call a listener's method without keeping the listener alive."""
    reference = weakref.WeakMethod(on_client)

    def call(session: Session, data: bytes) -> None:
        if (method := reference()) is None:
            session.reject()
        else:
            method(session, data)

    return call


def _check_callback(name: str, callback: object) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"{name} must be callable, not {type(callback).__name__}")
