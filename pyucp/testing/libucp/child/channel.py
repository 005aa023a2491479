"""This module carries messages between the parent and the child, over a pair of pipes.

A message is a line of JSON, and then as many raw bytes as its "bytes" field says. Neither side ever blocks on a pipe,
so a large message cannot stall libucp or the test.
"""

import json
import os
import select
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

Fields = dict[str, Any]
Payload = bytes | bytearray | memoryview


class Channel:
    """A channel is one side's ends of the two pipes. `at_end` becomes true when the other side has closed its end."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self.incoming = incoming
        self.outgoing = outgoing
        self.at_end = False
        self.unsent: deque[memoryview] = deque()
        self._unparsed = bytearray()
        # These are the fields of a message whose line has come and whose raw bytes have not.
        self._fields: Fields | None = None
        if sys.platform == "win32":
            raise OSError("libucp does not run on Windows")
        os.set_blocking(incoming, False)
        os.set_blocking(outgoing, False)

    def send(self, fields: Fields, payload: Payload = b"") -> None:
        """Queue a message, for `flush` to write."""
        line = json.dumps({**fields, "bytes": len(payload)}) + "\n"
        self.unsent.append(memoryview(line.encode()))
        if payload:
            self.unsent.append(memoryview(payload))

    def flush(self) -> None:
        """Write as much of what is queued as the pipe takes."""
        try:
            while self.unsent:
                rest = self.unsent[0][os.write(self.outgoing, self.unsent[0]) :]
                if rest:
                    self.unsent[0] = rest
                else:
                    self.unsent.popleft()
        except BlockingIOError:
            pass
        except BrokenPipeError:  # The other process has gone, which `receive` will find too.
            self.unsent.clear()

    def receive(self) -> Iterator[tuple[Fields, bytearray]]:
        """Read what the pipe has, and yield the messages that have arrived whole."""
        try:
            while chunk := os.read(self.incoming, 1 << 16):
                self._unparsed += chunk
            self.at_end = True
        except BlockingIOError:
            pass
        while message := self._parse():
            yield message

    def wait(self, timeout: float | None, also: int | None = None) -> None:
        """Sleep until a pipe, or the descriptor `also`, is ready."""
        if sys.platform == "win32":
            raise OSError("libucp does not run on Windows")
        poller = select.poll()
        poller.register(self.incoming, select.POLLIN)
        if self.unsent:
            poller.register(self.outgoing, select.POLLOUT)
        if also is not None:
            poller.register(also, select.POLLIN)
        poller.poll(None if timeout is None else 1000 * timeout)

    def close(self) -> None:
        os.close(self.incoming)
        os.close(self.outgoing)

    def _parse(self) -> tuple[Fields, bytearray] | None:
        """Take one message from the bytes that have been read, or give None if it is not yet whole."""
        if self._fields is None:
            if (end := self._unparsed.find(b"\n")) < 0:
                return None
            self._fields = json.loads(self._unparsed[:end])
            del self._unparsed[: end + 1]
        fields = self._fields
        if len(self._unparsed) < fields["bytes"]:
            return None
        payload = self._unparsed[: fields["bytes"]]
        del self._unparsed[: fields["bytes"]]
        self._fields = None
        return fields, payload
