"""The endpoints to the other ranks, and the news of which have gone.

A rank that dies is noticed by whoever has an endpoint to it. One that leaves stays connected until all have left, so
it has to say so; but only to those that ask, or every rank would need an endpoint to every other. These notices are
active messages, which `sharing.py` passes to the right World:

    WATCH    "I am waiting for a message from you"
    LEFT     the answer, if all that the leaver sent is known to have arrived
    LEAVING  the answer otherwise. UCP keeps no order between tags and active messages, so the leaver also sends an
             empty tagged message. When that one matches, those before it can be matched too
    BROKEN   "collective n cannot finish", and why. Whoever first hears it passes it on
"""

import enum
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

import pyucp
from pyucp.cluster.messages import tags
from pyucp.cluster.messages.shared_worker import AM_ID, SharedWorker, WorldId, not_a_notice

_NOTICE: Final = struct.Struct("<BIQ")  # kind, sender, a collective's number; text follows
LONGEST_TEXT: Final = 1000
_LAST_MESSAGE: Final = 0  # in place of a collective's number, which starts at 1


class Notice(enum.IntEnum):
    WATCH = 1
    LEFT = 2
    BROKEN = 3
    LEAVING = 4


def distances(size: int) -> Iterator[int]:
    """1, 2, 4 and so on: how far round the ring of ranks each round of a logarithmic algorithm reaches."""
    return (1 << power for power in range((size - 1).bit_length()))


def restate(cause: pyucp.UcpError, text: str) -> pyucp.UcpError:
    """The same kind of error, in other words."""
    error = type(cause)(text)
    error.status = cause.status
    return error


def disregard(request: pyucp.Request[Any]) -> None:
    """The callback for a request of the World's own whose end does not matter. With it, no error counts as untaken."""


def printable(text: bytes) -> str:
    """A peer's words, with nothing in them that a terminal would act on."""
    return "".join(each if each.isprintable() else " " for each in text[:LONGEST_TEXT].decode(errors="replace"))


