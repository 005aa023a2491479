"""Owners."""

from collections import deque

from pyucp.base.errors import PeerClosed, UcpError
from pyucp.base.status import NO_RESOURCE
from pyucp.proto.lane import Lane
from pyucp.proto.link import Link
from pyucp.transports.base import ChannelOwner
from pyucp.wireup.lanes import Choice
from pyucp.wireup.wire import WIREUP


def connect_lane(link: Link, choice: Choice, peer_uuid: int, owner: ChannelOwner) -> Lane:
    pair, interface = choice.pair, choice.pair.interface
    if pair.to_interface:
        entry = pair.entry
        channel = interface.connect_to_worker(peer_uuid, pair.device.address, entry.address, owner, pyucp=entry.pyucp)
    else:
        channel = interface.create_channel(owner)
    return link.make_lane(choice.config, channel, interface)


class SecondaryLaneOwner:
    """Owns a lane other than the `am` lane."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def on_room(self) -> None:
        self._link.on_room()

    def fail(self, error: UcpError) -> None:
        # The `am` lane hears of a close as well, and only after the peer's last frames, which this could overtake.
        if not isinstance(error, PeerClosed):
            self._link.fail(error)


class AuxiliaryLane:
    """The lane that carries wireup messages while the link has no other."""

    def __init__(self, link: Link, choice: Choice, peer_uuid: int) -> None:
        self._link = link
        self._frames: deque[bytes] = deque()
        self.lane = connect_lane(link, choice, peer_uuid, self)

    def send(self, frame: bytes) -> None:
        self._frames.append(frame)
        self._drain()

    def on_room(self) -> None:
        self._drain()
        self._link.on_room()  # the link may have fallen back on this lane

    def fail(self, error: UcpError) -> None:
        link = self._link
        if link.lanes and self.lane is not link.lanes[0]:
            # The peer's last frames may still lie unread on the `am` lane, which this round will empty.
            link.engine.driver.call_soon(lambda: link.fail(error))
        else:
            link.fail(error)

    def _drain(self) -> None:
        frames = self._frames
        while frames and self.lane.channel.am_send(WIREUP.am_id, frames[0], b"", None) is not NO_RESOURCE:
            frames.popleft()
