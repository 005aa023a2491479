"""A worker's share of a port: it hands each completion to its channel, and sleeps on the completion channel."""

import itertools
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

_BATCH: Final = 4096  # the whole queue, so that news by another lane cannot overtake frames that have come
_LAST_WORDS: Final = 0.5  # seconds for which a closing interface lets the device finish sending
_QUARANTINE: Final = 1.0  # seconds for a halted queue pair's completions to come; destroying it would lose them


class VerbsInterface(Interface):
    address = b""  # as libucp's: a peer connects to a channel

    def __init__(self, device: Device, domain: Domain, settings: Settings, driver: Driver, receiver: Receiver) -> None:
        self.device = device
        self.domain = domain
        self.driver = driver
        self.receiver = receiver
        self.closed = False
        self.queues = Queues(domain, settings)
        self.here = self.queues.attachment.address
        self.device_address = self.here.pack()
        self.waiting: dict[VerbsChannel, None] = {}  # for room of any kind
        self._channels: dict[int, VerbsChannel] = {}  # by the number of the queue pair
        self._completions: deque[Any] = deque()  # taken from the device, and not yet handled
        self._batches = map(self.queues.poll, itertools.repeat(_BATCH))
        self._armed = False
        self._keepalive_interval = settings.keepalive_interval
        self._keepalive: Timer | None = None
        self._release = weakref.finalize(self, self.queues.close)  # also for a worker that is dropped unclosed
        self._release.atexit = False
        self._stop_polling = driver.add_poller(self._poll, self._arm)
        driver.watch(self.queues.descriptor, self._on_event)

    # For the layer above.

    def why_unreachable(self, device_address: bytes, interface_address: bytes) -> str | None:
        try:
            peer = wire.DeviceAddress.parse(device_address)
        except ProtocolError as error:
            return str(error)
        reason = self.here.why_apart(peer)
        if reason is None and self.here.roce is peer.roce is wire.Roce.V2:
            return why_no_route(self.queues.attachment.network_device, self.here.gid, peer.gid)
        return reason

    def create_channel(self, owner: ChannelOwner) -> Channel:
        channel = VerbsChannel(self, owner)
        self._channels[channel.number] = channel
        self._plan_keepalive()
        return channel

    def register(self, view: memoryview, *, writable: bool) -> Region:
        return self.domain.expose(view, writable=writable)

    def close(self) -> None:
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
            self._await_last_words()
        finally:
            self._release()

    def _await_last_words(self) -> None:
        deadline = time.monotonic() + _LAST_WORDS
        while not all(channel.halted for channel in self._channels.values()) and time.monotonic() < deadline:
            if not self._poll():
                time.sleep(1e-4)

    # For the channels.

    def retire(self, channel: VerbsChannel) -> None:
        def destroy() -> None:
            if not self.closed and self._channels.get(channel.number) is channel:
                del self._channels[channel.number]
                channel.destroy()
                self._serve_waiting()

        self.waiting.pop(channel, None)
        if not self.closed:
            self.driver.call_at(self.driver.now() + _QUARANTINE, destroy)

    # For the driver.

    def _poll(self) -> int:
        completions = self._completions
        self._take_completions()
        if not completions:
            return 0
        count, queues = len(completions), self.queues
        while completions:
            number, channel = completions[0].wr_id, self._channels.get(completions[0].qp_num)
            completion = completions[0]
            del completions[0]  # not `popleft`: Ctrl-C can strike as a call returns, and would lose it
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
                self.driver.call_soon(self._serve_waiting)  # or Ctrl-C here could leave a channel waiting for ever
                if channel is not None:
                    channel.on_interrupted(exception)
                raise
            finally:
                if number < RECEIVES:
                    queues.post_receive(number)
        if self.waiting:
            try:
                self._serve_waiting()
            except BaseException:  # Ctrl-C, and there may be no more completions
                self.driver.call_soon(self._serve_waiting)
                raise
        return count

    def _take_completions(self) -> None:
        try:
            for _, found in self._batches:  # an iterator, so that Ctrl-C can strike only while it has taken some
                self._completions += found
                break
        except BaseException as exception:
            for channel in list(self._channels.values()):  # nothing says whose they were
                channel.on_interrupted(exception)
            raise

    def _serve_waiting(self) -> None:
        for channel in list(self.waiting):
            channel.use_room()

    def _arm(self) -> bool:
        if not self._armed:
            self.queues.arm()
            self._armed = True
            self._take_completions()  # what came before the arming wakes nobody
        return not self._completions

    def _on_event(self) -> None:
        self._armed = False
        self.queues.take_event()

    def _plan_keepalive(self) -> None:
        if self._keepalive is None and self._channels and self._keepalive_interval < math.inf:
            self._keepalive = self.driver.call_at(self.driver.now() + self._keepalive_interval, self._probe_peers)

    def _probe_peers(self) -> None:
        self._keepalive = None
        self._plan_keepalive()
        for channel in self._channels.values():
            channel.probe()
