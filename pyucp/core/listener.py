"""Client and server: listeners, and the requests of their clients (`ucp_listener_h`, `ucp_conn_request_h`).

A client connects to a socket address, and its first message describes its worker. The listener makes a
`ConnectionRequest` of that. It gives the request to the program's `on_request`, or else pairs it with the oldest
pending `Listener.accept`. To accept a request makes the link and the endpoint.

This file has only the program's side of that. The handshake is in `wireup/client.py` and `wireup/server.py`, and the
sockets belong to a transport's connection manager (`transports/cm.py`).
"""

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
    """A worker's listeners and its connection manager, which is opened when a socket address is first used."""

    def __init__(self, worker: WorkerBase, devices: Devices, endpoint_for: EndpointFor) -> None:
        self._endpoint_for = endpoint_for
        self._worker = worker
        self._devices = devices
        self._manager: ConnectionManager | None = None
        # The listeners are held weakly, so that one which the program has dropped can be closed.
        self._listeners: weakref.WeakKeyDictionary[Listener, None] = weakref.WeakKeyDictionary()

    def connect(self, target: Target, error_mode: ErrorMode | None, client_id: int | None) -> Link:
        """Start to connect to a listener, and give the link. The error mode is "peer" unless the program chose one."""
        address = parse_target(target)
        if client_id is not None:
            client_id = checked_tag(client_id, "client id")
        engine, identity = self._worker._engine, self._worker._wireup.identity
        error_mode = ErrorMode.PEER if error_mode is None else error_mode
        return ClientWiring(engine, identity, self._open_manager(), address, error_mode, client_id).link

    def listen(self, host: str, port: int, on_request: RequestHandler | None) -> Listener:
        """Open a listener, and remember it so that the worker's close can stop it."""
        address = checked_address(host, port)
        _check_callback("on_request", on_request)
        listener = Listener(self._worker, self._endpoint_for, self._open_manager(), address, on_request, self._forget)
        self._listeners[listener] = None
        return listener

    def close(self) -> None:
        """Stop every listener and close the connection manager, because the worker is closing."""
        for listener in list(self._listeners):
            listener._stop()
        if self._manager is not None:
            self._manager.close()

    def _forget(self, listener: Listener) -> None:
        self._listeners.pop(listener, None)

    def _open_manager(self) -> ConnectionManager:
        """Give the connection manager, and on first use open that of the first transport which has one."""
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
    """A client that asks to connect.

    The program may keep the request and decide later, and the client's operations wait meanwhile. If the program drops
    the request undecided, the client is rejected.
    """

    def __init__(self, worker: WorkerBase, endpoint_for: EndpointFor, client: PendingClient) -> None:
        self._worker = worker
        self._endpoint_for = endpoint_for
        self._given_to_program = False  # This is set once `on_request` has been given the request.
        self._client = client
        self._decision: str | None = None  # This becomes "accepted" or "rejected".

    @property
    def client_address(self) -> tuple[str, int]:
        """The host and the port from which the client connected."""
        return self._client.address.host, self._client.address.port

    @property
    def client_id(self) -> int | None:
        """The number that the client chose to send, if any. Nothing vouches for it."""
        return self._client.request.address.client_id

    def accept(self, on_error: ErrorHandler | None = None) -> Endpoint:
        """Give the endpoint to the client, in the client's error mode. If the client has gone, the endpoint fails."""
        with self._worker._driver.lock:
            self._worker._check_open()
            _check_callback("on_error", on_error)
            self._decide("accepted")
            return self._endpoint_for(self._client.accept(), on_error)

    def reject(self) -> None:
        """Refuse the client, whose endpoint fails with `Rejected`."""
        with self._worker._driver.lock:
            self._decide("rejected")
            if not self._worker._closed:
                self._client.reject()

    def __repr__(self) -> str:
        return f"<ConnectionRequest from {self._client.address}: {self._decision or 'undecided'}>"

    def __del__(self) -> None:
        """Have an undecided client rejected. That is deferred, since the collector may run during progress."""
        if self._given_to_program and self._decision is None and not self._worker._closed:
            self._worker._engine.driver.defer(self._reject_dropped)

    def _reject_dropped(self) -> None:
        if self._client.error is None:
            logger.warning("rejected the client at %s: its request was dropped undecided", self._client.address)
            self.reject()

    def _decide(self, decision: str) -> None:
        """Record the decision, and raise if there has been one already."""
        if self._decision is not None:
            raise InvalidParam(f"the request from {self._client.address} has been {self._decision} already")
        self._decision = decision


