"""A pipe carries messages, each a list of frames, over one endpoint, and behaves as a socket does.

    active message:   header: | tag | last part? |    data: | count | each frame's length | the small frames |
    tagged messages:  | large frame |   | large frame |   ...

The active message must be eager, to be handled in order, so a long one is sent in *parts*. Each large frame lands in
memory of its own. After the first large frame, one receive stays posted ahead, so that a frame which overtakes the
active message's handler is not held as an unexpected message.

A pipe takes messages ahead of its reader, as a socket's buffer does, so a writer can write and close before anything is
read. Past `_READ_AHEAD` bytes it leaves the parts untaken, and the worker's flow control then holds the writer's sends
back.
"""

import asyncio
import contextlib
import secrets
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import pyucp
from pyucp.cluster.dask.loop_worker import AM_ID, LoopWorker

_HEADER: Final = struct.Struct("<Q?")
_WORD: Final = struct.Struct("<Q")

LARGE: Final = 32 * 1024  # A frame of at least this many bytes is sent as a tagged message.
_PART: Final = 512 * 1024  # One active message carries at most this many bytes.
_MOST_RECEIVES: Final = 64  # Only this many frames are received at once, however many the peer announces.

_READ_AHEAD: Final = 32 * 2**20
_MESSAGE_SIZE: Final = 512  # This is about what Python takes to keep a message, beside its frames.

_CLOSE_TIMEOUT: Final = 1.0
"""For this many seconds `close` waits for a busy peer's answer, and `abort` lets the pipe's sends go on."""

Opener = Callable[[Callable[[pyucp.Endpoint, pyucp.UcpError], None]], pyucp.Endpoint]
_Receive = pyucp.Request[pyucp.TagData]


def pack_frames(frames: Sequence[bytes | memoryview]) -> bytes:
    """Return the data of a message's active message: the number of frames, their lengths, and the small frames."""
    head = struct.pack(f"<{len(frames) + 1}Q", len(frames), *map(len, frames))
    return b"".join([head, *(frame for frame in frames if len(frame) < LARGE)])


def unpack_frames(data: memoryview) -> list[bytearray | int]:
    """Undo `pack_frames`. Return a copy of each small frame, and the length of each large one in its place."""
    count = int.from_bytes(data[: _WORD.size], "little")
    if (start := _WORD.size * (count + 1)) > len(data):
        raise pyucp.ProtocolError(f"the peer sent no message of Dask's: {len(data)} bytes cannot list {count} frames")
    lengths: tuple[int, ...] = struct.unpack_from(f"<{count}Q", data, _WORD.size)
    if start + sum(length for length in lengths if length < LARGE) != len(data):
        raise pyucp.ProtocolError("the peer sent no message of Dask's: its frames do not add up")
    return [bytearray(data[start : (start := start + length)]) if length < LARGE else length for length in lengths]


class _Message(NamedTuple):
    """This is an incoming message, which can be read once no frame is missing."""

    frames: list[Any]  # A large frame that has yet to come is represented by its length.
    missing: dict[int, int]  # This has the length of each frame that has yet to come, by its index.
    size: int  # The message counts for this many bytes against `_READ_AHEAD`.


_Slot = tuple[_Message, int]  # A slot is the message and the index at which a large frame belongs.


