"""The two-sided operations that a test can measure: tagged messages, streams and active messages."""

import abc
from collections import deque
from typing import TYPE_CHECKING, Any, ClassVar, Final, NamedTuple

from pyucp import TAG_MASK_FULL, ActiveMessage, Endpoint, Memory, RemoteKey, Request
from pyucp.cli.perftest.waiter import Waiter

if TYPE_CHECKING:
    from pyucp.cli.perftest.catalog import Plan

# The stock program uses this tag, and the handler id below.
TAG: Final = 0x1337A880
AM_ID: Final = 1


class Regions(NamedTuple):
    """The mapped memory of both sides, in a one-sided test."""

    ours: Memory
    their_address: int
    their_key: RemoteKey


class Traffic(abc.ABC):
    """One kind of operation, with at most `plan.window` of them unfinished in each direction."""

    command: ClassVar[int]  # This is the operation's `ucx_perf_cmd_t`.
    sizes: ClassVar[range] = range(1 << 62)
    sizes_in_words: ClassVar[str] = "any number of"

    def __init__(self, plan: "Plan", endpoint: Endpoint, waiter: Waiter, regions: Regions | None) -> None:
        self.plan = plan
        self.worker = waiter.worker
        self.endpoint = endpoint
        self.waiter = waiter
        self.outgoing = memoryview(bytearray(plan.size))
        self.incoming = memoryview(bytearray(plan.size))
        self._sends: deque[Request[Any]] = deque()
        self._receives: deque[Request[Any]] = deque()

    @abc.abstractmethod
    def start_send(self, buffer: memoryview) -> Request[Any]:
        """Post one operation, and return its request."""

    def start_receive(self, buffer: memoryview) -> Request[Any]:
        """Post one receive. A subclass that replaces `receive` need not define this."""
        raise NotImplementedError

    def reset(self) -> None:  # noqa: B027
        """Prepare for a run. This is called before each run, while the peer sends nothing."""

    def send(self, buffer: memoryview) -> None:
        """Post a send, after waiting for the oldest if the window is full."""
        if len(self._sends) >= self.plan.window:
            self.waiter.finish(self._sends.popleft())
        self._sends.append(self.start_send(buffer))

    def receive(self, buffer: memoryview) -> None:
        """Post a receive, after waiting for the oldest if the window is full."""
        if len(self._receives) >= self.plan.window:
            self.waiter.finish(self._receives.popleft())
        self._receives.append(self.start_receive(buffer))

    def finish_sends(self) -> None:
        while self._sends:
            self.waiter.finish(self._sends.popleft())

    def finish_receives(self) -> None:
        while self._receives:
            self.waiter.finish(self._receives.popleft())


class Tags(Traffic):
    """Tagged messages. With -U each is probed for before its receive is posted, so that it is always unexpected."""

    command = 7

    def start_send(self, buffer: memoryview) -> Request[Any]:
        return self.endpoint.tag_send(buffer, TAG)

    def start_receive(self, buffer: memoryview) -> Request[Any]:
        mask = 0 if self.plan.wildcard else TAG_MASK_FULL
        if self.plan.probe_first:
            self.waiter.spin_until(lambda: self.worker.tag_probe(TAG, mask) is not None)
        return self.worker.tag_recv(buffer, TAG, mask)


class SyncTags(Tags):
    """Tagged messages whose sends complete only once they have been matched."""

    command = 8

    def start_send(self, buffer: memoryview) -> Request[Any]:
        return self.endpoint.tag_send(buffer, TAG, sync=True)


class Streams(Traffic):
    """Stream sends, received by `stream_recv`, or with `-r recv_data` by `stream_recv_data`."""

    command = 9
    sizes = range(1, 1 << 62)
    sizes_in_words = "1 or more"

    _lent = 0  # This counts the bytes that have been taken beyond the end of the last message.

    def start_send(self, buffer: memoryview) -> Request[Any]:
        return self.endpoint.stream_send(buffer)

    def receive(self, buffer: memoryview) -> None:
        if self.plan.lend_stream_data:
            self.waiter.spin_until(lambda: self._borrow(len(buffer)))
        else:
            self.waiter.finish(self.endpoint.stream_recv(buffer, waitall=True))

    def _borrow(self, length: int) -> bool:
        """Take data from the stream, and say whether a whole message of `length` bytes has now come."""
        while self._lent < length:
            if (piece := self.endpoint.stream_recv_data()) is None:
                return False
            self._lent += len(piece)
        self._lent -= length
        return True


class ActiveMessages(Traffic):
    """Active messages. The handler does the receiving, and `receive` only notes that one more message is due."""

    command = 0

    def __init__(self, plan: "Plan", endpoint: Endpoint, waiter: Waiter, regions: Regions | None) -> None:
        super().__init__(plan, endpoint, waiter, regions)
        self._header = bytes(plan.am_header)
        self._due = 0  # This counts the messages due, and is negative when the peer is ahead.
        self.worker.set_am_handler(AM_ID, self._handle)

    def start_send(self, buffer: memoryview) -> Request[Any]:
        return self.endpoint.am_send(AM_ID, self._header, buffer)

    def receive(self, buffer: memoryview) -> None:
        if self._due >= self.plan.window:
            self.waiter.spin_until(lambda: self._due < self.plan.window)
        self._due += 1
        while len(self._receives) > self.plan.window:
            self.waiter.finish(self._receives.popleft())

    def finish_receives(self) -> None:
        self.waiter.spin_until(lambda: self._due <= 0)
        super().finish_receives()

    def _handle(self, message: ActiveMessage) -> None:
        """Count a message, and receive its data if it came by rendezvous or if -y asks for a copy."""
        self._due -= 1
        # A stream's acknowledgement has one byte even if the messages have none, so an empty buffer gets no copy.
        if message.data is None or (self.plan.copy_am_data and self.incoming):
            self._receives.append(message.recv(self.incoming))
