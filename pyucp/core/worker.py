"""The worker: an address, the queues of tag matching, and the progress that moves everything (`ucp_worker_h`)."""

from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Final, Self

from pyucp.base.driver import Driver
from pyucp.base.errors import Canceled, InvalidParam
from pyucp.base.settings import Settings
from pyucp.base.trace import Event, Tracer, WorkerClosed, WorkerOpened
from pyucp.core.endpoint import Endpoint, ErrorHandler
from pyucp.core.explain import explain_worker
from pyucp.core.message import Message
from pyucp.core.protocols import PROTOCOLS
from pyucp.core.shutdown import CLOSE_TIMEOUT, close_workers, leave_with_block
from pyucp.dt.buffers import Buffer, destination
from pyucp.proto.engine import Engine
from pyucp.proto.flush import WorkerFlush
from pyucp.proto.request import Request
from pyucp.proto.select import Selector
from pyucp.proto.transfer import Transfer
from pyucp.rndv.fetch import Announcements
from pyucp.rndv.offer import Offers
from pyucp.tag.match import TAG_MASK_FULL
from pyucp.tag.receive import TagInfo, TagReceive, checked_tag
from pyucp.tag.receiver import TagReceiver
from pyucp.tag.send import handle_sync_acks
from pyucp.transports.base import Device, Interface, Transport
from pyucp.wireup.identity import default_name
from pyucp.wireup.matching import Wireup
from pyucp.wireup.wire import ErrorMode

_ERROR_MODES: Final = {None: ErrorMode.NONE, "none": ErrorMode.NONE, "peer": ErrorMode.PEER}


class Worker:
    """Made by `Context.create_worker`. Nothing moves except while it makes progress, or something waits on it."""

    def __init__(
        self,
        *,
        name: str | None,
        settings: Settings,
        driver: Driver,
        devices: Sequence[tuple[Transport, Device]],
        on_event: Callable[[Event], object] | None = None,
        on_close: Callable[["Worker"], object] | None = None,
    ) -> None:
        self._driver = driver
        self._on_close = on_close
        self._interfaces: list[Interface] = []
        self._closed = False
        try:
            if name is not None and not isinstance(name, str):
                raise TypeError(f"a worker's name must be a str, not {type(name).__name__}")
            uuid = driver.random.getrandbits(64)
            name = name or default_name(uuid)
            trace = None if on_event is None else Tracer(name, driver.now, on_event)
            self._engine = engine = Engine(name, uuid, settings, driver, Selector(PROTOCOLS, settings), trace)

            self._wireup = Wireup(engine, self._interfaces)
            Offers(engine)
            announcements = Announcements(engine)
            self._tags = TagReceiver(engine, announcements)
            handle_sync_acks(engine)

            for transport, device in devices:  # after the handlers, which an interface may copy
                self._interfaces.append(transport.open(device, driver, engine))
            self._address = self._wireup.identity.address(self._interfaces).pack()
        except BaseException:
            for interface in self._interfaces:
                interface.close()
            driver.close()
            raise
        if trace is not None:
            trace.emit(WorkerOpened, uuid)

    @property
    def name(self) -> str:
        return self._engine.name

    @property
    def address(self) -> bytes:
        """What a peer, pyucp or libucp, passes to `connect`. Carry it there by any means."""
        return self._address

    def connect(
        self, target: bytes, *, error_mode: str | None = None, on_error: ErrorHandler | None = None
    ) -> Endpoint:
        """An endpoint to the worker with that address. It can be used at once: operations queue until it is up.

        `on_error(endpoint, error)` is called once if the peer is lost. `error_mode`, "none" or "peer", is what a
        libucp peer is told, and must be its own; pyucp behaves alike in both.
        """
        self._check_open()
        if not isinstance(target, bytes | bytearray | memoryview):
            raise TypeError(f"a worker address is bytes, not {type(target).__name__}; pass the peer's `worker.address`")
        if error_mode not in _ERROR_MODES:
            raise InvalidParam(f"error_mode is 'none' or 'peer', not {error_mode!r}")
        if on_error is not None and not callable(on_error):
            raise TypeError(f"on_error must be callable, not {type(on_error).__name__}")
        return Endpoint(self, self._wireup.connect(bytes(target), _ERROR_MODES[error_mode]), on_error)

    def progress(self) -> int:
        """Do what is ready, without blocking. Zero means that nothing was."""
        return self._driver.progress()

    def tag_recv(self, buffer: Buffer, tag: int, mask: int = TAG_MASK_FULL) -> Request[TagInfo]:
        """Receive the earliest message, from any peer, whose tag equals `tag` in every bit set in `mask`."""
        if self._closed:
            self._check_open()
        if type(tag) is not int or tag >> 64:
            tag = checked_tag(tag)
        if mask is not TAG_MASK_FULL:
            mask = checked_tag(mask, "mask")
        receive = TagReceive(self._tags, destination(buffer), tag, mask)
        self._tags.post(receive)
        if self._driver.deferred:
            self._driver.settle()
        return receive

    def tag_probe(self, tag: int, mask: int = TAG_MASK_FULL, *, remove: bool = False) -> Message | None:
        """The message that `tag_recv` would take, if one has arrived. This makes no progress.

        With `remove`, no other receive can take it, and it must be received by `Message.recv`.
        """
        self._check_open()
        arrival = self._tags.probe(checked_tag(tag), checked_tag(mask, "mask"), remove)
        return None if arrival is None else Message(self, arrival, remove)

    def flush(self) -> Request[None]:
        """`Endpoint.flush`, for every endpoint."""
        self._check_open()
        return WorkerFlush(self._engine)

    def close(self, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Wait until the peers have what was sent, then release everything. Pending requests end `Canceled`.

        Out of time it still closes, and then raises `TimeoutError`, naming what a live peer left unconfirmed.
        """
        close_workers([self], timeout)

    def pending_requests(self) -> list[Request[Any]]:
        """The requests that have not finished."""
        on_links = [
            operation
            for link in self._engine.links.values()
            for operation in link.operations
            if isinstance(operation, Request) and not (isinstance(operation, Transfer) and operation.internal)
        ]
        return [*self._tags.posted, *self._tags.receiving, *on_links, *self._engine.unattached]

    def unexpected_messages(self) -> list[TagInfo]:
        """The messages that have arrived and that no receive has taken, oldest first."""
        return [TagInfo(arrival.tag, arrival.length) for arrival in self._tags.unexpected.tags]

    def explain(self) -> str:
        """What is posted, unexpected and in flight, and what each waits for."""
        return explain_worker(self.name, self.pending_requests(), self._tags.unexpected.tags)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        leave_with_block([self], exception)

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"on {', '.join(str(each.device) for each in self._interfaces)}"
        return f"<Worker {self.name} {state}>"

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidParam(f"{self.name} is closed")

    def _release(self) -> None:
        """Let go of everything, whatever is unfinished."""
        if self._closed:
            return
        self._closed = True
        engine, error = self._engine, Canceled(f"{self.name} was closed")
        try:
            for interface in self._interfaces:
                interface.close()
            engine.abort_all(error)
            self._tags.abort_all(error)
            if engine.trace is not None:
                engine.trace.emit(WorkerClosed)
            self._driver.settle()
        finally:
            self._driver.close()
            if self._on_close is not None:
                self._on_close(self)
