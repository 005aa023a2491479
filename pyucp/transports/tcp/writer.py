"""Writes frames to a socket, in as few system calls as it can.

The first frame after a progress round goes at once, so a ping-pong never waits. Those that follow it are
held until the next round, or until there are enough to keep the peer busy, and then go in one call.
A held frame is reported as unfinished, so its sender knows that it must still make progress.

Once the stream may hold part of a frame that will never be finished, nothing more is written to it.
"""

import errno
import os
import socket
import sys
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any, Final, Protocol

from pyucp.base.driver import Driver
from pyucp.base.status import INPROGRESS, OK, Status
from pyucp.transports.base import Completion, Payload
from pyucp.transports.tcp.sockets import is_from_system

_MOST_BYTES: Final = 2**20
_BATCH: Final = 24  # frames: one call for so many costs little, and the peer works on them while more are made
_MOST_BUFFERS: Final = 512  # in one call; the systems' limit is 1024

_send_one: Final[Any] = socket.socket.send if sys.platform == "win32" else os.write  # which is the cheaper call


class WriterOwner(Protocol):
    def watch_writable(self, on_writable: Callable[[], object] | None) -> None: ...

    def on_drained(self) -> None:
        """All that was queued has been written."""

    def on_broken(self, cause: BaseException) -> None:
        """Nothing more can be written. May be called from inside a send."""


class FrameWriter:
    def __init__(self, sock: socket.socket, driver: Driver, owner: WriterOwner) -> None:
        self._socket = sock
        self._handle: Any = sock if sys.platform == "win32" else sock.fileno()
        self._driver = driver
        self._owner = owner
        self._send_many = getattr(sock, "sendmsg", None) or (lambda buffers: sock.send(b"".join(buffers)))
        self.queue: deque[Payload] = deque()
        self.full = False  # the owner should queue no more until `on_drained`
        self._queued = 0  # bytes ever queued
        self._written = 0  # how many of those have been written
        self._completions: deque[tuple[int, Completion]] = deque()  # each is due when so many have been
        self._last_round = -1  # in which a frame with a completion went at once
        self._scheduled = False
        self._blocked = False  # the socket is full, and watched for room
        self._stopped = False

    def send(self, frame: bytes, completion: Completion | None = None) -> Status:
        try:
            if not self.queue and (self._driver.round != self._last_round or completion is None) and not self._stopped:
                try:
                    sent = _send_one(self._handle, frame)
                except OSError as error:
                    sent = self._nothing_sent(error)
                if completion is not None:
                    self._last_round = self._driver.round
                if sent == len(frame):
                    return OK
                frame = frame[sent:]
            self.queue.append(frame)
            return self._queued_frame(len(frame), completion, completion is None or len(self.queue) == _BATCH)
        except BaseException as exception:
            self._break(exception)
            raise

    def send_borrowed(self, header: bytes, payload: Payload, completion: Completion) -> Status:
        try:
            at_once = not self.queue and self._driver.round != self._last_round
            self._last_round = self._driver.round
            self.queue += header, payload
            return self._queued_frame(len(header) + len(payload), completion, at_once)
        except BaseException as exception:
            self._break(exception)
            raise

    def disown(self) -> None:
        """Give back every borrowed buffer, and call no completion. What is queued still goes."""
        self._completions.clear()
        if self.queue:
            self.queue = deque([b"".join(self.queue)])

    def stop(self) -> None:
        self._stopped = True
        self._completions.clear()
        self.queue.clear()

    def _queued_frame(self, size: int, completion: Completion | None, at_once: bool) -> Status:
        self._queued += size
        if at_once and not self._blocked:
            self._write()
            if not self.queue and not self._stopped:
                return OK  # any frames that went with it have a round scheduled already, for their completions
        if completion is not None:
            self._completions.append((self._queued, completion))
        if self._queued - self._written >= _MOST_BYTES or len(self.queue) >= _MOST_BUFFERS:
            self.full = True
        if not self._scheduled and not self._blocked:
            self._scheduled = True
            self._driver.call_soon(self._progress)
        return INPROGRESS

    def _progress(self) -> None:
        if self._stopped:
            return
        try:
            self._scheduled = False
            self._write()
            completions = self._completions
            while True:
                if not completions or completions[0][0] > self._written:
                    break
                completions.popleft()[1]()
            if self._stopped:
                return
            if self._blocked != bool(self.queue):
                self._blocked = not self._blocked
                self._owner.watch_writable(self._progress if self._blocked else None)
            if not self.queue:
                self.full = False
                self._owner.on_drained()
        except BaseException as exception:
            self._break(exception)
            raise

    def _write(self) -> None:
        queue = self.queue
        if not queue or self._stopped:
            return
        try:
            sent = self._send_many(islice(queue, _MOST_BUFFERS))
        except OSError as error:
            sent = self._nothing_sent(error)
        self._written += sent
        if self._written == self._queued:
            queue.clear()
            return
        while sent and sent >= len(queue[0]):
            sent -= len(queue.popleft())
        if sent:
            queue[0] = memoryview(queue[0])[sent:]

    def _nothing_sent(self, error: OSError) -> int:
        if not is_from_system(error):
            raise error
        if error.errno == errno.ENOTCONN:  # what systems other than Linux say until a connect has ended
            if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._break(OSError(code, os.strerror(code)))
        elif not isinstance(error, BlockingIOError):
            self._break(error)
        return 0

    def _break(self, cause: BaseException) -> None:
        if not self._stopped:
            self.stop()
            self._owner.on_broken(cause)
