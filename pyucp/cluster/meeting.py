"""Every rank waits until all have come: a dissemination barrier, of ceil(log2(size)) rounds.

    round k:    rank - 2**k  --news-->  rank  --news-->  rank + 2**k        (modulo the size)

After round k a rank has heard, directly or not, from the 2**(k+1) - 1 ranks before it.

Ranks count their meetings, and the count is in the tag, so several may be under way. Leaving the World is a
meeting too, in the same count. The news says whether anyone has come to leave, and whether anyone has come to
stay: so a barrier that some rank will never enter ends, and can name that rank.
"""

import struct
from collections.abc import Callable
from typing import Any

import attrs

import pyucp
from pyucp.cluster import tags

NEWS = struct.Struct("<ii")
NOBODY = -1


@attrs.frozen
class Attendance:
    """The highest rank that came to leave, and the highest that came for a barrier; or `NOBODY`."""

    leaving: int
    staying: int


class Meeting:
    """One rank's part in one meeting. `outcome` gives the `Attendance`, which is the same on every rank."""

    def __init__(
        self,
        worker: pyucp.Worker,
        endpoint: Callable[[int], pyucp.Endpoint],
        *,
        rank: int,
        size: int,
        count: int,
        leaving: bool,
    ) -> None:
        self._worker = worker
        self._endpoint = endpoint
        self._rank = rank
        self._size = size
        self._count = count
        self._known = Attendance(rank, NOBODY) if leaving else Attendance(NOBODY, rank)
        self._distance = 1
        self._news = bytearray(NEWS.size)
        self.outcome: pyucp.Promise[Attendance] = pyucp.Promise(worker, explain=self.explain)
        self._start_round()

    def explain(self) -> str:
        if self._distance >= self._size:
            return "every rank has come"
        return (
            f"rank {self._rank} of {self._size} is in round {self._distance.bit_length()}, sending to rank "
            f"{self._dest} and receiving from rank {self._source}; some rank has not come yet"
        )

    @property
    def _source(self) -> int:
        return (self._rank - self._distance) % self._size

    @property
    def _dest(self) -> int:
        return (self._rank + self._distance) % self._size

    def _tag(self, source: int) -> int:
        # No two rounds have the same source, so the tag need not hold the round.
        return tags.pack(tags.Purpose.MEETING, source, self._count)

    def _start_round(self) -> None:
        if self._distance >= self._size:
            self.outcome.set_result(self._known)
            return
        try:
            news = NEWS.pack(self._known.leaving, self._known.staying)
            sent = self._endpoint(self._dest).tag_send(news, self._tag(self._rank))
            self._heard = self._worker.tag_recv(self._news, self._tag(self._source))
        except pyucp.UcpError as error:
            self._fail(self._dest, error)
            return
        # The send is waited for too: a rank that went back to computing with it unsent would hold up the rest.
        sent.add_done_callback(self._on_sent)

    def _on_sent(self, sent: pyucp.Request[Any]) -> None:
        try:
            sent.result()
        except pyucp.UcpError as error:
            self._heard.cancel()
            self._fail(self._dest, error)
        else:
            self._heard.add_done_callback(self._on_heard)

    def _on_heard(self, heard: pyucp.Request[pyucp.TagInfo]) -> None:
        try:
            length = heard.result().length
            if length != NEWS.size:
                raise pyucp.ProtocolError(f"its message has {length} bytes, not {NEWS.size}")
        except pyucp.UcpError as error:
            self._fail(self._source, error)
            return
        leaving, staying = NEWS.unpack(self._news)
        self._known = Attendance(max(leaving, self._known.leaving), max(staying, self._known.staying))
        self._distance *= 2
        self._start_round()

    def _fail(self, peer: int, cause: pyucp.UcpError) -> None:
        error = type(cause)(f"rank {self._rank} could not meet rank {peer}: {cause}")
        error.status = cause.status
        self.outcome.set_error(error)
