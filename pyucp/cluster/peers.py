"""The endpoints to the other ranks, and the news of which have gone.

A rank that dies is noticed by whoever has an endpoint to it. One that leaves stays connected until all have left, so
it has to say so; but only to those that ask, or every rank would need an endpoint to every other. These notices are
active messages:

    WATCH    "I am waiting for a message from you"
    LEFT     the answer, once all that the leaver sent has arrived
    BROKEN   "collective n cannot finish", and why. Whoever first hears it passes it on
"""

import enum
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Final

import pyucp

AM_ID: Final = 0xFFF0

_NOTICE: Final = struct.Struct("<BIQ")  # kind, sender, a collective's number; text follows
_LONGEST_TEXT: Final = 1000


class Notice(enum.IntEnum):
    WATCH = 1
    LEFT = 2
    BROKEN = 3


def distances(size: int) -> Iterator[int]:
    """1, 2, 4 and so on: how far round the ring of ranks each round of a logarithmic algorithm reaches."""
    return (1 << power for power in range((size - 1).bit_length()))


def restate(cause: pyucp.UcpError, text: str) -> pyucp.UcpError:
    """The same kind of error, in other words."""
    error = type(cause)(text)
    error.status = cause.status
    return error


class Peers:
    def __init__(self, worker: pyucp.Worker, rank: int, addresses: Sequence[bytes]) -> None:
        self.worker = worker
        self.rank = rank
        self.size = len(addresses)
        self.lost: dict[int, pyucp.UcpError] = {}
        self.gone: dict[int, pyucp.UcpError] = {}  # lost or left: no more messages will come from these
        self.on_gone: list[Callable[[int], object]] = []
        self.on_broken: Callable[[int, str], object] = lambda number, why: None
        self._addresses = addresses
        self._endpoints: dict[int, pyucp.Endpoint] = {}
        self._watched: set[int] = set()
        self._watchers: list[int] = []
        self._left = False
        worker.set_am_handler(AM_ID, self._on_notice)

    def endpoint(self, rank: int) -> pyucp.Endpoint:
        endpoint = self._endpoints.get(rank)
        if endpoint is None or endpoint.closed:
            endpoint = self.worker.connect(self._addresses[rank], on_error=lambda _, error: self._lose(rank, error))
            self._endpoints[rank] = endpoint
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
        def on_flushed(flush: pyucp.Request[None]) -> None:
            if flush.status is pyucp.Status.OK:
                self._tell(rank, Notice.LEFT)

        self.reach(rank)
        if rank not in self.lost:
            # UCP keeps no order between tags and active messages, so the notice could overtake the last of them.
            self.endpoint(rank).flush().add_done_callback(on_flushed)

    def _tell(self, rank: int, notice: Notice, number: int = 0, text: str = "") -> None:
        header = _NOTICE.pack(notice, self.rank, number) + text.encode(errors="replace")[:_LONGEST_TEXT]
        self.reach(rank)
        if rank not in self.lost:
            self.endpoint(rank).am_send(AM_ID, header[: max(self.worker.max_am_header, _NOTICE.size)])

    def _on_notice(self, message: pyucp.ActiveMessage) -> None:
        header = bytes(message.header)
        if message.data is None:
            message.decline()  # the header is all there is
        notice, rank, number = _NOTICE.unpack_from(header) if len(header) >= _NOTICE.size else (0, 0, 0)
        if rank >= self.size or notice not in tuple(Notice):
            raise pyucp.ProtocolError(f"active message {AM_ID:#x} is for a World's notices, and this is not one")
        if notice == Notice.BROKEN:
            text = header[_NOTICE.size :].decode(errors="replace")
            self.on_broken(number, "".join(each if each.isprintable() else " " for each in text))
        elif notice == Notice.LEFT:
            self._mark_gone(rank, pyucp.ConnectionReset(f"rank {rank} has closed its World"))
        elif self._left:
            self._answer(rank)
        else:
            self._watchers.append(rank)

    def _lose(self, rank: int, cause: pyucp.UcpError) -> None:
        self._mark_gone(rank, self.lost.setdefault(rank, restate(cause, f"rank {rank} is lost: {cause}")))

    def _mark_gone(self, rank: int, error: pyucp.UcpError) -> None:
        self.gone.setdefault(rank, error)
        for listener in self.on_gone:
            listener(rank)
