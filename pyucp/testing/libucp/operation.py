"""The handle on one of libucp's requests."""

from collections.abc import Sequence
from typing import Any

from pyucp.base.status import Status
from pyucp.testing.libucp.child.channel import Fields, Payload
from pyucp.testing.libucp.process import ChildProcess

Data = Payload | Sequence[Payload]  # a list or tuple goes as an iov
Room = int | Sequence[int]  # the size of a receive buffer, or of each piece of an iov


class Operation:
    """A request in the child. Once it is done, the attributes that its kind fills in are valid."""

    def __init__(self, child: ChildProcess, command: str, payload: Payload = b"", **arguments: Any) -> None:
        self.command = command
        self.data = bytearray()  # what a receive or a get brought
        self.length = 0  # of the message; more than the buffer holds if it was truncated
        self.sender_tag: int | None = None
        self.value: int | None = None  # what an atomic fetched
        self._status: int = Status.INPROGRESS
        self._child = child
        self._key = child.new_key(self._finish)
        child.call(command, payload, self._key, **arguments)

    def __repr__(self) -> str:
        return f"<libucp {self.command}: {self._status!r}>"

    @property
    def status(self) -> int:
        """The `ucs_status_t`, as a `pyucp.Status` where there is a name for it."""
        if self._status == Status.INPROGRESS:
            self._child.poll()
        return self._status

    @property
    def done(self) -> bool:
        return self.status != Status.INPROGRESS

    def cancel(self) -> bool:
        """Calls `ucp_request_cancel`, and tells whether that took effect."""
        return bool(self._child.call("cancel", operation=self._key)[0]["canceled"])

    def _finish(self, fields: Fields, data: bytearray) -> None:
        del self._child.sinks[self._key]
        self._status = named_status(fields["status"])
        self.data = data
        self.length = fields.get("length", len(data))
        self.sender_tag = fields.get("sender_tag")
        self.value = fields.get("value")


def named_status(code: int) -> int:
    return Status(code) if code in set(Status) else code


def flatten(data: Data) -> tuple[bytes, Room]:
    """The bytes to send, and how the child is to lay them out."""
    if isinstance(data, list | tuple):
        pieces = [memoryview(piece).tobytes() for piece in data]
        return b"".join(pieces), [len(piece) for piece in pieces]
    whole = data if isinstance(data, bytes) else memoryview(data).tobytes()  # type: ignore[arg-type]
    return whole, len(whole)


def unsigned(name: str, value: int, bits: int = 64) -> int:
    """ctypes would cut an oversized number silently."""
    if not 0 <= value < 1 << bits:
        raise ValueError(f"{name} is {value}; it must be from 0 to 2**{bits} - 1")
    return int(value)