class Listener:
    """A socket address at which clients connect. `Worker.listen` makes one.

    Clients are served only while the worker makes progress. A listener with `on_request` serves until it is closed. One
    without is also closed when the program has dropped it and has no `accept` pending, since nothing could take its
    clients then.
    """

    _closed = True  # If the port cannot be opened, `__del__` finds this value and has nothing to close.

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
        self._waiting: dict[ConnectionRequest, None] = {}  # The program has yet to see these, oldest first.
        self._accepts: dict[_Accept, None] = {}  # These calls of `accept` wait for a client, oldest first.
        self._given_back: deque[Endpoint] = deque()  # These clients were accepted for tasks that were cancelled.
        # The port holds its callback. A strong one is what keeps a listener with `on_request` alive.
        self._port = manager.listen(address, _weakly(self._on_client) if on_request is None else self._on_client)
        self._closed = False

    @property
    def host(self) -> str:
        """The address that the listener is bound to, in numeric form."""
        return self._port.address.host

    @property
    def port(self) -> int:
        """The port that the listener is bound to. If 0 was asked for, this is the one that the system chose."""
        return self._port.address.port

    def accept(self, on_error: ErrorHandler | None = None) -> Request[Endpoint]:
        """Give a request whose result is the endpoint to the next client. It can be canceled until a client comes."""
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
        """Stop listening, and reject the clients that the program has not seen.

        The endpoints that were accepted go on working, and a request that the program has kept can still be accepted.
        """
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
        """Have the listener closed. That is deferred, since the collector may run in the middle of progress."""
        if not self._closed and not self._worker._closed:
            self._engine.driver.defer(self.close)

    def _stop(self) -> None:
        """Close the port, turn away the clients that the program has not taken, and cancel the pending accepts."""
        self._closed = True
        self._port.close()
        while self._waiting:
            self._waiting.popitem()[0]._client.reject()
        while self._given_back:
            self._given_back.pop().close(force=True)
        for accept in list(self._accepts):
            accept.end(None, Canceled(f"the listener on {self._port.address} was closed"))
        self._on_close(self)

    def _on_client(self, session: Session, data: bytes) -> None:
        """Take a client's first message from the connection manager, and queue a request for it.

        A malformed message raises, which drops the connection. A well-formed one that cannot be served is rejected.
        """
        try:
            client = PendingClient(self._engine, self._worker._wireup.identity, session, data)
        except ProtocolError:
            raise
        except UcpError as error:
            logger.warning("%s rejected the client at %s: %s", self._port.address, session.peer_address, error)
            session.reject()
            return
        request = ConnectionRequest(self._worker, self._endpoint_for, client)
        self._waiting[request] = None
        client.on_gone = functools.partial(self._waiting.pop, request, None)
        if self._on_request is None:
            self._match()
        else:
            self._engine.driver.deferred.append(lambda: self._call_on_request(request))

    def _match(self) -> None:
        """Pair the pending accepts with clients, oldest first. The clients that were given back came first of all."""
        while self._given_back and self._accepts:
            next(iter(self._accepts)).take_over(self._given_back.popleft())
        while self._waiting and self._accepts:
            request, accept = next(iter(self._waiting)), next(iter(self._accepts))
            del self._waiting[request]
            try:
                accept.end(request.accept(accept.on_error), None)
            except BaseException as exception:  # The client would otherwise wait for an endpoint that nobody has.
                request._client.abandon(interruption(exception))
                raise

    def _call_on_request(self, request: ConnectionRequest) -> None:
        """Give a request to the program's `on_request`, unless the client has gone or the listener has closed."""
        if self._on_request is None or request not in self._waiting:
            return
        del self._waiting[request]
        # From here on only the program holds the request, so that `__del__` can tell when it is dropped.
        request._client.on_gone, request._given_to_program = None, True
        try:
            self._on_request(request)
        except BaseException:
            if request._decision is None:  # The traceback holds the request, so the client would wait on.
                request.reject()
            raise


class _Accept(Request[Endpoint]):
    """The request of `Listener.accept`. It belongs to no link, so the engine lists it as `unattached`."""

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
        """Finish the request, unless the worker's close has done so, and take it out of both its queues."""
        if not self.done:
            self._finish(endpoint, error)
        del self._listener._accepts[self], self._engine.unattached[self]

    def take_over(self, endpoint: Endpoint) -> None:
        """End with a client that an earlier accept gave back. If it has failed meanwhile, tell the new `on_error`."""
        link = endpoint._link
        self._listener._endpoint_for(link, self.on_error)
        self.end(endpoint, None)
        if link.error is not None and link.on_failure is not None:
            link.on_failure(link.error)

    def _give_back(self, buffer: object) -> Reclaim | None:
        """Return the endpoint to the listener for the next accept, because the awaiting task was cancelled."""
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
    """Wrap a listener's method so that it does not keep the listener alive. Once that is gone, clients are rejected."""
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
