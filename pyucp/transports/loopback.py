"""The `self` transport lets a worker reach itself (`src/uct/sm/self`).

A send only queues its frame. Frames are delivered when the driver runs its deferred callbacks, at the end of the call
that sent them. So a posted receive completes inside the send call, as in libucp, and yet no protocol is re-entered.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Final

import attrs

from pyucp.base.errors import Canceled, ConnectionReset, InvalidParam, UcpError, interruption
from pyucp.base.status import INPROGRESS, NO_RESOURCE, OK, Status
from pyucp.drivers.driver import Driver
from pyucp.transports.base import (
    Capability,
    Channel,
    ChannelOwner,
    Completion,
    Device,
    DeviceKind,
    Interface,
    MemoryAccess,
    Payload,
    Receiver,
    Region,
    SentData,
    Transport,
)

_MOST_QUEUED: Final = 16  # A channel queues so many frames at most, so that a large message is never held twice over.
_MADE_UP_ADDRESS: Final = 0x1000  # The key finds a region, and a real address would only spoil a replay.


def _libucp_figures(device: Device) -> Device:
    """Return the device with the limits and costs that libucp 1.22 assumes for self."""
    frame = min(device.max_bcopy, 8192)
    limited = attrs.evolve(device, max_short=frame, max_bcopy=frame, max_zcopy=0)
    return attrs.evolve(limited, overhead=10e-9, latency=0.0, bandwidth=19360.0 * 2**20)


_DEVICE: Final = Device(
    transport="self",
    name="memory",
    kind=DeviceKind.SELF,
    capabilities=Capability.ACTIVE_MESSAGES | Capability.CONNECT_TO_IFACE | Capability.EVENT_RECV,
    max_short=8192,
    max_bcopy=65536,
    overhead=1e-6,
    unexpected_copies=1,
    latency=0.0,
    bandwidth=10e9,
    memory=MemoryAccess.REGISTERS | MemoryAccess.NEEDS_KEY | MemoryAccess.MAPS,
    sent_data=SentData.WITH_RECEIVER,
    libucp_figures=_libucp_figures,
)


class SelfTransport(Transport):
    """The transport from a worker to itself, which works everywhere."""

    name = "self"

    def devices(self) -> Sequence[Device]:
        return [_DEVICE]

    def open(self, device: Device, driver: Driver, receiver: Receiver) -> Interface:
        return SelfInterface(device, driver, receiver)


class SelfInterface(Interface):
    """The self device, opened for one worker. Its address is a random number, which only it has."""

    def __init__(self, device: Device, driver: Driver, receiver: Receiver) -> None:
        self.device = device
        self.device_address = b""
        self.address = driver.random.randbytes(8)
        self.driver = driver
        self.receiver = receiver
        self.closed = False
        self.regions: dict[bytes, tuple[int, memoryview]] = {}  # This maps each key to the region's address and memory.
        self._numbers = itertools.count()
        self._keys = itertools.count()

    def why_unreachable(self, device_address: bytes, interface_address: bytes) -> str | None:
        return None if interface_address == self.address else "it is another worker"

    def connect(self, device_address: bytes, interface_address: bytes, owner: ChannelOwner) -> Channel:
        return SelfChannel(self, owner, f"self {self.address.hex()}#{next(self._numbers)}")

    def register(self, view: memoryview, *, writable: bool) -> Region:
        return self.register_at(view, _MADE_UP_ADDRESS, writable=writable)

    def register_at(self, view: memoryview, address: int, *, writable: bool) -> Region:
        key = next(self._keys).to_bytes(8, "little")
        self.regions[key] = address, view if writable else view.toreadonly()
        return Region(address, key, lambda: self.regions.pop(key, None))

    def close(self) -> None:
        self.closed = True
        self.regions.clear()


class SelfChannel(Channel):
    """A queue of frames from a worker to itself. It is also the origin of those frames."""

    connected = True
    peer = "this worker"

    def __init__(self, interface: SelfInterface, owner: ChannelOwner, name: str) -> None:
        self.name = name
        self._interface = interface
        self._owner: ChannelOwner | None = owner
        self._frames: deque[tuple[int, bytes]] = deque()
        self._flushes: list[Completion] = []
        self._refusing = False
        self._scheduled = False  # `_deliver` is among the driver's deferred callbacks, or is running.
        self._round_requested = False  # `_on_round` will run in the next progress round.
        self._ended = False  # The receiver has been told that this origin is lost.
        self._paused = False

    def am_send(self, am_id: int, header: bytes, payload: Payload, completion: Completion | None) -> Status:
        """Queue a copy of the frame, or refuse it if the queue is full."""
        if self._refusing or len(self._frames) >= _MOST_QUEUED:
            self._refusing = True
            return NO_RESOURCE
        self._frames.append((am_id, header + payload))
        self._schedule()
        return OK

    def map(self, address: int, length: int, key: bytes) -> memoryview:
        """Give a range of one of this worker's own regions, so that a rendezvous takes a single copy."""
        if key not in self._interface.regions:
            raise ConnectionReset("the sender has taken its buffer back: it gave up the operation")
        start, view = self._interface.regions[key]
        if not start <= address <= start + len(view) - length:
            raise InvalidParam(f"{length} bytes at {address:#x} are outside the region of that key")
        return view[address - start : address - start + length]

    def flush(self, completion: Completion) -> Status:
        """Complete once the queue has been emptied."""
        if self._refusing:
            return NO_RESOURCE
        if not self._frames:
            return OK
        self._flushes.append(completion)
        return INPROGRESS

    def close(self, farewell: tuple[int, bytes] | None = None) -> None:
        if self._owner is not None:
            self._owner = None
            self._flushes.clear()
            if farewell is not None:
                self._frames.append(farewell)
            self._schedule()

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            self._schedule()

    def holds_up(self, channel: Channel) -> bool:
        return channel is self

    def _schedule(self) -> None:
        """Have the frames delivered at the end of this call, and look again in the next progress round.

        Asking for that round wakes a sleeping driver once for a whole burst, where `defer` would for every frame.
        """
        driver = self._interface.driver
        if not self._round_requested:
            driver.call_soon(self._on_round)
            self._round_requested = True
        if not self._scheduled:
            driver.deferred.append(self._deliver)
            self._scheduled = True

    def _on_round(self) -> None:
        self._round_requested = False
        self._deliver()

    def _deliver(self) -> None:
        """Hand the queued frames up. An exception loses a frame, so it fails the channel."""
        if self._ended or self._interface.closed:
            return
        try:
            self._drain()
        except UcpError as error:
            self._fail(error)
        except BaseException as exception:
            self._fail(interruption(exception))
            raise

    def _drain(self) -> None:
        """Hand up frames until none is left or the origin is paused; then end the flushes and report room.

        A closed channel ignores a pause, so that its end can be reported after its last frame.
        """
        receiver, frames = self._interface.receiver, self._frames
        while frames and not (self._paused and self._owner is not None):
            am_id, frame = frames.popleft()
            receiver.handlers[am_id](memoryview(frame), self)
        self._scheduled = False
        if frames:
            return
        if self._owner is None:
            receiver.on_origin_lost(self, Canceled("the endpoint that was sending the message has been closed"))
            self._ended = True
            return
        flushes, self._flushes = self._flushes, []
        for completion in flushes:
            completion()
        if self._refusing and self._owner is not None:
            self._refusing = False
            self._owner.on_room()

    def _fail(self, error: UcpError) -> None:
        """Discard the queued frames, and report the loss to both the receiver and the owner."""
        owner, self._owner, self._ended = self._owner, None, True
        self._frames.clear()
        self._interface.receiver.on_origin_lost(self, error)
        if owner is not None:
            owner.fail(error)
