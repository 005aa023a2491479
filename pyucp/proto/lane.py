"""A lane is one way to a peer: a local device paired with one of the peer's, and the channel between them."""

import attrs

from pyucp.base.status import NO_RESOURCE, Status
from pyucp.base.trace import FrameSent, Tracer
from pyucp.transports.base import Channel, Completion, Device, Payload


@attrs.frozen(cache_hash=True)
class LaneConfig:
    """What selection knows of a lane. `segment_size` is the largest frame that the peer takes, if it has said."""

    device: Device
    segment_size: int | None = None

    @property
    def max_short(self) -> int:
        return self._capped(self.device.max_short)

    @property
    def max_bcopy(self) -> int:
        return self._capped(self.device.max_bcopy)

    @property
    def max_zcopy(self) -> int:
        return self._capped(self.device.max_zcopy)

    def _capped(self, limit: int) -> int:
        return limit if self.segment_size is None else min(limit, self.segment_size)


@attrs.frozen(cache_hash=True)
class LinkConfig:
    """The lanes of a link, by job. Links with equal configurations share their protocol tables."""

    am: LaneConfig

    @property
    def intra_node(self) -> bool:
        return not self.am.device.exposed


@attrs.frozen
class Lane:
    config: LaneConfig
    channel: Channel


class NoChannel(Channel):
    """Stands where a link has no lane, before wireup and after the end, so that senders need not ask."""

    name = "none"
    connected = False

    def am_send(self, am_id: int, header: bytes, payload: Payload, completion: Completion | None) -> Status:
        return NO_RESOURCE

    def flush(self, completion: Completion) -> Status:
        return NO_RESOURCE

    def close(self, farewell: tuple[int, bytes] | None = None) -> None:
        pass


class TracedChannel(Channel):
    """Reports each frame that a channel takes."""

    def __init__(self, channel: Channel, trace: Tracer) -> None:
        self._channel = channel
        self._trace = trace

    def __getattr__(self, name: str) -> object:
        return getattr(self._channel, name)

    def am_send(self, am_id: int, header: bytes, payload: Payload, completion: Completion | None) -> Status:
        return self._report(self._channel.am_send(am_id, header, payload, completion), am_id, header, payload)

    def am_zcopy(self, am_id: int, header: bytes, payload: Payload, completion: Completion) -> Status:
        return self._report(self._channel.am_zcopy(am_id, header, payload, completion), am_id, header, payload)

    def flush(self, completion: Completion) -> Status:
        return self._channel.flush(completion)

    def close(self, farewell: tuple[int, bytes] | None = None) -> None:
        if farewell is not None and self._channel.connected:
            self._report(Status.OK, *farewell, b"")
        self._channel.close(farewell)

    @property
    def address(self) -> bytes:
        return self._channel.address

    def connect_to(self, device_address: bytes, channel_address: bytes) -> None:
        self._channel.connect_to(device_address, channel_address)

    def _report(self, status: Status, am_id: int, header: bytes, payload: Payload) -> Status:
        if status is not NO_RESOURCE:
            self._trace.emit_frame(FrameSent, self._channel.name, am_id, len(header) + len(payload), header, payload)
        return status
