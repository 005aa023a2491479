"""The two shapes that most sending protocols have: one frame, or a run of fragments.

These base classes estimate the cost and drive the lane (`proto_single.c`, `proto_multi.c`). A protocol that inherits
from one supplies only its headers, and says how its payload is copied.
"""

import abc
import enum
import typing
from collections.abc import Iterator
from typing import ClassVar, Final, TypeVar

from pyucp.base.linear import Linear
from pyucp.base.status import INPROGRESS, NO_RESOURCE, OK, Status
from pyucp.dt.generic import Generic, PackFailed
from pyucp.dt.memory_types import DeviceMemory
from pyucp.proto.cost import PerfType, data_cost
from pyucp.proto.engine import Installs
from pyucp.proto.flow.budget import ENTRY_SIZE
from pyucp.proto.flow.window import Credit
from pyucp.proto.lane import LaneConfig, LaneType
from pyucp.proto.link import Link
from pyucp.proto.plug_in_header import own_headers
from pyucp.proto.protocol import BCOPY_PRIORITY, ZCOPY_PRIORITY, Candidate, Operation, Protocol, Query, Unfit
from pyucp.proto.rails import Rails
from pyucp.proto.transfer import Transfer
from pyucp.transports.base import MAX_HEADER_SIZE, Completion, Payload

# The fragments of these operations each name their message and offset, so they may be spread over several rails.
_SPREAD: Final = (
    Operation.TAG_SEND,
    Operation.TAG_SEND_SYNC,
    Operation.AM_SEND,
    Operation.AM_SEND_REPLY,
    Operation.AM_SEND_EAGER,
    Operation.AM_SEND_EAGER_REPLY,
)


# An inline send never calls these steps of a protocol.
_SKIPPED_INLINE: Final = frozenset({"progress", "envelope", "payload", "header", "trailer"})

Served = TypeVar("Served", bound=Transfer)
Envelope = TypeVar("Envelope")


class Copying(enum.Enum):
    """How a payload gets from the user's buffer to the transport."""

    SHORT = "short"  # Contiguous data is copied, with the least set-up.
    BCOPY = "bcopy"  # The data is packed into the transport's own buffer.
    ZCOPY = "zcopy"  # The transport reads the user's buffer itself, and says when it is done with it.


class FrameSender(abc.ABC, typing.Generic[Envelope]):
    """A protocol that can build a whole message's frame without a transfer, so that small messages can go inline.

    The inline send calls `send_frame` alone. So a subclass that overrides any other step of sending is not run inline,
    unless it sets `may_inline` again to say that its change does not concern contiguous data.
    """

    name: ClassVar[str]
    may_inline: ClassVar[bool] = False
    inline_size: int  # This is the size of the longest message that it sends inline, or -1.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if vars(cls).keys() & _SKIPPED_INLINE and "may_inline" not in vars(cls):
            cls.may_inline = False

    @abc.abstractmethod
    def send_frame(self, link: Link, envelope: Envelope, payload: Payload, completion: Completion) -> Status:
        """Put one message on the link's `am` lane as one frame, and give the channel's answer."""


class Sender(Protocol[Served], Installs):
    """A protocol that sends data in frames.

    The first frame goes on the `am` lane, which keeps messages in order. Later ones may go on other rails.
    """

    copying: ClassVar[Copying]
    header_size: ClassVar[int]  # This is the size of the protocol's largest header.
    multi: ClassVar[bool]  # It can cut a message into fragments.
    needs_remote_id: ClassVar[bool] = False  # Its header names the peer's link, so it must wait for wireup.
    expected: ClassVar[bool] = False  # The receiver is known to have a buffer ready, so no copy is kept there.
    rails: Rails | None = None  # This is set only if the protocol uses several lanes.

    def __init__(self, frame_size: int) -> None:
        self.frame_size = frame_size
        self.zcopy = self.copying is Copying.ZCOPY
        inline = isinstance(self, FrameSender) and self.may_inline and not self.zcopy
        self.inline_size: int = frame_size - self.header_size if inline else -1

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        """Offer one instance, whose cost follows from the lane's figures and from how the payload is copied."""
        settings, profile = query.settings, query.profile
        if not cls._takes(query):
            raise Unfit("the buffer is not contiguous")
        rails = cls._rails(query)
        device, send, overhead = rails.device, query.copy, profile.multi if cls.multi else 0.0
        match cls.copying:
            case Copying.SHORT:
                threshold, priority = None, 0
            case Copying.BCOPY:
                threshold, priority, overhead = settings.bcopy_thresh, BCOPY_PRIORITY, overhead or profile.single
            case Copying.ZCOPY:
                threshold, priority, send = settings.zcopy_thresh, ZCOPY_PRIORITY, Linear(device.zcopy_overhead)
        # If only completion counts, a copied send is over at once. A lent buffer comes back when the peer has answered.
        until_completion, lent = query.perf_type is PerfType.FAST_COMPLETION, cls.copying is Copying.ZCOPY
        copies = 1 if cls.expected else 1 + profile.unexpected * device.unexpected_copies
        cost = data_cost(
            device,
            fragment=rails.fragment - cls.header_size,
            multi=cls.multi,
            overhead=overhead,
            send=send,
            receive=None if until_completion else query.copy * copies,
            trips=2 if until_completion and lent else 1,
            on_wire=lent or not until_completion,
        )
        protocol = cls(cls._frame_size(query.lanes.am))
        if len(rails.rails) > 1:
            protocol.rails, protocol.carrier = rails, str(rails)
        yield Candidate(protocol, cost, threshold, priority)

    @classmethod
    def _frame_size(cls, lane: LaneConfig) -> int:
        """Give the largest frame, header included, that a lane takes by this kind of copying. 0 means none."""
        return {Copying.SHORT: lane.max_short, Copying.BCOPY: lane.max_bcopy, Copying.ZCOPY: lane.max_zcopy}[
            cls.copying
        ]

    @classmethod
    def _rails(cls, query: Query) -> Rails:
        """Choose the lanes for the fragments. The `am` lane is always the first."""
        lanes, count = query.lanes, 1
        if not cls._frame_size(lanes.am):
            raise Unfit(f"{lanes.am.device} has no am_{cls.copying.value}")
        # A generic buffer stays on one lane, because the user's `unpack` may count on being called in order. So do a
        # plug-in's own frames: it delivers a message at the last fragment, which a later message must not overtake.
        if cls.multi and query.datatype is not Generic and not own_headers(cls):
            if query.operation in _SPREAD:
                count = query.settings.max_eager_rails
            elif query.operation is Operation.RNDV_SEND:
                count = query.settings.max_rndv_rails
        others = [lane for lane in lanes.of_type(LaneType.AM_BW) if lane and cls._frame_size(lanes.lanes[lane])]
        return Rails.choose(query, [0, *others], count, limit=cls._frame_size, keep_first=True)

    @classmethod
    def _takes(cls, query: Query) -> bool:
        """Say whether this kind of copying can handle the query's datatype."""
        if cls.copying is Copying.ZCOPY and cls.multi:
            return not issubclass(query.datatype, Generic | DeviceMemory)
        return cls.copying is Copying.BCOPY or query.contiguous


