"""The ranks of a job, as one of them sees them."""

import operator
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Final, Self

import attrs

import pyucp
from pyucp.cluster import tags
from pyucp.cluster.meeting import NOBODY, Attendance, Meeting

ANY: Final = -(2**31)
"""As a source or a tag, matches any. It is not -1, so that `rank - 1` on rank 0 is an error and not a wildcard."""


@attrs.frozen
class RecvInfo:
    """What `World.recv` received. The length is in bytes."""

    source: int
    tag: int
    length: int


class World:
    """Sends, receives and barriers between the workers at `addresses`, of which `worker` is number `rank`.

    `pyucp.cluster.join` makes one for a launched job. One made directly leaves its worker open when it closes.
    """

    def __init__(self, worker: pyucp.Worker, rank: int, addresses: Sequence[bytes]) -> None:
        self._worker = worker
        self._addresses = tuple(addresses)
        if not 1 <= len(self._addresses) <= tags.MAX_SIZE:
            raise pyucp.InvalidParam(f"a World needs 1 to {tags.MAX_SIZE} addresses, not {len(self._addresses)}")
        self._rank = self._check_rank("rank", rank)
        self._endpoints: dict[int, pyucp.Endpoint] = {}
        self._meeting_count = 0
        self._departure: pyucp.Promise[None] | None = None
        self._closed = False

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return len(self._addresses)

    @property
    def worker(self) -> pyucp.Worker:
        return self._worker

    def __repr__(self) -> str:
        return f"<World rank {self._rank} of {self.size}{', closed' if self._closed else ''}>"

    def endpoint(self, rank: int) -> pyucp.Endpoint:
        """The endpoint to a rank, which may be this one. It is made on first use, and again if it was closed."""
        self._check_open()
        return self._endpoint(self._check_rank("rank", rank))

    def send(self, buffer: Any, dest: int, tag: int = 0) -> pyucp.Request[None]:
        """Send to rank `dest`. The request is done when the buffer may be used again."""
        self._check_open()
        wire_tag = tags.pack(tags.Purpose.MESSAGE, self._rank, _check_tag(tag))
        return self._endpoint(self._check_rank("dest", dest)).tag_send(buffer, wire_tag)

    def recv(self, buffer: Any, source: int = ANY, tag: int = ANY) -> pyucp.Request[RecvInfo]:
        """Receive the earliest message that matches. Those from one rank match in the order sent."""
        self._check_open()
        any_source, any_tag = _integer("source", source) == ANY, _integer("tag", tag) == ANY
        wire_tag = tags.pack(
            tags.Purpose.MESSAGE,
            0 if any_source else self._check_rank("source", source),
            0 if any_tag else _check_tag(tag),
        )
        mask = tags.PURPOSE_MASK | (0 if any_source else tags.SOURCE_MASK) | (0 if any_tag else tags.NUMBER_MASK)
        posted = self._worker.tag_recv(buffer, wire_tag, mask)

        def explain() -> str:
            sender = "any rank" if any_source else f"rank {source}"
            wanted = "any tag" if any_tag else f"tag {tag}"
            return f"rank {self._rank} is receiving a message from {sender} with {wanted}"

        received: pyucp.Promise[RecvInfo] = pyucp.Promise(self._worker, explain=explain, on_cancel=posted.cancel)
        posted.add_done_callback(lambda posted: _finish_receive(posted, received))
        return received

    def barrier(self) -> pyucp.Request[None]:
        """Done when every rank has entered its barrier of the same count. Fails if one has left in its place."""
        self._check_open()
        number = self._meeting_count + 1
        meeting = self._meet(leaving=False)
        passed: pyucp.Promise[None] = pyucp.Promise(
            self._worker, explain=lambda: f"barrier {number}: {meeting.explain()}"
        )

        def on_met(outcome: pyucp.Request[Attendance]) -> None:
            try:
                if (gone := outcome.result().leaving) != NOBODY:
                    raise pyucp.ConnectionReset(
                        f"rank {gone} closed its World without entering barrier {number}; "
                        "every rank must call barrier() the same number of times"
                    )
            except pyucp.UcpError as error:
                passed.set_error(error)
            else:
                passed.set_result(None)

        meeting.outcome.add_done_callback(on_met)
        return passed

    def leave(self) -> pyucp.Request[None]:
        """The waiting part of `close`, as a request: done when this rank's sends are out and every rank has left.

        For asyncio, and for a thread that runs several ranks. No operation may be posted afterwards.
        """
        if self._departure is not None:
            return self._departure
        self._check_open()
        step: pyucp.Request[Any] = self._worker.flush()
        departure: pyucp.Promise[None] = pyucp.Promise(
            self._worker, explain=lambda: f"closing the World needs every rank: {step.explain()}"
        )

        def advance(finished: pyucp.Request[Any]) -> None:
            nonlocal step
            try:
                result = finished.result()
            except pyucp.UcpError as error:
                departure.set_error(error)
                return
            if isinstance(result, Attendance) and result.staying == NOBODY:
                departure.set_result(None)
            else:  # after the flush, or after a meeting that was some rank's barrier
                step = self._meet(leaving=True).outcome
                step.add_done_callback(advance)

        self._departure = departure
        step.add_done_callback(advance)
        return departure

    def close(self, timeout: float | None = None) -> None:
        """Serve the other ranks until all have closed. After an error or a timeout the World is closed all the same."""
        if self._closed:
            return
        try:
            self.leave().wait(timeout)
        except BaseException as exception:
            self._end(exception)
            raise
        self._end(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if exception is None or (isinstance(exception, SystemExit) and exception.code in (None, 0)):
            self.close()
        else:
            self._end(exception)  # the others may be waiting for this rank, so it must not wait for them

    def _end(self, failure: BaseException | None) -> None:
        if not self._closed:
            self._closed = True
            self._release(failure)

    def _release(self, failure: BaseException | None) -> None:
        """Give up what this World owns. The worker is its caller's."""

    def _endpoint(self, rank: int) -> pyucp.Endpoint:
        endpoint = self._endpoints.get(rank)
        if endpoint is None or endpoint.closed:
            endpoint = self._endpoints[rank] = self._worker.connect(self._addresses[rank])
        return endpoint

    def _meet(self, *, leaving: bool) -> Meeting:
        self._meeting_count += 1
        return Meeting(
            self._worker, self._endpoint, rank=self._rank, size=self.size, count=self._meeting_count, leaving=leaving
        )

    def _check_open(self) -> None:
        if self._closed or self._departure is not None:
            raise pyucp.InvalidParam(f"rank {self._rank} has closed this World")

    def _check_rank(self, name: str, value: int) -> int:
        rank = _integer(name, value)
        if not 0 <= rank < len(self._addresses):
            shown = "ANY" if rank == ANY else rank
            raise pyucp.InvalidParam(f"{name} is {shown}, but this World's ranks are 0 to {self.size - 1}")
        return rank


def _integer(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None


def _check_tag(value: int) -> int:
    tag = _integer("tag", value)
    if not 0 <= tag <= tags.MAX_TAG:
        raise pyucp.InvalidParam(f"tag is {'ANY' if tag == ANY else tag}, but a World's tags are 0 to 2**31 - 1")
    return tag


def _finish_receive(posted: pyucp.Request[pyucp.TagInfo], received: pyucp.Promise[RecvInfo]) -> None:
    """Restate the outcome of a tag receive in ranks and World tags."""
    try:
        info = posted.result()
    except pyucp.MessageTruncated as error:
        source, tag = tags.unpack(error.sender_tag or 0)
        message = (
            f"the message from rank {source} with tag {tag} has {error.length} bytes, more than the buffer holds, "
            "and was dropped; receive into a larger buffer"
        )
        received.set_error(pyucp.MessageTruncated(message, sender_tag=tag, length=error.length))
    except pyucp.UcpError as error:
        received.set_error(error)
    else:
        received.set_result(RecvInfo(*tags.unpack(info.sender_tag), info.length))
