"""What a rank and the coordinator say to each other: one JSON object a line, over one TCP connection.

    rank                                        coordinator
    join(job, rank, address)             -->
                                         <--    welcome(addresses), once all have joined; or refused(reason)
    leave(orderly)                       -->
                                         <--    noted

A rank waits for `noted`, so the launcher knows how a rank left before it, or any other rank, sees the consequences.
"""

import json
import socket
from typing import Any, TypeVar

from pyucp import ConnectionReset, ProtocolError, Rejected

RANK_VARIABLE = "PYUCP_RANK"
SIZE_VARIABLE = "PYUCP_SIZE"
COORDINATOR_VARIABLE = "PYUCP_COORDINATOR"
JOB_VARIABLE = "PYUCP_JOB"

MAX_MESSAGE = 64 * 1024
"""Bytes in a message that holds one address at most."""

Message = dict[str, Any]
T = TypeVar("T")


class Conversation:
    """One end of the connection. A broken socket raises `OSError`."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._lines = connection.makefile("rb")

    def say(self, kind: str, **fields: object) -> None:
        self.connection.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def expect(self, kind: str, limit: int = MAX_MESSAGE) -> Message:
        line = self._lines.readline(limit)
        if not line.endswith(b"\n"):
            if len(line) == limit:
                raise ProtocolError(f"a {kind} message is longer than {limit} bytes")
            raise ConnectionReset("the connection was closed")
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            raise ProtocolError(f"a {kind} message is not JSON") from None
        if field(message, "kind", str) == "refused":
            raise Rejected(field(message, "reason", str))
        if message["kind"] != kind:
            raise ProtocolError(f"expected a {kind} message")
        return dict(message)

    def close(self) -> None:
        self._lines.close()
        self.connection.close()


def field(message: object, name: str, kind: type[T]) -> T:
    value = message.get(name) if isinstance(message, dict) else None
    if type(value) is not kind:
        raise ProtocolError(f"a message has no {name} of type {kind.__name__}")
    return value


def parse_address(text: object) -> bytes:
    """A worker address, from hexadecimal. Its contents are checked when an endpoint is made from it."""
    try:
        if isinstance(text, str) and text:
            return bytes.fromhex(text)
    except ValueError:
        pass
    raise ProtocolError("a worker address is not hexadecimal text")
