"""What the operation families of one worker share: its driver, its ids and its table of frame handlers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from pyucp.base.errors import ProtocolError, UcpError
from pyucp.base.header import Header
from pyucp.config.settings import Settings
from pyucp.drivers.driver import Driver
from pyucp.proto.flow.budget import Budget
from pyucp.proto.flow.pausing import Pauses
from pyucp.proto.ids import IdTable
from pyucp.proto.losses import Losses
from pyucp.proto.request import Request
from pyucp.proto.select import Selector
from pyucp.tracing.trace import FrameReceived, OriginLost, Tracer
from pyucp.transports.base import AM_ID_COUNT, Handler, Origin, PausableOrigin, Placement

if TYPE_CHECKING:
    from pyucp.proto.link import Link
    from pyucp.proto.transfer import Transfer

Placer = Callable[[memoryview, int, Origin], Placement | None]


class Abortable(Protocol):
    """Unfinished work that depends on a peer."""

    def abort(self, error: UcpError) -> None: ...


class Engine:
    """The receiver of every interface of a worker."""

    def __init__(
        self, name: str, uuid: int, settings: Settings, driver: Driver, selector: Selector, trace: Tracer | None
    ) -> None:
        random_bits = driver.random.getrandbits
        self.name = name
        self.settings = settings
        self.driver = driver
        self.selector = selector
        self.trace = trace
        self.uuid = uuid
        self.budget = Budget(name, settings, driver)
        self.pauses = Pauses(self.budget, self._awaits_answer)
        self.links: IdTable[Link] = IdTable("endpoint", random_bits(62))
        self.transfers: IdTable[Transfer] = IdTable("request", random_bits(62))
        self.unattached: dict[Request[Any], None] = {}  # pending requests that no link or queue holds
        self.failures = 0  # requests that have ended badly; lets a wait for many notice one without a scan
        self.lost_access: UcpError | None = None  # a put or atomic went down with its link, and no flush has said so
        self.losses = Losses()
        self.handlers: list[Handler] = [functools.partial(_refuse, am_id) for am_id in range(AM_ID_COUNT)]
        self._placers: dict[int, Placer] = {}
        self._inbound: dict[Origin, dict[Abortable, None]] = {}
        # libucp reassembles on the message id alone, across all senders, so ours must not start at a fixed value.
        self._message_id = random_bits(63)

    def handle(self, header: Header, handler: Handler, placer: Placer | None = None) -> None:
        """Route the frames that start with `header`. A placer may name a destination for a large one."""
        self.handlers[header.am_id] = handler if self.trace is None else self._traced(header, handler)
        if placer is not None:
            self._placers[header.am_id] = placer

    def new_message_id(self) -> int:
        self._message_id += 1
        return self._message_id

    def depend(self, work: Abortable, origin: Origin) -> None:
        """Abort `work` if `origin` is lost. For half-received messages that name no endpoint."""
        self._inbound.setdefault(origin, {})[work] = None

    def undepend(self, work: Abortable, origin: Origin) -> None:
        self._inbound.get(origin, {}).pop(work, None)

    def place(self, am_id: int, head: memoryview, length: int, origin: Origin) -> Placement | None:
        if am_id not in self._placers:
            return None
        placement = self._placers[am_id](head, length, origin)
        if placement is not None and self.trace is not None:
            self.trace.emit_frame(FrameReceived, origin.name, am_id, length, head)
        return placement

    def on_origin_lost(self, origin: Origin, error: UcpError) -> None:
        if self.trace is not None:
            self.trace.emit(OriginLost, origin.name, str(error))
        for work in self._inbound.pop(origin, ()):
            work.abort(error)
        # The handlers of its last active messages have yet to run, and may still charge its account.
        self.driver.deferred.append(functools.partial(self._forget, origin))
        if error._interrupted:
            # The frame that was lost may have been an answer to wireup, before which no link is known to need `origin`.
            for link in [link for link in self.links.values() if link.wiring.awaits_answer]:
                link.fail(error)

    def abort_all(self, error: UcpError) -> None:
        """End all that waits on any peer."""
        self.budget.close()
        for link in list(self.links.values()):
            link.close(error)
        while self._inbound:
            for work in self._inbound.popitem()[1]:
                work.abort(error)
        while self.unattached:
            self.unattached.popitem()[0]._finish(None, error)

    def _forget(self, origin: Origin) -> None:
        self.pauses.forget(origin)
        self.budget.forget(origin)

    def _awaits_answer(self, origin: PausableOrigin) -> bool:
        return any(link.awaits_answer_behind(origin) for link in self.links.values() if link.operations)

    def _traced(self, header: Header, handler: Handler) -> Handler:
        assert self.trace is not None
        self.trace.header_sizes[header.am_id] = header.size

        def trace_and_handle(frame: memoryview, origin: Origin) -> None:
            assert self.trace is not None
            self.trace.emit_frame(FrameReceived, origin.name, header.am_id, len(frame), frame)
            handler(frame, origin)

        return trace_and_handle


def _refuse(am_id: int, frame: memoryview, origin: Origin) -> None:
    raise ProtocolError(f"a frame has id {am_id}, which this worker has no handler for")
