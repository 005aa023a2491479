"""Buffers in order over one endpoint, with the manners of a socket.

Each buffer is an active message, numbered in its header, since a small one can finish before a large one sent earlier.
A large one goes by rendezvous straight into memory of its own, and is fetched as soon as it is announced. So a
writer never waits for the peer to read, and what it wrote before it closed can be read afterwards.
"""

import asyncio
import struct
from collections.abc import Callable
from typing import Any, Final

import pyucp
from pyucp.cluster.dask.hub import AM_ID, Hub

_NUMBER: Final = struct.Struct("<Q")

_GOODBYE_TIMEOUT: Final = 1.0
"""Seconds for which `close` waits for a busy peer's answer. The closing goes on afterwards, unwatched."""

Opener = Callable[[Callable[[pyucp.Endpoint, pyucp.UcpError], None]], pyucp.Endpoint]


class Pipe:
    """`open_endpoint(on_error)` connects or accepts. `allocate(length)` gives the memory for a large buffer."""

    def __init__(self, hub: Hub, open_endpoint: Opener, allocate: Callable[[int], memoryview]) -> None:
        self.hub = hub
        self._allocate = allocate
        self._why_ended: str | None = None
        self._written = 0
        self._sending: set[pyucp.Request[None]] = set()
        self._read = 0
        self._arrived: dict[int, memoryview] = {}
        self._readable = asyncio.Event()
        self._closing = False
        self._released = asyncio.Event()
        self._sent = asyncio.Event()  # the pipe is closing, and the user's buffers are free
        self.endpoint = open_endpoint(lambda _, error: self._break(error))
        hub.receivers[self.endpoint] = self._on_message
        hub.hold(self)

    @property
    def closed(self) -> bool:
        return self._why_ended is not None and self._read not in self._arrived

    def check_open(self) -> None:
        if self._why_ended is not None:
            raise BrokenPipeError(self._why_ended)

    def write(self, buffer: Any) -> None:
        """The buffer is in use until the peer has it."""
        self.check_open()
        sent = self.endpoint.am_send(AM_ID, _NUMBER.pack(self._written), buffer, reply=True)
        self._written += 1
        self._sending.add(sent)
        sent.add_done_callback(self._on_sent)

    async def read(self) -> memoryview:
        while (buffer := self._arrived.pop(self._read, None)) is None:
            self.check_open()
            self._readable.clear()
            await self._readable.wait()
        self._read += 1
        return buffer

    async def close(self) -> None:
        """Deliver what was written, and disconnect."""
        self._begin_closing()
        await self._sent.wait()
        try:
            await asyncio.wait_for(self._released.wait(), _GOODBYE_TIMEOUT)
        except TimeoutError:
            pass

    def abort(self) -> None:
        """Close without waiting. As on a socket, what was written has its chance to arrive, but no promise."""
        self._why_ended = self._why_ended or "it was aborted"
        self.hub.call(self._abort)

    def drop(self) -> None:
        self._end("its event loop has ended")
        self.endpoint.close(force=True)
        self._release()

    def _abort(self) -> None:
        self._begin_closing()
        if self._sending:
            self.hub.loop.call_later(_GOODBYE_TIMEOUT, self.drop)

    def _begin_closing(self) -> None:
        self._end("it was closed")
        self._arrived.clear()
        if not self._closing:
            self._closing = True
            self._disconnect_if_sent()

    def _disconnect_if_sent(self) -> None:
        if self._closing and not self._sending and not self._sent.is_set():
            self._sent.set()
            self.endpoint.close().add_done_callback(lambda _: self._release())

    def _on_sent(self, sent: pyucp.Request[None]) -> None:
        self._sending.discard(sent)
        try:
            sent.result()
        except pyucp.UcpError as error:
            self._break(error)
        else:
            self._disconnect_if_sent()

    def _on_message(self, message: pyucp.ActiveMessage) -> None:
        if self._closing:
            return message.decline()
        if len(message.header) != _NUMBER.size:
            return self._break(pyucp.ProtocolError("the peer is not Dask's pyucp:// backend"))
        (number,) = _NUMBER.unpack(message.header)
        if message.data is not None:
            return self._keep(number, memoryview(message.data))
        try:
            buffer = self._allocate(message.length)
        except (MemoryError, ValueError, OverflowError):
            return self._break(pyucp.NoMemory(f"there is no memory for a frame of {message.length} bytes"))

        def on_fetched(fetched: pyucp.Request[int]) -> None:
            try:
                fetched.result()
            except pyucp.UcpError as error:
                self._break(error)
            else:
                self._keep(number, buffer)

        message.recv(buffer).add_done_callback(on_fetched)

    def _keep(self, number: int, buffer: memoryview) -> None:
        if not self._closing:
            self._arrived[number] = buffer
            self._readable.set()

    def _break(self, error: pyucp.UcpError) -> None:
        self._end(str(error))
        self.drop()

    def _end(self, why: str) -> None:
        self._why_ended = self._why_ended or why
        self._readable.set()

    def _release(self) -> None:
        self.hub.receivers.pop(self.endpoint, None)
        self.hub.release(self)
        self._sent.set()
        self._released.set()