class Pipe:
    """This is one end of a pipe. `open_endpoint(on_error)` connects or accepts, and returns the endpoint.

    Once the pipe has ended, for whatever reason, `write` raises `BrokenPipeError`. So does `read`, when nothing is left
    to read.
    """

    def __init__(self, loop_worker: LoopWorker, open_endpoint: Opener) -> None:
        self.loop_worker = loop_worker
        # The tag is random because tags belong to the peer's whole worker, to which other pipes lead as well.
        self._tag = secrets.randbits(64)
        self._sending: set[pyucp.Request[None]] = set()
        self._peers_tag: int | None = None
        self._unposted: deque[_Slot] = deque()  # These large frames are announced, but have no receive yet.
        self._receiving: dict[_Receive, _Slot] = {}
        self._ahead: _Receive | None = None  # This receive is posted for a frame that is not announced yet.
        self._untaken: deque[pyucp.ActiveMessage] = deque()  # These parts wait for room in the inbox.
        self._parts = bytearray()  # This collects the parts of the current message.
        self._inbox: deque[_Message] = deque()  # These messages wait for the reader, or for their large frames.
        self._inbox_size = 0
        self.error: pyucp.UcpError | None = None  # This is what broke the pipe, if anything did.
        self._readable = asyncio.Event()
        self._why_ended: str | None = None
        self._closing = False  # This is true once this side has called `close` or `abort`.
        self._sent = asyncio.Event()  # This is set when the pipe is ending and the writer's buffers are free.
        self._released = asyncio.Event()  # This is set when the pipe has finished with the endpoint.
        self.endpoint = open_endpoint(lambda _, error: self._break(error))
        loop_worker.receivers[self.endpoint] = self._on_message
        loop_worker.hold(self)

    @property
    def closed(self) -> bool:
        """This is true once the pipe has ended and nothing more can be read from it."""
        return self._why_ended is not None and (self._closing or not self._has_message())

    def write(self, frames: list[bytes | memoryview]) -> int:
        """Post the sends of one message, and return its size in bytes. Large frames are in use until they have gone."""
        self._check_open()
        first, large = pack_frames(frames), [frame for frame in frames if len(frame) >= LARGE]
        sends = [
            self.endpoint.am_send(
                AM_ID,
                _HEADER.pack(self._tag, end >= len(first)),
                first[end - _PART : end],
                reply=True,
                protocol="eager",
            )
            for end in range(_PART, len(first) + _PART, _PART)
        ]
        sends += [self.endpoint.tag_send(frame, self._tag) for frame in large]
        self._sending.update(sends)
        for sent in sends:
            sent.add_done_callback(self._on_sent)
        return len(first) + sum(map(len, large))

    async def read(self) -> list[bytearray | memoryview]:
        """Wait for the next whole message, and return its frames.

        Each frame is writable and has memory of its own, since an array that is made of it may live long.
        """
        while not self._has_message():
            self._check_open()
            self._readable.clear()
            await self._readable.wait()
        message = self._inbox.popleft()
        self._inbox_size -= message.size
        self._take_parts()
        return message.frames

    async def close(self) -> None:
        """Deliver what was written, and disconnect."""
        self._begin_closing()
        await self._sent.wait()
        # After the timeout, the disconnect goes on in the background.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                await self._released.wait()

    def abort(self) -> None:
        """Close without waiting, from any thread. As on a socket, what was written has a chance to arrive."""
        self._why_ended = self._why_ended or "it was aborted"
        self.loop_worker.call(self._abort)

    def drop(self) -> None:
        """End the pipe at once, without delivering what is unsent."""
        self._end("its event loop has ended")
        self._take_parts()
        self.endpoint.close(force=True)
        self._release()

    def _has_message(self) -> bool:
        return bool(self._inbox) and not self._inbox[0].missing

    def _check_open(self) -> None:
        if self._why_ended is not None:
            raise BrokenPipeError(self._why_ended)

    # The methods below handle what the worker delivers and completes.

    def _on_sent(self, sent: pyucp.Request[None]) -> None:
        self._sending.discard(sent)
        if self._outcome(sent) is None:
            self._disconnect_if_sent()

    def _on_message(self, part: pyucp.ActiveMessage) -> None:
        self._untaken.append(part)
        self._take_parts()

    def _take_parts(self, *, all_of_them: bool = False) -> None:
        """Take the waiting parts while the inbox has room. A pipe that has ended takes all of them."""
        while self._untaken and (all_of_them or self._why_ended is not None or self._inbox_size < _READ_AHEAD):
            self._take_part(self._untaken.popleft())

    def _take_part(self, part: pyucp.ActiveMessage) -> None:
        """Take one part. If it completes an active message, queue the message and receive its large frames."""
        try:
            message = self._add_part(part)
        except pyucp.ProtocolError as error:
            self._untaken.clear()
            return self._break(error)
        if message is None:
            return None
        if self._why_ended is None:
            self._inbox.append(message)
            self._inbox_size += message.size
        # The large frames are received even if nobody will read them, or they would stay in the worker's queue.
        self._unposted += ((message, place) for place in message.missing)
        if self._released.is_set():
            self._stop_receiving()
        elif message.missing:
            self._post_receives()
        else:
            self._readable.set()

    def _add_part(self, part: pyucp.ActiveMessage) -> _Message | None:
        """Check a part and add it to the current message. Return the message if this was its last part."""
        if len(part.header) != _HEADER.size or part.data is None:
            raise pyucp.ProtocolError("the peer sent an active message that is none of Dask's")
        tag, last = _HEADER.unpack(part.header)
        if self._peers_tag not in (None, tag):
            raise pyucp.ProtocolError("the peer has changed the tag of its large frames")
        self._peers_tag = tag
        self._parts += part.data
        if not last:
            return None
        data, self._parts = self._parts, bytearray()
        frames = unpack_frames(memoryview(data))
        missing = {place: frame for place, frame in enumerate(frames) if isinstance(frame, int)}
        return _Message(frames, missing, _MESSAGE_SIZE + len(data) + sum(missing.values()))

    def _post_receives(self) -> None:
        while self._unposted and len(self._receiving) < _MOST_RECEIVES and not self._released.is_set():
            self._post_receive()

    def _post_receive(self) -> None:
        """Give the next announced frame the receive that was posted ahead, and post another ahead."""
        assert self._peers_tag is not None
        received = self.loop_worker.worker.tag_recv_alloc(self._peers_tag) if self._ahead is None else self._ahead
        self._ahead = self.loop_worker.worker.tag_recv_alloc(self._peers_tag)
        self._receiving[received] = self._unposted.popleft()
        if received.done:
            self._take(received)
        else:
            received.add_done_callback(self._on_received)

    def _on_received(self, received: _Receive) -> None:
        self._take(received)
        self._post_receives()

    def _take(self, received: _Receive) -> None:
        """Put a large frame that has arrived into its message."""
        message, place = self._receiving.pop(received)
        if (frame := self._outcome(received)) is None:
            return
        if frame.length != message.frames[place]:
            return self._break(pyucp.ProtocolError("a frame does not have the length that the peer said"))
        message.frames[place] = frame.data
        del message.missing[place]
        if not message.missing:
            self._readable.set()

    def _outcome(self, request: pyucp.Request[Any]) -> Any:
        """Return a finished request's result. If the request failed, break the pipe and return None."""
        try:
            return request.result()
        except pyucp.UcpError as error:
            return self._break(error)

    # The methods below end the pipe.

    def _abort(self) -> None:
        self._begin_closing()
        if self._sending:
            self.loop_worker.loop.call_later(_CLOSE_TIMEOUT, self.drop)

    def _begin_closing(self) -> None:
        """Refuse further writes, discard what is unread, and disconnect once the sends are done."""
        self._end("it was closed")
        self._closing = True
        self._inbox.clear()
        self._take_parts()
        self._disconnect_if_sent()

    def _disconnect_if_sent(self) -> None:
        if self._closing and not self._sending and not self._sent.is_set():
            self._sent.set()
            self.endpoint.close().add_done_callback(lambda _: self._release())

    def _break(self, error: pyucp.UcpError) -> None:
        """End the pipe because of an error."""
        self.error = self.error or error
        self._take_parts(all_of_them=True)  # What has come can still be read.
        self._end(str(error))
        self.drop()

    def _end(self, why: str) -> None:
        self._why_ended = self._why_ended or why
        self._readable.set()

    def _release(self) -> None:
        """Wake whoever waits in `close`, and stop keeping the worker open."""
        if not self._released.is_set():
            self._sent.set()
            self._released.set()
            self._stop_receiving()
            self.loop_worker.release(self)
            # The handler is removed only at the loop's next turn. It may still be due for a message of this round of
            # progress, whose large frames are queued.
            self.loop_worker.call_soon(lambda: self.loop_worker.receivers.pop(self.endpoint))

    def _stop_receiving(self) -> None:
        """Cancel the receives, after taking the frames that have already come."""
        while self._unposted and self._has_frame_come():
            self._post_receive()
        self._unposted.clear()
        ahead, self._ahead = self._ahead, None
        for received in [*self._receiving, ahead]:
            if received is not None:
                received.cancel()

    def _has_frame_come(self) -> bool:
        assert self._peers_tag is not None
        return (self._ahead is not None and self._ahead.done) or self.loop_worker.worker.tag_probe(
            self._peers_tag
        ) is not None
