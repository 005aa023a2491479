"""Tag offload, the sending side: the usual frames, sent so that the peer's device can match them.

Each protocol here costs the same as its counterpart in `send.py`, and is probed first. So it wins wherever both sides'
devices match tags. A message of several fragments has no offloaded protocol, and is matched in software.
"""

import abc
from collections.abc import Iterator

from pyucp.base.status import NO_RESOURCE, OK, Status
from pyucp.dt.generic import PackFailed
from pyucp.proto.flow.window import MessageSend
from pyucp.proto.lane import LaneType
from pyucp.proto.protocol import Candidate, Operation, Query, Unfit
from pyucp.proto.senders import Copying, Sender
from pyucp.rndv.wire import RTS
from pyucp.tag.send import EagerSync, TagRendezvous
from pyucp.tag.wire import EAGER_ONLY, SYNC_ONLY


def _require_tag_lane(query: Query) -> None:
    """Raise `Unfit` unless the `am` lane matches tags. On another lane, a message could overtake an earlier one."""
    if LaneType.TAG not in query.lanes.am.types:
        raise Unfit("the am lane does not match tags")


class _Offloaded(Sender[MessageSend]):
    """Sends a message as one frame through `Channel.tag_send`, which shows its tag to the peer's device."""

    multi = False

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        _require_tag_lane(query)
        return super().probe(query)

    @abc.abstractmethod
    def header(self, send: MessageSend) -> tuple[int, bytes]:
        """Give the frame's id and header."""

    def progress(self, send: MessageSend) -> bool:
        assert send.tag is not None
        if self.needs_remote_id and not send.link.has_remote_id():
            return False
        try:
            payload = send.data[:]
        except PackFailed as failure:
            send.give_up(failure.error)
            return True
        am_id, header = self.header(send)
        status = send.link.am.tag_send(send.tag, am_id, header, payload, send.release)
        if status is OK:
            send.release()
        return status is not NO_RESOURCE


class _OffloadedEager(_Offloaded):
    operations = (Operation.TAG_SEND,)
    header_size = EAGER_ONLY.size

    def header(self, send: MessageSend) -> tuple[int, bytes]:
        return EAGER_ONLY.am_id, EAGER_ONLY.pack(send.tag)


class OffloadedShort(_OffloadedEager):
    name = "egr/offload/short"
    description = "eager offloaded short"
    copying = Copying.SHORT


class OffloadedBcopy(_OffloadedEager):
    name = "egr/offload/bcopy"
    description = "eager offloaded copy-in"
    copying = Copying.BCOPY


class OffloadedZcopy(_OffloadedEager):
    name = "egr/offload/zcopy"
    description = "eager offloaded zero-copy"
    copying = Copying.ZCOPY


class OffloadedSync(_Offloaded, EagerSync):
    """A sync send in one frame. The receiver's software sends the ack once its device has reported the match."""

    name = "egrsnc/offload/bcopy"
    description = "eager offloaded copy-in"
    header_size = SYNC_ONLY.size

    def header(self, send: MessageSend) -> tuple[int, bytes]:
        if not send.id:
            send.holds += 1  # The ack releases this hold.
        return SYNC_ONLY.am_id, SYNC_ONLY.pack(send.tag, send.link.remote_id, send.expose())


class OffloadedRendezvous(TagRendezvous):
    """A rendezvous whose RTS the device matches. Software then moves the data as usual."""

    name = "tag/rndv/offload_sw"

    @classmethod
    def probe(cls, query: Query) -> Iterator[Candidate]:
        _require_tag_lane(query)
        return super().probe(query)

    def send_rts(self, send: MessageSend, header: bytes, rest: bytes) -> Status:
        assert send.tag is not None
        return send.link.am.tag_send(send.tag, RTS.am_id, header + rest, b"", None)