class SingleFragment(Sender[Served], FrameSender[Envelope]):
    """Sends a message in one frame. A subclass says what the message's envelope is, and builds the frame."""

    multi = False

    @abc.abstractmethod
    def envelope(self, transfer: Served) -> Envelope:
        """Give what `send_frame` needs to know of the transfer beside its data, such as its tag."""

    def payload(self, transfer: Served) -> Payload:
        """Pack the user's buffer into a run of bytes. An inline send has such a run already."""
        return transfer.data[:]

    def progress(self, transfer: Served) -> bool:
        """Send the transfer's one frame. The transfer ends now, or when the channel has got the frame out."""
        link = transfer.link
        if self.needs_remote_id and not link.has_remote_id():
            return False
        try:
            payload = self.payload(transfer)
        except PackFailed as failure:
            transfer.give_up(failure.error)
            return True
        status = self.send_frame(link, self.envelope(transfer), payload, transfer.release)
        if status is OK:
            # The buffer is free, though the peer may have seen nothing yet.
            transfer.release()
        return status is not NO_RESOURCE


class MultiFragment(Sender[Served]):
    """Sends a message as a run of fragments, each as long as its lane allows. A subclass gives their headers."""

    multi = True
    pays_by_fragment: ClassVar[bool] = False  # It spends credit on each fragment, so a send may be of any length.

    @abc.abstractmethod
    def header(self, transfer: Served) -> tuple[int, bytes]:
        """Give the frame id and header of the fragment at `transfer.offset`. A refused fragment is asked for again."""

    def trailer(self, transfer: Served) -> bytes:
        """Give the bytes that follow the payload in that fragment. Joining them on costs a copy."""
        return b""

    def progress(self, transfer: Served) -> bool:
        """Send fragments from `transfer.offset` on, until the message ends or a lane has no room."""
        link, data, length, release = transfer.link, transfer.data, transfer.length, transfer.release
        if self.needs_remote_id and not link.has_remote_id():
            return False
        send = link.am.am_zcopy if self.zcopy else link.am.am_send
        rails, frame_size, turn_end = self.rails, self.frame_size, length
        window = link.part(Credit).window_for(transfer.operation) if self.pays_by_fragment else None
        while True:
            if rails is not None:
                rail, turn_end = rails.cut(transfer.offset, length, MAX_HEADER_SIZE)
                channel, frame_size = link.lanes[rail.lane].channel, self._frame_size(rail.config)
                send = channel.am_zcopy if self.zcopy else channel.am_send
            am_id, header = self.header(transfer)
            trailer = self.trailer(transfer)
            end = min(transfer.offset + frame_size - len(header) - len(trailer), turn_end)
            if window is not None and not window.spend(transfer, ENTRY_SIZE + end - transfer.offset):
                return False
            try:
                payload = data[transfer.offset : end]
            except PackFailed as failure:
                transfer.give_up(failure.error)
                return True
            status = send(am_id, header, b"".join((payload, trailer)) if trailer else payload, release)
            if status is NO_RESOURCE:
                if window is not None:
                    window.refund(ENTRY_SIZE + end - transfer.offset)
                return False
            if status is INPROGRESS:
                transfer.holds += 1
            transfer.offset = end
            if end == length:
                release()
                return True
