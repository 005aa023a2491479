"""The receiving side of streams, which keeps a queue of bytes and a queue of receives for each link.

Usually one of the two queues is empty. Both have entries only when the first receive wants whole elements, and less
than one element has come. The queue of bytes is made of pieces, each of which is what the receives have left of one
frame.

A task may be cancelled while it awaits a receive that has taken bytes. So that no byte is lost, the receive then gives
them back: it copies them into a stash, which is a buffer of our own, and that becomes the first piece of the queue.
"""

import copy
import functools
from collections import deque
from typing import Final

from pyucp.base.errors import Canceled, UcpError, interruption
from pyucp.dt.generic import Generic
from pyucp.dt.iterator import DataIterator, finish
from pyucp.proto.engine import Engine
from pyucp.proto.flow.budget import ENTRY_SIZE, Account, OverLimit
from pyucp.proto.flow.wire import Family
from pyucp.proto.link import Link, LinkPart
from pyucp.proto.request import Reclaim, Request
from pyucp.proto.stash import allocate
from pyucp.proto.transfer import NO_DATA
from pyucp.stream.wire import STREAM_DATA
from pyucp.tracing.trace import StreamReceivePosted
from pyucp.transports.base import Origin

_PAYLOAD: Final = slice(STREAM_DATA.size, None)


class StreamReceive(Request[int]):
    """The request of one `stream_recv`, whose result is the number of bytes that it has taken.

    With `waitall` it takes bytes until its buffer is full. Otherwise it completes as soon as there is a whole element,
    with as many whole elements as are there and fit.
    """

    __slots__ = ("buffer", "data", "element_size", "filled", "stream", "waitall")

    def __init__(self, stream: "Stream", data: DataIterator, element_size: int, waitall: bool) -> None:
        Request.__init__(self, stream.link.engine)
        self.stream = stream
        self.data = data
        self.element_size = element_size
        self.waitall = waitall
        self.filled = 0  # The receive has taken so many bytes.
        self.buffer: DataIterator | None = None  # This is the user's buffer while `data` is a stash in its place.

    def _cancel(self) -> bool:
        """Cancel the receive, unless it has already taken bytes, which would be lost."""
        if self.done or self.filled:
            return False
        self.abort(Canceled(f"the {self._describe()} was canceled"))
        self.stream.serve()  # The next receive may be content with the bytes that were too few for this one.
        self._engine.driver.settle()
        return True

    def abort(self, error: UcpError) -> None:
        """Fail the receive with a copy of `error`, whose `length` says how many bytes are in the buffer."""
        if not self.done:
            if error is self.stream.link.error:
                self.stream.link.engine.losses.forget(self.stream.link.id)
            error = copy.copy(error)  # Other requests share the link's error, and must not see this one's length.
            error.__dict__ = vars(error) | {"length": self.filled}  # With Dask imported, a copy shares its dict.
            self.waitall = False  # This lets `_fill_receives` pass over the receive if it stays in the queue.
            self.end(error)
        self.stream.prune()

    def end(self, error: UcpError | None) -> None:
        """Finish the request. If it has been filling a stash, copy that to the user's buffer first."""
        if self.buffer is not None:
            self.buffer[: self.filled] = self.data[: self.filled]
            self.data, self.buffer = self.buffer, None
        if not isinstance(self.data, memoryview):
            error = finish(self.data, error)
        self.data = NO_DATA
        self._finish(self.filled, error)
        self.stream.link.operations.pop(self, None)

    def _prepare_to_give_back(self) -> object:
        return self.data if self.buffer is None else self.buffer

    def _give_back(self, buffer: DataIterator | None) -> Reclaim | None:
        """Return the bytes taken to the stream, because the awaiting task has been cancelled.

        Bytes can go back only to the very front of the stream, so the result is None if a later receive has taken any.
        Otherwise it is a function that posts this request again, for a task that awaits it once more.
        """
        stream = self.stream
        if not self.done:
            buffer = self.data if self.buffer is None else self.buffer
        if buffer is None or isinstance(buffer, Generic) or stream.last_filled is not self:
            return None
        if self.buffer is None:
            stash = allocate(self.filled if self.done else len(buffer))
            stash[: self.filled] = buffer[: self.filled]
        else:
            stash = self.data[:]
        filled, self.buffer = self.filled, None
        if not self.done:
            stream.receives.popleft()
            stream.link.operations.pop(self, None)
        self.data, self.filled = NO_DATA, 0
        self._end_given_back()
        stream.put_back(stash, filled)

        def reclaim(at_once: bool) -> bool:
            ready = not self.waitall or stream.size >= len(buffer)
            if stream.last_filled is not self or stream.receives or not stream.size or (at_once and not ready):
                return False
            self._reopen()
            self.data = buffer
            stream.enqueue(self)
            return True

        return reclaim

    def _describe(self) -> str:
        return f"stream_recv on {self._engine.name} from {self.stream.link.peer}"

    def _stage(self) -> str:
        if next(each for each in self.stream.receives if not each.done) is not self:
            return "waiting behind an earlier receive"
        wanted = len(self.data) if self.waitall else self.element_size
        return f"waiting for the peer to send; it has {self.filled + self.stream.size} of the {wanted} bytes it needs"


