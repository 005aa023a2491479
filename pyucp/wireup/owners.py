"""The owners of a link's channels other than that of its `am` lane.

A channel tells its owner when it has room again, and when it has failed. The link itself owns the `am` lane. Lanes are
in no order with each other, so the failure of another lane may be noticed while the peer's last frames still lie unread
on the `am` lane. The owners here keep that news from ending the link too early.
"""

from collections import deque

from pyucp.base.errors import PeerClosed, UcpError
from pyucp.base.status import NO_RESOURCE
from pyucp.proto.lane import Lane
from pyucp.proto.link import Link
from pyucp.transports.base import ChannelOwner
from pyucp.wireup.lanes import Choice
from pyucp.wireup.wire import WIREUP


def connect_lane(link: Link, choice: Choice, peer_uuid: int, owner: ChannelOwner) -> Lane:
    """Make the lane that `choice` describes. One that connects channel to channel is left for wireup to pair."""
    pair, interface = choice.pair, choice.pair.interface
    if pair.to_interface:
        entry = pair.entry
        channel = interface.connect_to_worker(peer_uuid, pair.device.address, entry.address, owner, pyucp=entry.pyucp)
    else:
        channel = interface.create_channel(owner)
    return link.make_lane(choice.config, channel, interface)


class SecondaryLaneOwner:
    """The owner of a lane other than the `am` lane, such as a rail for rendezvous data."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def on_room(self) -> None:
        self._link.on_room()

    def fail(self, error: UcpError) -> None:
        """Fail the link, unless the peer has only closed. The `am` lane reports a close, after the last frames."""
        if not isinstance(error, PeerClosed):
            self._link.fail(error)


class AuxiliaryLane:
    """The lane that carries the wireup messages of a link whose other lanes cannot be used until they are paired.

    It has its own queue, because the link's queues are not served before the link is open.
    """

    def __init__(self, link: Link, choice: Choice, peer_uuid: int) -> None:
        self._link = link
        self._frames: deque[bytes] = deque()
        self.lane = connect_lane(link, choice, peer_uuid, self)

    def send(self, frame: bytes) -> None:
        """Send a wireup message, now or when the channel has room."""
        self._frames.append(frame)
        self._send_queued()

    def on_room(self) -> None:
        self._send_queued()
        self._link.on_room()  # The link may have taken this lane for its `am` lane.

    def fail(self, error: UcpError) -> None:
        """Fail the link. If another lane is its `am` lane, wait for this round of progress to read that lane."""
        link = self._link
        if link.lanes and self.lane is not link.lanes[0]:
            link.engine.driver.call_soon(lambda: link.fail(error))
        else:
            link.fail(error)

    def _send_queued(self) -> None:
        frames = self._frames
        while frames and self.lane.channel.am_send(WIREUP.am_id, frames[0], b"", None) is not NO_RESOURCE:
            frames.popleft()