class Peers:
    """The ranks of one World, as one of them sees them. It hears notices from `open` until `close`."""

    def __init__(self, shared: SharedWorker, world_id: WorldId, rank: int, addresses: Sequence[bytes]) -> None:
        self.worker = shared.worker
        self.rank = rank
        self.size = len(addresses)
        self.tag_space = world_id.tag_space(self.size)
        self.source = self.tag_space.first + rank  # what stands for this rank in the tags that it sends
        self.lost: dict[int, pyucp.UcpError] = {}
        self.gone: dict[int, pyucp.UcpError] = {}  # lost or left: no more messages will come from these
        self.all_arrived = False  # this rank has left, and a flush has confirmed all that it sent
        self.on_gone: list[Callable[[int], object]] = []
        self.on_broken: Callable[[int, str], object] = lambda number, why: None
        self._shared = shared
        self._world_id = world_id
        self._addresses = addresses
        self._endpoints: dict[int, pyucp.Endpoint] = {}
        self._ranks: dict[pyucp.Endpoint, int] = {}  # the reverse of `_endpoints`
        self._watched: set[int] = set()
        self._watchers: dict[int, None] = {}
        self._left = False
        self._last_messages: dict[int, pyucp.Request[pyucp.TagInfo]] = {}  # the receives for them, by rank

    def open(self) -> None:
        self._shared.add(self._world_id, self.size, self)

    def close(self) -> None:
        """Give the tags back. That is safe only once every rank has left, when no more messages can come."""
        self._shared.remove(self._world_id)

    def endpoint(self, rank: int) -> pyucp.Endpoint:
        endpoint = self._endpoints.get(rank)
        if endpoint is None or endpoint.closed:
            if endpoint is not None:
                self._ranks.pop(endpoint, None)
            endpoint = self._endpoints[rank] = self._shared.endpoint(self._addresses[rank])
            self._ranks[endpoint] = rank
        return endpoint

    def reach(self, rank: int) -> None:
        """See to it that the loss of a rank is noticed."""
        if rank not in self.lost:
            try:
                self.endpoint(rank)
            except pyucp.Unreachable as error:
                self._lose(rank, error)

    def watch(self, rank: int) -> None:
        """See to it that its leaving is noticed too."""
        self.reach(rank)
        if rank not in self._watched:
            self._watched.add(rank)
            self._tell(rank, Notice.WATCH)

    def announce_leaving(self) -> None:
        if not self._left:
            self._left = True
            for rank in self._watchers:
                self._answer(rank)

    def announce_broken(self, number: int, why: str) -> None:
        neighbours = {(self.rank + way * distance) % self.size for distance in distances(self.size) for way in (1, -1)}
        for rank in sorted((neighbours | set(self._endpoints)) - {self.rank}):
            self._tell(rank, Notice.BROKEN, number, why)

    def _answer(self, rank: int) -> None:
        # To wait for a flush would not do. It waits for sends that the watcher has no room for, and may never take.
        self._tell(rank, Notice.LEFT if self.all_arrived else Notice.LEAVING)
        if not self.all_arrived and rank not in self.lost:
            last = self.endpoint(rank).tag_send(b"", tags.pack(tags.COLLECTIVE, self.source, _LAST_MESSAGE))
            last.add_done_callback(disregard)

    def _await_last_message(self, rank: int) -> None:
        def on_done(last: pyucp.Request[pyucp.TagInfo]) -> None:
            del self._last_messages[rank]
            if last.status is pyucp.Status.OK:
                self._mark_left(rank)

        if rank not in self._last_messages and rank not in self.lost:
            tag = tags.pack(tags.COLLECTIVE, self.tag_space.first + rank, _LAST_MESSAGE)
            last = self._last_messages[rank] = self.worker.tag_recv(bytearray(), tag)
            last.add_done_callback(on_done)

    def _tell(self, rank: int, notice: Notice, number: int = 0, text: str = "") -> None:
        fixed = self._world_id.pack() + _NOTICE.pack(notice, self.rank, number)
        header = fixed + text.encode(errors="replace")[:LONGEST_TEXT]
        self.reach(rank)
        if rank not in self.lost:
            sent = self.endpoint(rank).am_send(AM_ID, header[: max(self.worker.max_am_header, len(fixed))])
            sent.add_done_callback(disregard)  # if the rank is lost, the endpoint says so

    def on_notice(self, packed: bytes) -> None:
        notice, rank, number = _NOTICE.unpack_from(packed) if len(packed) >= _NOTICE.size else (0, 0, 0)
        if rank >= self.size or notice not in tuple(Notice):
            raise not_a_notice()
        if notice == Notice.BROKEN:
            self.on_broken(number, printable(packed[_NOTICE.size :]))
        elif notice == Notice.LEFT:
            self._mark_left(rank)
        elif notice == Notice.LEAVING:
            self._await_last_message(rank)
        elif self._left:
            self._answer(rank)
        else:
            self._watchers[rank] = None

    def on_endpoint_error(self, endpoint: pyucp.Endpoint, error: pyucp.UcpError) -> None:
        if (rank := self._ranks.get(endpoint)) is not None:
            self._lose(rank, error)

    def _mark_left(self, rank: int) -> None:
        self._mark_gone(rank, pyucp.ConnectionReset(f"rank {rank} has closed its World"))

    def _lose(self, rank: int, cause: pyucp.UcpError) -> None:
        if (last := self._last_messages.get(rank)) is not None:
            last.cancel()
        self._mark_gone(rank, self.lost.setdefault(rank, restate(cause, f"rank {rank} is lost: {cause}")))

    def _mark_gone(self, rank: int, error: pyucp.UcpError) -> None:
        self.gone.setdefault(rank, error)
        for listener in self.on_gone:
            listener(rank)
