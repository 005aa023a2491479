"""The endpoint: a user's handle on the link to one peer (`ucp_ep_h`)."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from pyucp.base.errors import Canceled, UcpError
from pyucp.base.status import Status
from pyucp.core.explain import explain_link
from pyucp.dt.buffers import Buffer, source
from pyucp.proto.flush import Close, Flush, Ready
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation
from pyucp.proto.request import Finished, Request
from pyucp.tag.receive import checked_tag
from pyucp.tag.send import TagSend

if TYPE_CHECKING:
    from pyucp.core.worker import Worker

ErrorHandler = Callable[["Endpoint", UcpError], object]

_TAG_SEND: Final = Operation.TAG_SEND
_TAG_SEND_SYNC: Final = Operation.TAG_SEND_SYNC


class Endpoint:
    """Made by `Worker.connect`. Once the peer is lost, every operation ends with the error that said so."""

    def __init__(self, worker: Worker, link: Link, on_error: ErrorHandler | None) -> None:
        self._worker = worker
        self._link = link
        self._driver = driver = link.engine.driver
        self._close_request: Request[None] | None = None
        if on_error is not None:
            link.on_failure = lambda error: driver.deferred.append(lambda: on_error(self, error))

    @property
    def transports(self) -> tuple[str, ...]:
        """The transport of each data lane. Empty while wireup has yet to connect one."""
        return tuple(lane.config.device.transport for lane in self._link.lanes)

    def ready(self) -> Request[None]:
        """Ends when the endpoint is connected, or with the reason that it cannot be."""
        self._check_open()
        return self._started(Ready(self._link))

    def tag_send(self, buffer: Buffer, tag: int, *, sync: bool = False) -> Request[None]:
        """Send a tagged message. The request ends when the buffer may be reused, which says nothing of delivery.

        With `sync` it also waits until a receive has taken the message, as a large message always does.
        """
        if self._close_request is not None or self._worker._closed:
            self._check_open()
        if type(tag) is not int or tag >> 64:
            tag = checked_tag(tag)
        send = TagSend(self._link, _TAG_SEND_SYNC if sync else _TAG_SEND, source(buffer), tag)
        self._link.submit(send)
        if self._driver.deferred:
            self._driver.settle()
        return send

    def flush(self) -> Request[None]:
        """Ends when the peer's worker has all that was sent before, but for a rendezvous that it has not matched."""
        self._check_open()
        return self._started(Flush(self._link))

    def close(self, *, force: bool = False) -> Request[None]:
        """Flush and disconnect; or with `force`, cancel what is unfinished. `on_error` is not called afterwards."""
        link, earlier = self._link, self._close_request
        what = f"close of the endpoint to {link.peer}"
        link.on_failure = None
        if self._worker._closed or (earlier is not None and earlier.done and not force):
            return Finished(link.engine, what)
        if force:
            if link.error is None:
                link.wiring.abandon(Canceled(f"the endpoint to {link.peer} was closed by force"))
            self._close_request = Finished(link.engine, what)
            self._driver.settle()
            return self._close_request
        if earlier is not None:
            return Finished(link.engine, what, UcpError("the endpoint is being closed already", Status.NOT_CONNECTED))
        self._close_request = close = Close(link)
        return self._started(close)

    def explain(self) -> str:
        """The lanes, and the protocol for each operation and size."""
        return explain_link(self._link)

    def __repr__(self) -> str:
        link = self._link
        state = link.state if self._close_request is None else "closed"
        return f"<Endpoint from {link.engine.name} to {link.peer} over {link.route}: {state}>"

    def _started(self, request: Ready | Flush) -> Request[None]:
        request.start()
        self._driver.settle()
        return request

    def _check_open(self) -> None:
        self._worker._check_open()
        if self._close_request is not None:
            raise UcpError(f"the endpoint to {self._link.peer} is closed; connect again", Status.NOT_CONNECTED)
