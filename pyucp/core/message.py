"""The result of a probe: a tagged message that has arrived and that no receive has taken (`ucp_tag_message_h`)."""

from __future__ import annotations

import functools

from pyucp.base.errors import InvalidParam
from pyucp.core.worker_base import WorkerBase
from pyucp.dt.buffers import Buffer, iterate
from pyucp.proto.request import Request
from pyucp.tag.arrivals import Arrival
from pyucp.tag.match import TAG_MASK_FULL
from pyucp.tag.receive import TagInfo, TagReceive


class Message:
    """A message that `Worker.tag_probe` has found. `sender_tag` is its tag, and `length` its whole size in bytes."""

    def __init__(self, worker: WorkerBase, arrival: Arrival, removed: bool) -> None:
        self.sender_tag = arrival.tag
        self.length = arrival.length
        self._worker = worker
        self._removed = removed
        self._arrival = arrival if removed else None  # A removed message is held here until it is received.

    def recv(self, buffer: Buffer) -> Request[TagInfo]:
        """Receive a message that was probed with `remove=True`, as `MPI_Imrecv` does. This can be done only once."""
        worker = self._worker
        with worker._driver.lock:
            worker._check_open()
            if not self._removed:
                raise InvalidParam("the message is still in the queue; probe with remove=True to receive it this way")
            if (arrival := self._arrival) is None:
                raise InvalidParam(f"the message with tag {self.sender_tag:#x} has been received already")
            receive = TagReceive(worker._tags, iterate(buffer, True), arrival.tag, TAG_MASK_FULL)
            self._arrival = None
            worker._tags.post(receive, arrival)
            worker._driver.announce_finished()
            worker._driver.settle()
        return receive

    def __del__(self) -> None:
        """Discard a removed message that was never received. Its sender might otherwise wait for ever."""
        if self._arrival is not None and self._worker._driver.follows_collector:
            # The collector may run in the middle of matching, so the work is put off.
            self._worker._driver.defer(functools.partial(_discard, self._worker, self._arrival))

    def __repr__(self) -> str:
        return f"Message(sender_tag={self.sender_tag}, length={self.length})"


def _discard(worker: WorkerBase, arrival: Arrival) -> None:
    if not worker._closed:
        worker._tags.discard(arrival)
