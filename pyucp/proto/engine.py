"""The engine: a worker as its transports and its protocols see it.

Each interface of the worker hands the frames that it receives to the engine's table of handlers. Each protocol puts
its handlers there as the worker is made, by `Protocol.install`.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

from pyucp.base.errors import InvalidParam, ProtocolError, UcpError
from pyucp.base.header import Header
from pyucp.config.settings import Settings
from pyucp.drivers.driver import Driver
from pyucp.memory.regions import RegionTable
from pyucp.proto.ids import IdTable
from pyucp.proto.link import Link
from pyucp.proto.plug_in_header import PLUG_IN, PlugInHeader, headers_by_code, own_headers
from pyucp.proto.select import Selector
from pyucp.proto.worker_state import WorkerState
from pyucp.tracing.trace import FrameReceived, HeaderDefined, OriginLost, Tracer
from pyucp.transports.base import AM_ID_COUNT, Handler, Origin, PausableOrigin, Placement

Placer = Callable[[memoryview, int, Origin], Placement | None]
"""A placer is shown the start and the length of a frame that is partly read, and may say where the rest should land."""

Part = TypeVar("Part")


class Engine(WorkerState):
    """Has the links of one worker, and routes each frame that arrives to the handler for its id."""

    def __init__(
        self,
        name: str,
        uuid: int,
        settings: Settings,
        driver: Driver,
        selector: Selector,
        trace: Tracer | None,
        regions: RegionTable | None = None,
    ) -> None:
        self.links: IdTable[Link] = IdTable("endpoint", driver.random.getrandbits(62))
        super().__init__(name, uuid, settings, driver, selector, trace)
        self.regions = regions or RegionTable()  # Peers may put to and get from this memory.
        self.handlers: list[Handler] = [functools.partial(_refuse, am_id) for am_id in range(AM_ID_COUNT)]
        self._placers: dict[int, Placer] = {}
        self._parts: dict[object, object] = {}
        # The frames of all plug-ins share one id, so their headers and handlers are found by the header's code.
        self.plug_in_headers = headers_by_code(selector.plug_ins)
        self.plug_in_handlers: dict[int, Handler] = {}
        self.handle(PLUG_IN, self._on_plug_in_frame)
        if trace is not None:
            for protocol in selector.plug_ins:
                for header in own_headers(protocol):
                    trace.note_header(header, PLUG_IN.pack(header.code))
                    trace.emit(HeaderDefined, protocol.name, header.name, header.code, header.layout)

    def part(self, kind: Callable[["Engine"], Part]) -> Part:
        """Give the worker's one instance of a class such as `TagReceiver`, and make it if there is none yet.

        This is how protocols of one family share their queues, whichever of them is installed first.
        """
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        return self._parts[kind]  # type: ignore[return-value]

    def new_link(self, peer: str) -> Link:
        return Link(self, self.links, peer)

    def handle(self, header: Header, handler: Handler, placer: Placer | None = None) -> None:
        """Route the frames that start with `header` to `handler`. A placer may place one that is partly read.

        A frame with a `PlugInHeader` is always handed over whole, so its placer is not asked.
        """
        if isinstance(header, PlugInHeader):
            if header.code not in self.plug_in_headers:
                raise InvalidParam(f"{header.name} is given a handler, but no protocol has it among its headers")
            self.plug_in_handlers[header.code] = handler
            return
        if self.trace is not None:
            self.trace.note_header(header)
            handler = functools.partial(_trace_and_handle, self.trace, header.am_id, handler)
        self.handlers[header.am_id] = handler
        if placer is not None:
            self._placers[header.am_id] = placer

    def place(self, am_id: int, head: memoryview, length: int, origin: Origin) -> Placement | None:
        """Tell a transport where the rest of a partly read frame should land, if a receive is ready for it."""
        if am_id not in self._placers:
            return None
        trace = self.trace
        if trace is not None:  # The frame's event must come before those of its match, and only if there is one.
            trace.put_off(lambda: trace.emit_frame(FrameReceived, origin.name, am_id, length, head))
        placement = self._placers[am_id](head, length, origin)
        if trace is not None:
            trace.decide(placement is not None)
        return placement

    def on_origin_lost(self, origin: Origin, error: UcpError) -> None:
        """Abort all that was waiting for more frames from `origin`."""
        if self.trace is not None:
            self.trace.emit(OriginLost, origin.name, str(error))
        for work in self._dependents.pop(origin, ()):
            work.abort(error)
        # The handlers of the origin's last active messages have yet to run, and may still charge its account.
        self.driver.deferred.append(functools.partial(self._forget, origin))
        if error._interrupted:
            # The frame that was lost may have been an answer to wireup, before which no link is known to need `origin`.
            for link in [link for link in self.links.values() if link.wiring.awaits_answer]:
                link.fail(error)

    def abort_all(self, error: UcpError) -> None:
        """End all that waits on any peer, because the worker is closing."""
        self.budget.close()
        for link in list(self.links.values()):
            link.close(error)
        while self._dependents:
            for work in self._dependents.popitem()[1]:
                work.abort(error)
        while self.unattached:
            self.unattached.popitem()[0]._finish(None, error)

    def _on_plug_in_frame(self, frame: memoryview, origin: Origin) -> None:
        (code,) = PLUG_IN.parse(frame)
        if code not in self.plug_in_headers:
            raise ProtocolError(f"a frame has code {code:#x}, which belongs to no protocol of this worker")
        if code not in self.plug_in_handlers:
            raise ProtocolError(f"{self.plug_in_headers[code].name} came, and its protocol has installed no handler")
        self.plug_in_handlers[code](frame, origin)

    def _forget(self, origin: Origin) -> None:
        self.pauses.forget(origin)
        self.budget.forget(origin)

    def _awaits_answer(self, origin: PausableOrigin) -> bool:
        return any(link.awaits_answer_behind(origin) for link in self.links.values() if link.operations)


def _trace_and_handle(trace: Tracer, am_id: int, handler: Handler, frame: memoryview, origin: Origin) -> None:
    trace.emit_frame(FrameReceived, origin.name, am_id, len(frame), frame)
    handler(frame, origin)


def _refuse(am_id: int, frame: memoryview, origin: Origin) -> None:
    raise ProtocolError(f"a frame has id {am_id}, which this worker has no handler for")


class Installs:
    """The receiving half of a protocol. A protocol that has frames to handle inherits from this too."""

    @classmethod
    def install(cls, engine: Engine) -> None:
        """Give `engine.handle` a handler for each frame that the protocol sends or is answered by.

        Each worker calls it as it is made. Protocols that share a base class may each install the same handlers.
        """
