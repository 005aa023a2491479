"""This module keeps a simulation's trace, and follows it to see whether a send buffer changes in flight.

UCP forbids a program to change a buffer before its send has completed, but the mistake often does no visible harm. The
recorder takes a checksum when a send is posted and another when it completes, so the mistake shows even when the right
bytes happened to arrive.
"""

import zlib
from collections.abc import Callable

from pyucp.proto.inline import InlineSend
from pyucp.proto.protocol import Operation
from pyucp.proto.transfer import Transfer
from pyucp.tracing.trace import Event, FrameSent, RequestCompleted, TransferPosted
from pyucp.tracing.trace_file import TraceFile


class Recorder:
    """A recorder receives the trace events of every worker of one simulation.

    `find_request` turns a worker's name and a request's number, as an event gives them, into the request. If
    `directory` is not empty, the events are also written to a trace file there.
    """

    def __init__(self, find_request: Callable[[str, int], object], keep_events: bool, directory: str) -> None:
        self._keep_events = keep_events
        self._file = TraceFile(directory, "simulation", simulated=True) if directory else None
        # When nothing would keep the events, the workers are made without a trace.
        self.listening = keep_events or self._file is not None
        self.events: list[Event] = []
        self.changed_buffers: list[str] = []
        self.crashed: set[str] = set()
        self._find_request = find_request
        # Each unfinished send has its request, buffer and checksum here, under its worker's name and its number.
        self._in_flight: dict[tuple[str, int], tuple[Transfer | InlineSend, memoryview, int]] = {}

    def on_event(self, event: Event) -> None:
        """Record an event, and take or compare a checksum if the event starts or ends a send."""
        if type(event) is FrameSent and event.worker in self.crashed:
            # A crashed worker's stack still writes its closing frames as it is released, but none reaches the network.
            return
        if self._file is not None:
            self._file.write(event)
        if not self._keep_events:
            return
        self.events.append(event)
        if type(event) is TransferPosted and event.operation != Operation.GET:
            send = self._find_request(event.worker, event.request)
            if isinstance(send, Transfer | InlineSend) and not send._internal and isinstance(send.data, memoryview):
                self._in_flight[event.worker, event.request] = send, send.data, zlib.crc32(send.data)
        elif type(event) is RequestCompleted and (entry := self._in_flight.pop((event.worker, event.request), None)):
            send, view, checksum = entry
            if zlib.crc32(view) != checksum:
                self.changed_buffers.append(f"the buffer changed before the request had completed: {send.explain()}")

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
