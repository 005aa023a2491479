"""Keeps a simulation's trace, and follows it to see whether a send buffer changes in flight."""

import zlib
from collections.abc import Callable

from pyucp.proto.inline import InlineSend
from pyucp.proto.protocol import Operation
from pyucp.proto.transfer import Transfer
from pyucp.tracing.trace import Event, FrameSent, RequestCompleted, TransferPosted
from pyucp.tracing.trace_file import TraceFile


class Recorder:
    def __init__(self, find_request: Callable[[str, int], object], keep_events: bool, directory: str) -> None:
        self._keep_events = keep_events
        self._file = TraceFile(directory, "simulation", simulated=True) if directory else None
        self.listening = keep_events or self._file is not None
        self.events: list[Event] = []
        self.changed_buffers: list[str] = []
        self.crashed: set[str] = set()
        self._find_request = find_request
        self._lent: dict[tuple[str, int], tuple[Transfer | InlineSend, memoryview, int]] = {}

    def on_event(self, event: Event) -> None:
        if type(event) is FrameSent and event.worker in self.crashed:
            return  # its stack is being taken down, and tries to say goodbye
        if self._file is not None:
            self._file.write(event)
        if not self._keep_events:
            return
        self.events.append(event)
        if type(event) is TransferPosted and event.operation != Operation.GET:
            send = self._find_request(event.worker, event.request)
            if isinstance(send, Transfer | InlineSend) and not send._internal and isinstance(send.data, memoryview):
                self._lent[event.worker, event.request] = send, send.data, zlib.crc32(send.data)
        elif type(event) is RequestCompleted and (lent := self._lent.pop((event.worker, event.request), None)):
            send, view, checksum = lent
            if zlib.crc32(view) != checksum:
                self.changed_buffers.append(f"the buffer changed before the request had completed: {send.explain()}")

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