class Stream(LinkPart):
    """The receiving end of one link's stream: the bytes that are unread, and the receives that wait for more."""

    unread: dict["Stream", None]  # `Streams` shares this set of the streams that its next poll is to report.

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.size = 0  # The pieces hold so many bytes.
        self.receives: deque[StreamReceive] = deque()  # Aborted ones may remain here; see `prune`.
        self.last_filled: StreamReceive | None = None  # This receive has the bytes that were taken last.
        self._aborted = 0  # So many receives have been aborted since `prune` last rebuilt the queue.
        self._pieces: deque[memoryview] = deque()
        self._stash: tuple[memoryview, memoryview] | None = None  # `put_back` leaves its stash and piece here.
        self._account: Account | None = None  # This pays for the pieces, once any have had to be kept.
        self._charged = 0  # The account has been charged so many bytes for them.

    def __del__(self) -> None:
        """Return to the budget the room of bytes that nobody can read: their link has ended and has been dropped."""
        driver = self.link.engine.driver
        if self._charged and self._account is not None and driver.follows_collector:
            driver.defer(functools.partial(self._account.release, self._charged))

    def post(self, data: DataIterator, element_size: int, waitall: bool) -> StreamReceive:
        """Make a receive and queue it. One with an empty buffer completes at once."""
        link, receive = self.link, StreamReceive(self, data, element_size, waitall)
        if (trace := link.engine.trace) is not None:
            trace.emit(StreamReceivePosted, trace.number(receive), link.id, len(data), waitall)
        if len(data):
            self.enqueue(receive)
        else:
            receive.end(None)
        return receive

    def enqueue(self, receive: StreamReceive) -> None:
        """Queue a receive and serve it. If the link has ended, the receive fails unless the queued bytes satisfy it."""
        self._adopt_stash(receive)
        self.link.operations[receive] = None
        self.receives.append(receive)
        if self.size:
            self.serve()
        if self.link.error is not None:
            receive.abort(self.link.error)

    def _adopt_stash(self, receive: StreamReceive) -> None:
        """Let a receive go on filling the stash of one that was cancelled, and copy it only when it is full.

        A loop of timeouts around one long receive would otherwise copy all that has come so far, twice, at each turn.
        """
        if self._stash is None:
            return
        (stash, piece), self._stash = self._stash, None
        untouched = self._pieces and self._pieces[0] is piece and not self.receives
        if untouched and receive.waitall and len(piece) < len(stash) == len(receive.data):
            self._pieces.popleft()
            self.size -= len(piece)
            receive.buffer, receive.data, receive.filled, self.last_filled = receive.data, stash, len(piece), receive

    def put_back(self, stash: memoryview, filled: int) -> None:
        """Return the first `filled` bytes of a stash to the front of the stream."""
        self._stash = stash, stash[:filled]
        self._pieces.appendleft(self._stash[1])
        self.size += filled
        self.unread[self] = None
        self.serve()

    def add(self, payload: memoryview, origin: Origin) -> None:
        """Give the payload of a frame to the waiting receives, and keep a copy of what they leave."""
        size = len(payload)
        if not size:
            return
        if self.receives and not self.size and size == len((receive := self.receives[0]).data) and not receive.filled:
            # Most often the two sides agree on the size, and then nothing needs to be queued.
            receive.data[:size] = payload
            receive.filled, self.last_filled = size, receive
            self.receives.popleft().end(None)
            return
        self.serve(payload, origin)

    def serve(self, payload: memoryview | None = None, origin: Origin | None = None) -> None:
        """Move queued bytes into the waiting receives, after queueing the payload of a new frame if there is one.

        A stream must never go on past a gap, so any exception here fails the link.
        """
        try:
            if payload is not None:
                self._pieces.append(payload)
                self.size += len(payload)
            self._fill_receives()
            if origin is not None and self._pieces:
                self._keep_rest(origin)
        except OverLimit as error:
            self.link.fail(error)  # No later bytes may follow the gap.
            raise
        except BaseException as exception:  # Nobody can tell which bytes are missing now, so none may be read.
            self._discard()
            self.link.fail(interruption(exception))
            raise

    def _fill_receives(self) -> None:
        """Give queued bytes to the receives in order, and complete each one that is satisfied."""
        receives = self.receives
        while receives and self.size:
            receive = receives[0]
            count = min(len(receive.data) - receive.filled, self.size)
            if not receive.waitall:
                count -= count % receive.element_size
                if not count:
                    if not receive.done:
                        return
                    receives.popleft()
                    continue
            self._move(count, receive)
            self._release_taken()
            if receive.filled == len(receive.data) or not receive.waitall:
                receives.popleft().end(None)

    def prune(self) -> None:
        """Remove aborted receives from the queue, after one more has been aborted.

        Finding one in the middle would take a scan. So those at the ends go at once, and the others when they may be
        half of the queue, which keeps the cost of many cancellations linear.
        """
        receives = self.receives
        self._aborted += 1
        while receives and receives[0].done:
            receives.popleft()
        while receives and receives[-1].done:
            receives.pop()
        if self._aborted > len(receives) // 2:
            self.receives, self._aborted = deque(each for each in receives if not each.done), 0

    def take_piece(self) -> bytes | None:
        """Give the first piece of the queue, for `stream_recv_data`, or None if there is none or a receive is waiting.

        Once the link has ended and the queue is empty, this raises the link's error.
        """
        if self.receives:
            return None
        if not self._pieces:
            if self.link.error is not None:
                self.link.engine.losses.forget(self.link.id)
                raise self.link.error.with_traceback(None)
            return None
        piece = self._pieces.popleft()
        self.size -= len(piece)
        self.last_filled = None
        self._release_taken()
        return piece.obj if isinstance(piece.obj, bytes) and len(piece.obj) == len(piece) else bytes(piece)

    def has_unread_data(self) -> bool:
        return self.size > 0

    def on_endpoint_closed(self, error: UcpError) -> None:
        """Drop the unread bytes and fail the waiting receives, because the user has closed the endpoint."""
        self._discard()
        while self.receives:
            self.receives[-1].abort(error)

    def _keep_rest(self, origin: Origin) -> None:
        """Replace the last piece by a copy, since the frame is only lent, and charge the sender for it."""
        endpoint = self.link.handle
        if endpoint is not None and endpoint.closed:  # A link can outlive its endpoint.
            self._discard()
            return
        rest = self._pieces.pop()
        self.size -= len(rest)
        self._release_taken()
        account = self._account = self._account or self.link.engine.budget.accounts[Family.STREAM][origin]
        account.charge(ENTRY_SIZE + len(rest))
        self._charged += ENTRY_SIZE + len(rest)
        self._pieces.append(memoryview(bytes(rest)))
        self.size += len(rest)
        self.unread[self] = None

    def _discard(self) -> None:
        """Drop every unread byte."""
        self.size = 0
        self._pieces.clear()
        self.unread.pop(self, None)
        self._release_taken()

    def _release_taken(self) -> None:
        """Give the sender back the room of the pieces that are no longer kept."""
        taken = self._charged - self.size - ENTRY_SIZE * len(self._pieces)
        if taken > 0 and self._account is not None:
            self._charged -= taken
            self._account.release(taken)

    def _move(self, count: int, receive: StreamReceive) -> None:
        """Copy `count` bytes from the front of the queue into a receive's buffer."""
        pieces, data, start = self._pieces, receive.data, receive.filled
        stop = receive.filled = start + count
        self.size -= count
        self.last_filled = receive
        while start < stop:
            piece = pieces.popleft()
            if len(piece) > stop - start:
                pieces.appendleft(piece[stop - start :])
                piece = piece[: stop - start]
            data[start : start + len(piece)] = piece
            start += len(piece)


class Streams:
    """Hands each frame to its link's `Stream`, and knows which streams have new bytes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._unread: dict[Stream, None] = {}  # These streams have got bytes since the last poll.

    def of(self, link: Link) -> Stream:
        """Give the link's stream, and make it if the link has none yet."""
        stream = link.parts.get(Stream)
        if stream is None:
            stream = link.part(Stream)
            stream.unread = self._unread
        return stream  # type: ignore[return-value]

    def poll(self) -> list[Link]:
        """Give the links that have got bytes since the last poll and still hold some, for `stream_poll`.

        A link for which the user has no endpoint yet is left for a later poll.
        """
        named = [stream for stream in self._unread if stream.link.handle is not None]
        for stream in named:
            del self._unread[stream]
        return [stream.link for stream in named if stream.size]

    def on_data(self, frame: memoryview, origin: Origin) -> None:
        """Handle a STREAM_DATA frame. It is dropped if the link that it names has gone."""
        (link_id,) = STREAM_DATA.parse(frame)
        if (link := self._engine.links.find(link_id)) is not None:
            self.of(link).add(frame[_PAYLOAD], origin)
