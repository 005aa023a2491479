"""What is said to the coordinator: one JSON object a line, over TCP, after both ends have proved the job's key.

    rank                                        coordinator
    join(job, rank, address)             -->
                                         <--    welcome(addresses, timed), once all have joined; or refused(reason)
                                         <--    explain, only if the job is timed and its time is up
    explained(text)                      -->
    leave(orderly)                       -->
                                         <--    noted

A rank waits for `noted`, so the launcher knows how a rank left before it, or any other rank, sees the consequences.
`supervisor.py` has what the launchers say.
"""

import contextlib
import json
import math
import queue
import socket
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

from pyucp import ConnectionReset, ProtocolError, Rejected, UcpError
from pyucp.transports.tcp import challenge

MAX_MESSAGE = 64 * 1024
"""Bytes in a message that holds one address at most."""

ANSWER_TIMEOUT = 30.0
"""Seconds for what needs only the other end of a conversation, and no other rank."""

Message = dict[str, Any]
T = TypeVar("T")


class ControlConnection:
    """One end of the connection. Any thread may speak, and one listens. A broken socket raises `OSError`."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._unread = bytearray()
        self._send_lock = threading.Lock()

    @classmethod
    def open(
        cls, connection: socket.socket, key: bytes | None, *, dialling: bool, timeout: float = ANSWER_TIMEOUT
    ) -> Self:
        """A job with no key proves the empty one, so that a key on one side alone is found out like a wrong one."""
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            steps = challenge.begin(connection, key or b"", b"coordinator", dialling=dialling)
            try:
                challenge.run_blocking(connection, steps, timeout)
            except (EOFError, TimeoutError, ConnectionError):
                raise challenge.NoChallenge("it does not answer pyucp's key challenge") from None
        except BaseException:
            connection.close()
            raise
        connection.settimeout(ANSWER_TIMEOUT)
        return cls(connection)

    def send(self, kind: str, **fields: object) -> None:
        with self._send_lock:
            self.connection.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def expect(self, *kinds: str, limit: int = MAX_MESSAGE) -> Message:
        """The next message, which must be of one of these kinds, if any are given."""
        try:
            message = json.loads(self._line(limit))
        except (ValueError, RecursionError):
            raise ProtocolError("a message is not JSON") from None
        kind = field(message, "kind", str)
        if kind == "refused":
            raise Rejected(printable_text(message, "reason"))
        if kinds and kind not in kinds:
            raise ProtocolError(f"expected a {' or '.join(kinds)} message")
        return dict(message)

    def _line(self, limit: int) -> bytearray:
        searched = 0
        while (end := self._unread.find(b"\n", searched, limit)) < 0:
            searched = len(self._unread)
            if searched >= limit:
                raise ProtocolError(f"a message is longer than {limit} bytes")
            if not (data := self.connection.recv(MAX_MESSAGE)):
                raise ConnectionReset("the connection was closed")
            self._unread += data
        line = self._unread[:end]
        del self._unread[: end + 1]
        return line

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)  # closing alone does not wake the thread that listens
        self.connection.close()


def field(message: object, name: str, kind: type[T]) -> T:
    value = message.get(name) if isinstance(message, dict) else None
    if type(value) is not kind:
        raise ProtocolError(f"a message has no {name} of type {kind.__name__}")
    return value


def number(message: object, name: str, lowest: int, highest: int) -> int:
    if not lowest <= (value := field(message, name, int)) <= highest:
        raise ProtocolError(f"a message's {name} is not from {lowest} to {highest}")
    return value


def printable_text(message: object, name: str) -> str:
    """Text that may be printed: it cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in field(message, name, str))


def parse_address(text: object) -> bytes:
    """A worker address, from hexadecimal. Its contents are checked when an endpoint is made from it."""
    try:
        if isinstance(text, str) and text:
            return bytes.fromhex(text)
    except ValueError:
        pass
    raise ProtocolError("a worker address is not hexadecimal text")


HEARTBEAT_INTERVAL = 0.25
"""Seconds between beats."""

MAX_LAUNCHER_MESSAGE = 1 << 20
BACKLOG = 64


class MonitoredConnection:
    """Calls `on_message` for each message and then `on_lost(reason)` once, from a thread of its own."""

    def __init__(
        self,
        control: ControlConnection,
        timeout: float,
        on_message: Callable[[Message], object],
        on_lost: Callable[[str], object],
    ) -> None:
        control.connection.settimeout(None if timeout == math.inf else timeout)
        self._control = control
        self._timeout = timeout
        self._on_message = on_message
        self._on_lost = on_lost
        self._outgoing: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=job, name="control", daemon=True) for job in (self._send_loop, self._receive_loop)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def backlogged(self) -> bool:
        """Whether a sender of much data should wait."""
        return self._outgoing.qsize() > BACKLOG

    def send(self, kind: str, **fields: object) -> None:
        self._outgoing.put({"kind": kind, **fields})

    def close(self) -> None:
        self._outgoing.put(None)
        self._control.close()

    def wait_closed(self) -> None:
        for thread in self._threads:
            thread.join()

    def _send_loop(self) -> None:
        while True:
            try:
                message = self._outgoing.get(timeout=HEARTBEAT_INTERVAL)
            except queue.Empty:
                message = {"kind": "beat"}
            if message is None:
                return
            try:
                self._control.send(**message)
            except OSError:
                return  # the listener will find out, after it has read what came before

    def _receive_loop(self) -> None:
        try:
            while True:
                message = self._control.expect(limit=MAX_LAUNCHER_MESSAGE)
                if message["kind"] != "beat":
                    self._on_message(message)
        except TimeoutError:
            reason = f"nothing came from it for {self._timeout:g} s (PYUCP_NODE_TIMEOUT)"
        except (ConnectionReset, ConnectionResetError, ConnectionAbortedError):
            reason = "its process has ended"
        except (OSError, UcpError) as error:
            reason = str(error)
        self.close()
        self._on_lost(reason)
