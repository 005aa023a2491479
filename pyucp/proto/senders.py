"""The two shapes that most protocols have: one frame, or a run of fragments. A subclass gives the headers."""

import abc
import enum
from collections.abc import Iterator
from typing import Any, ClassVar, Final

from pyucp.base.linear import Linear
from pyucp.base.status import INPROGRESS, NO_RESOURCE, OK
from pyucp.dt.generic import Generic, PackFailed
from pyucp.proto.cost import data_cost
from pyucp.proto.protocol import BCOPY_PRIORITY, ZCOPY_PRIORITY, Candidate, Protocol, Query
from pyucp.proto.transfer import Transfer
from pyucp.transports.base import Payload

# Seconds, as libucp assumes (`UCX_PROTO_OVERHEAD`). Beside a lane's overhead they only break ties.
_SINGLE_OVERHEAD: Final = 5e-9
_MULTI_OVERHEAD: Final = 10e-9


class Copying(enum.Enum):
    """How a payload gets from the user's buffer to the transport."""

    SHORT = "short"  # copied, with the least set-up; contiguous data only
    BCOPY = "bcopy"  # packed into the transport's own buffer
    ZCOPY = "zcopy"  # lent to the transport


class Sender(Protocol):
    """Sends data in frames on the active-message lane."""

    copying: ClassVar[Copying]
    header_size: ClassVar[int]  # of its largest header
    multi: ClassVar[bool]
    needs_remote_id: ClassVar[bool] = False
    may_inline: ClassVar[bool] = False  # its family has an inline send of the same frame
    expected: ClassVar[bool] = False  # the receiver is known to have a buffer ready

    def __init__(self, frame_size: int) -> None:
        self.frame_size = frame_size
        self.zcopy = self.copying is Copying.ZCOPY
        if self.may_inline and not self.zcopy:
            self.inline_size = frame_size - self.header_size

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        lane, settings = query.lanes.am, query.settings
        if not cls._takes(query):
            return
        send, overhead = query.copy, _MULTI_OVERHEAD if cls.multi else 0.0
        match cls.copying:
            case Copying.SHORT:
                frame_size, threshold, priority = lane.max_short, None, 0
            case Copying.BCOPY:
                frame_size, threshold, priority = lane.max_bcopy, settings.bcopy_thresh, BCOPY_PRIORITY
                overhead = overhead or _SINGLE_OVERHEAD
            case Copying.ZCOPY:
                frame_size, threshold, priority = lane.max_zcopy, settings.zcopy_thresh, ZCOPY_PRIORITY
                send = Linear(lane.device.zcopy_overhead)
        cost = data_cost(
            lane.device,
            fragment=frame_size - cls.header_size,
            multi=cls.multi,
            overhead=overhead,
            send=send,
            receive=query.copy * (1 if cls.expected else 1 + lane.device.unexpected_copies),
        )
        yield Candidate(cls(frame_size), cost, threshold, priority)

    @classmethod
    def _takes(cls, query: Query) -> bool:
        if cls.copying is Copying.ZCOPY and cls.multi:
            return query.datatype is not Generic
        return cls.copying is Copying.BCOPY or query.contiguous


class SingleFragment(Sender):
    multi = False
    am_id: ClassVar[int]

    @abc.abstractmethod
    def header(self, transfer: Any) -> bytes: ...

    def payload(self, transfer: Any) -> Payload:
        packed: Payload = transfer.data[:]
        return packed

    def progress(self, transfer: Transfer) -> bool:
        link = transfer.link
        if self.needs_remote_id and not link.has_remote_id():
            return False
        try:
            payload = self.payload(transfer)
        except PackFailed as failure:
            transfer.give_up(failure.error)
            return True
        if self.zcopy:
            status = link.am.am_zcopy(self.am_id, self.header(transfer), payload, transfer.release)
        else:
            status = link.am.am_send(self.am_id, self.header(transfer), payload, transfer.release)
        if status is OK:
            # The buffer is free, though the peer may have seen nothing yet.
            transfer.release()
        return status is not NO_RESOURCE


class MultiFragment(Sender):
    multi = True

    @abc.abstractmethod
    def header(self, transfer: Any) -> tuple[int, bytes]:
        """The frame id and header of the fragment at `transfer.offset`. Asked again if that is refused."""

    def trailer(self, transfer: Any) -> bytes:
        """What follows the payload in that fragment. Joining it on costs a copy."""
        return b""

    def progress(self, transfer: Transfer) -> bool:
        link, data, length, release = transfer.link, transfer.data, transfer.length, transfer.release
        if self.needs_remote_id and not link.has_remote_id():
            return False
        send = link.am.am_zcopy if self.zcopy else link.am.am_send
        while True:
            am_id, header = self.header(transfer)
            trailer = self.trailer(transfer)
            end = min(transfer.offset + self.frame_size - len(header) - len(trailer), length)
            try:
                payload = data[transfer.offset : end]
            except PackFailed as failure:
                transfer.give_up(failure.error)
                return True
            status = send(am_id, header, b"".join((payload, trailer)) if trailer else payload, release)
            if status is NO_RESOURCE:
                return False
            if status is INPROGRESS:
                transfer.holds += 1
            transfer.offset = end
            if end == length:
                release()
                return True
