"""Runs one RDMA port for one worker: hands each completion to its channel, sleeps, and probes idle peers."""

import math
import time
import weakref
from collections import deque
from typing import Any, Final

from pyucp.base.errors import ProtocolError
from pyucp.config.settings import Settings
from pyucp.drivers.driver import Driver, Timer
from pyucp.transports.base import Channel, ChannelOwner, Device, Interface, Receiver, Region
from pyucp.transports.verbs import wire
from pyucp.transports.verbs.channel import VerbsChannel
from pyucp.transports.verbs.domain import Domain
from pyucp.transports.verbs.queues import RECEIVES, SENT, Queues
from pyucp.transports.verbs.routes import why_no_route

_BATCH: Final = 4096  # A poll takes the whole queue, so that news on another lane cannot overtake frames that came.
_LINGER: Final = 0.5  # A closing interface gives the device so many seconds to finish sending.
# A halted queue pair is kept for so many seconds, since destroying it would lose the completions that are still to
# come.
_DESTROY_DELAY: Final = 1.0


class VerbsInterface(Interface):
    """An RDMA port, opened for one worker (`uct_rc_verbs_iface_t`)."""

    address = b""  # The address is empty, as in libucp, since a peer connects to a channel.

    def __init__(self, device: Device, domain: Domain, settings: Settings, driver: Driver, receiver: Receiver) -> None:
        self.device = device
        self.domain = domain
        self.driver = driver
        self.receiver = receiver
        self.closed = False
        self.queues = Queues(domain, settings)
        self.here = self.queues.attachment.address
        self.device_address = self.here.pack()
        self.waiting: dict[VerbsChannel, None] = {}  # These channels wait for a slot or for credit.
        self._channels: dict[int, VerbsChannel] = {}  # The key is the number of the queue pair.
        self._completions: deque[Any] = deque()  # These have been taken from the device and not yet handled.
        self._armed = False
        self._keepalive_interval = settings.keepalive_interval
        self._keepalive: Timer | None = None
        self._release = weakref.finalize(self, self.queues.close)  # This also runs if a worker is dropped unclosed.
        self._release.atexit = False
        self._stop_polling = driver.add_poller(self._poll, self._arm)
        driver.watch(self.queues.descriptor, self._on_event)

    # The layer above calls these methods.

    def why_unreachable(self, device_address: bytes, interface_address: bytes) -> str | None:
        """Compare the two ports' addresses, and on RoCE v2 also ask the routing table."""
        try:
            peer = wire.DeviceAddress.parse(device_address)
        except ProtocolError as error:
            return str(error)
        reason = self.here.why_apart(peer)
        if reason is None and self.here.roce is peer.roce is wire.Roce.V2:
            return why_no_route(self.queues.attachment.network_device, self.here.gid, peer.gid)
        return reason

    def create_channel(self, owner: ChannelOwner) -> Channel:
        """Create a queue pair, whose number wireup then sends to the peer."""
        channel = VerbsChannel(self, owner)
        self._channels[channel.number] = channel
        self._plan_keepalive()
        return channel

    def register(self, view: memoryview, *, writable: bool) -> Region:
        return self.domain.expose(view, writable=writable)

    def close(self) -> None:
        """Close every channel, give their last messages a moment to leave, and destroy the queues."""
        if not self._release.alive:
            return
        self.closed = True
        self._stop_polling()
        self.driver.watch(self.queues.descriptor, None)
        if self._keepalive is not None:
            self._keepalive.cancel()
        try:
            for channel in self._channels.values():
                channel.close()
            self._linger()
        finally:
            self._release()

    def _linger(self) -> None:
        """Poll until every channel has drained, or for `_LINGER`, so that peers hear of the close."""
        deadline = time.monotonic() + _LINGER
        while not all(channel.halted for channel in self._channels.values()) and time.monotonic() < deadline:
            if not self._poll():
                time.sleep(1e-4)

    # The channels call this method.

    def destroy_later(self, channel: VerbsChannel) -> None:
        """Destroy a halted channel after `_DESTROY_DELAY`, and offer its slots to the others."""

        def destroy() -> None:
            if not self.closed and self._channels.get(channel.number) is channel:
                del self._channels[channel.number]
                channel.destroy()
                self._serve_waiting()

        self.waiting.pop(channel, None)
        if not self.closed:
            self.driver.call_at(self.driver.now() + _DESTROY_DELAY, destroy)

    # The driver calls these methods.

    def _poll(self) -> int:
        """Hand each completion to its channel, offer the freed slots to those that wait, and say how many came."""
        completions = self._completions
        self._take_completions()
        count, queues = len(completions), self.queues
        while completions:
            completion = completions.popleft()
            number, channel = completion.wr_id, self._channels.get(completion.qp_num)
            try:
                if channel is None:
                    pass
                elif completion.status:
                    channel.on_error(completion.status, sending=number == SENT)
                elif number == SENT:
                    channel.on_sent()
                else:
                    channel.on_message(queues.receive_slots[number].view[: completion.byte_len])
            except BaseException as exception:
                self._fail_after(exception, channel)
                raise
            finally:
                if number < RECEIVES:
                    queues.post_receive(number)
        if count and self.waiting:
            self._serve_waiting()
        return count

    def _take_completions(self) -> None:
        """Move the device's completions to `_completions`. An exception may lose any channel's, and so fails all."""
        try:
            self._completions += self.queues.poll(_BATCH)[1]
        except BaseException as exception:
            for channel in list(self._channels.values()):
                channel.on_interrupted(exception)
            raise

    def _serve_waiting(self) -> None:
        """Offer room to each waiting channel, in the order in which they began to wait."""
        for channel in list(self.waiting):
            try:
                channel.use_room()
            except BaseException as exception:
                self._fail_after(exception, channel)
                raise

    def _fail_after(self, exception: BaseException, channel: VerbsChannel | None) -> None:
        """Fail the channel whose work an exception has cut short, and see that the others are still offered room."""
        self.driver.call_soon(self._serve_waiting)
        if channel is not None:
            channel.on_interrupted(exception)

    def _arm(self) -> bool:
        """Ask the device for an event at the next completion, and say whether it is safe to sleep."""
        if not self._armed:
            self.queues.arm()
            self._armed = True
            self._take_completions()  # A completion from before the arming raises no event.
        return not self._completions

    def _on_event(self) -> None:
        self._armed = False
        self.queues.take_event()

    def _plan_keepalive(self) -> None:
        if self._keepalive is None and self._channels and self._keepalive_interval < math.inf:
            self._keepalive = self.driver.call_at(self.driver.now() + self._keepalive_interval, self._probe_peers)

    def _probe_peers(self) -> None:
        """Probe every idle channel. This runs once in each keepalive interval."""
        self._keepalive = None
        self._plan_keepalive()
        for channel in self._channels.values():
            channel.probe()
