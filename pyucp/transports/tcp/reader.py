"""Cuts what a socket delivers into frames.

One read fills a ring, and every whole frame in it is handled. When it ends in the middle of a large frame, the
layer above may name a destination, and the rest of that payload is read straight there.

The ring belongs to the interface, so an idle connection holds no buffer: only an unfinished frame is kept.
"""

import itertools
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Final

from pyucp.base.errors import ProtocolError
from pyucp.transports.base import AM_ID_COUNT, MAX_HEADER_SIZE, Handler, Origin, Placement, Receiver
from pyucp.transports.tcp.sockets import quiet_reader
from pyucp.transports.tcp.wire import FRAME

_HEAD_SIZE: Final = FRAME.size + MAX_HEADER_SIZE
_SMALLEST_PLACED: Final = 16384  # below this, copying from the ring costs less than one more system call
_MOST_READS: Final = 64  # in one round, so that one large message does not starve the other connections

_unpack_frame: Final = FRAME.unpack_from


class RawBytesFollow(Exception):
    """Raised by the handler of a frame that is followed by bytes outside any frame, to say where they belong."""

    def __init__(self, length: int, placement: Placement) -> None:
        self.length = length
        self.placement = placement


class FrameReader:
    """`handlers` has an entry for every id. Its owner may replace it between two frames.

    `on_exception` gets `EOFError` at the end of the stream, and whatever the socket or a handler raises.
    """

    def __init__(
        self,
        sock: socket.socket,
        ring: memoryview,
        receiver: Receiver,
        origin: Origin,
        handlers: Sequence[Handler],
        on_exception: Callable[[BaseException], object],
    ) -> None:
        self.handlers = handlers
        self.may_place = False
        self._socket = sock
        self._read_into = quiet_reader(sock)
        self._ring = ring
        self._ring_reads: Iterator[int | None] = map(self._read_into, itertools.repeat(ring))
        self._receiver = receiver
        self._origin = origin
        self._on_exception = on_exception
        self._kept = b""
        self._placement: Placement | None = None
        self._placed = 0
        self._to_place = 0

    def read(self) -> bool:
        """False if there was nothing to read."""
        try:
            if self._kept or self._placement:
                return self._resume()
            # A signal's exception can strike as a call returns, but not as an iterator does. So Ctrl-C never
            # leaves it in doubt whether an idle read took something, and cannot cost a waiting worker its peer.
            for end in self._ring_reads:
                if end is None:
                    return False
                if end >= 5:
                    am_id, length = _unpack_frame(self._ring)
                    if length + 5 == end and am_id < AM_ID_COUNT:  # one whole frame, as in a ping-pong
                        self.handlers[am_id](self._ring[5:end], self._origin)
                        return True
                elif not end:
                    raise EOFError
                self._handle_frames(end)
                return True
            return False
        except BaseException as exception:
            self._on_exception(exception)
        return True

    def stop(self, ignore: Sequence[Handler]) -> None:
        self.handlers = ignore
        self.may_place = False
        self._placement = None
        self._read_into, self._ring_reads = lambda view: None, iter(())  # the descriptor's number may soon be another's

    def _resume(self) -> bool:
        """Go on with an unfinished frame."""
        if self._placement is None:
            kept = len(self._kept)
            self._ring[:kept] = self._kept
            count = self._read_into(self._ring[kept:])
            if count is None:
                return False
            if not count:
                raise EOFError
            self._kept = b""
            self._handle_frames(kept + count)
            return True
        for reads in range(_MOST_READS):
            try:
                if self._placement is None or not self._read_in_place(self._placement):
                    break
            except BlockingIOError:
                return reads > 0
        return True

    def _handle_frames(self, end: int) -> None:
        ring, start = self._ring, 0
        while (body := start + 5) <= end:
            am_id, length = _unpack_frame(ring, start)
            start = body + length
            if start > end:
                self._begin_frame(am_id, length, body - 5, end)
                return
            try:
                self.handlers[am_id](ring[body:start], self._origin)
            except RawBytesFollow as raw:
                start = self._begin_raw(raw.length, raw.placement, start, end)
            if start == end:
                return
        self._kept = bytes(ring[start:end])

    def _begin_raw(self, length: int, placement: Placement, start: int, end: int) -> int:
        """Gives the place in the ring at which frames go on."""
        here = min(length, end - start)
        if placement.view is not None:
            placement.view[:here] = self._ring[start : start + here]
        if here == length:
            placement.on_landed()
        else:
            self._placement, self._placed, self._to_place = placement, here, length - here
        return start + here

    def _begin_frame(self, am_id: int, length: int, start: int, end: int) -> None:
        ring = self._ring
        if length > len(ring) - FRAME.size:
            raise ProtocolError(
                f"a frame of {length} bytes is over the limit of {len(ring) - FRAME.size};"
                " if the peer's segments are that large, raise UCX_TCP_RX_SEG_SIZE here too"
            )
        head = ring[start + FRAME.size : end]
        placement = None
        if self.may_place and am_id < AM_ID_COUNT and end - start >= _HEAD_SIZE and length >= _SMALLEST_PLACED:
            placement = self._receiver.place(am_id, head, length, self._origin)
        if placement is None:
            self._kept = bytes(ring[start:end])
            return
        self._placement, self._placed, self._to_place = placement, len(head) - placement.header_size, length - len(head)
        if placement.view is not None:
            placement.view[: self._placed] = head[placement.header_size :]

    def _read_in_place(self, placement: Placement) -> bool:
        """True if the payload is complete. The same call fetches the head of the next frame, where it can."""
        ring, wanted = self._ring, self._to_place
        if placement.view is None:
            count = self._socket.recv_into(ring[:wanted])
        elif hasattr(self._socket, "recvmsg_into"):
            count = self._socket.recvmsg_into((placement.view[self._placed :], ring[:_HEAD_SIZE]))[0]
        else:
            count = self._socket.recv_into(placement.view[self._placed :])
        if not count:
            raise EOFError
        if count < wanted:
            self._placed += count
            self._to_place -= count
            return False
        self._placement = None
        placement.on_landed()
        self._handle_frames(count - wanted)
        return True
