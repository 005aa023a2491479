"""A worker's share of posix: its FIFO, its channels, and the waiting that a full FIFO makes them do."""

import os
import socket
import weakref
from collections.abc import Callable
from typing import Final

from pyucp.base.driver import Driver, Timer, logger
from pyucp.base.errors import ConnectionReset, ProtocolError, UcpError, Unreachable
from pyucp.base.settings import Settings
from pyucp.base.status import NO_RESOURCE, Status
from pyucp.transports.base import Channel, ChannelOwner, Completion, Device, Interface, Payload, Receiver
from pyucp.transports.locality import Locality
from pyucp.transports.posix import linux, wire
from pyucp.transports.posix.channel import PosixChannel
from pyucp.transports.posix.inbox import Inbox, nap_after
from pyucp.transports.posix.outbox import Outbox
from pyucp.transports.posix.writers import WriterTable

LIBUCP_CHECK_INTERVAL: Final = 1.0
"""Seconds between two looks at whether a libucp peer is still there. It has no line that would say so."""


class PosixInterface(Interface):
    def __init__(self, device: Device, here: Locality, settings: Settings, driver: Driver, receiver: Receiver) -> None:
        self.device = device
        self.settings = settings
        self.driver = driver
        self.receiver = receiver
        self.closed = False
        self.channels: dict[PosixChannel, None] = {}
        self._here = here
        self._ruin: UcpError | None = None
        self._outboxes: weakref.WeakValueDictionary[bytes, Outbox] = weakref.WeakValueDictionary()
        self._waiting: dict[PosixChannel, None] = {}  # for room, or for a flush
        self._stop_polling: Callable[[], None] | None = None
        self._waiting_since = self._nap_ends = 0.0
        self._check: Timer | None = None
        # A libucp up to 1.15 looks only 64 slots ahead, and would write over a frame that is further on than that.
        slots = settings.posix_fifo_size
        mark = wire.Mark(_new_number(), slots or wire.DEFAULT_SLOTS, slots or wire.OLD_DEFAULT_SLOTS)
        self._writers = WriterTable(self, mark.nonce)
        try:
            in_namespace = here.pid_namespace is not None
            self.inbox = Inbox(mark, in_namespace, driver, self._writers, settings.fifo_stall_timeout)
        except BaseException:
            self._writers.close()
            raise
        self.inbox.show_proof(wire.proof(settings.key, mark.nonce))
        self.device_address = here.device_address
        self.address = wire.FifoAddress(self.inbox.segment_id, here.pid_namespace, mark=mark).pack()

    # For the layer above.

    def why_unreachable(self, device_address: bytes, interface_address: bytes) -> str | None:
        try:
            self._reach(device_address, interface_address)
        except (UcpError, OSError) as error:
            return str(error)
        return None

    def frame_limit(self, interface_address: bytes) -> int | None:
        return wire.longest_frame(wire.FifoAddress.parse(interface_address).mark)

    def connect(self, device_address: bytes, interface_address: bytes, owner: ChannelOwner) -> Channel:
        try:
            channel = PosixChannel(self, self._reach(device_address, interface_address), owner, _new_number())
        except (UcpError, OSError) as error:
            return _FailedChannel(self, owner, Unreachable(f"cannot connect to the worker by shared memory: {error}"))
        self.channels[channel] = None
        if channel.line is None:
            self._warn_of_mixed_sizes(channel.outbox)
            self._plan_check()
        return channel

    def close(self) -> None:
        self.closed = True
        if self._check is not None:
            self._check.cancel()
        for channel in list(self.channels):
            channel.release()
        self._writers.close()
        self.inbox.close()

    def _reach(self, device_address: bytes, interface_address: bytes) -> Outbox:
        address = wire.FifoAddress.parse(interface_address)
        # A named file is the same in every pid namespace, and libucp then does not say which it is in.
        namespace = address.pid_namespace if address.segment_id & wire.IN_PROC else self._here.pid_namespace
        if reason := self._ruin or self._here.why_apart(device_address, namespace):
            raise Unreachable(str(reason))
        outbox = self._outboxes.get(interface_address)
        if outbox is None or not outbox.is_listening():
            outbox = Outbox(address)
            if not outbox.is_listening():
                raise Unreachable("it cannot be woken: it has closed, or is in another network namespace")
            if not self._shares_key(outbox):
                raise Unreachable("the two ends do not have the same PYUCP_KEY")
            if outbox.mark is None and outbox.slots > self.inbox.capacity:
                raise ProtocolError(f"its FIFO has {outbox.slots} slots; set UCX_POSIX_FIFO_SIZE to that here too")
            self._outboxes[interface_address] = outbox
        return outbox

    def _shares_key(self, outbox: Outbox) -> bool:
        if outbox.mark is None:  # libucp
            return self.settings.key is None
        return outbox.memory[wire.PROOF] == wire.proof(self.settings.key, outbox.mark.nonce)

    def _warn_of_mixed_sizes(self, new: Outbox) -> None:
        sizes = {outbox.slots for outbox in self._outboxes.values() if outbox.mark is None and outbox is not new}
        if len(sizes) == 1 and new.slots not in sizes:
            logger.warning(
                "libucp peers with FIFOs of %d and %d slots can overwrite each other's frames if they send in bursts;"
                " give them one UCX_POSIX_FIFO_SIZE",
                *sizes,
                new.slots,
            )

    # For the channels and the writers.

    def ring(self, bell: bytes) -> None:
        try:
            self.inbox.bell.sendto(b"\0", bell)
        except BlockingIOError:
            # Either that bell is ringing already, or other peers have left so many rings unread that ours is full.
            with linux.local_socket(socket.SOCK_DGRAM) as spare:
                try:
                    spare.sendto(b"\0", bell)
                except OSError:
                    pass
        except OSError:
            pass  # it has gone, which is found out in another way

    def wait_for(self, channel: PosixChannel) -> None:
        """Serve the channel in every round. Only while one waits, so that an idle round costs nothing more."""
        self._waiting[channel] = None
        self._waiting_since = self.driver.now()
        if self._stop_polling is None:
            self._stop_polling = self.driver.add_poller(self._serve_waiting, self._arm_waiting)
        self.driver.call_soon(self.inbox.stir)  # whoever sleeps has not asked this channel's reader to wake it

    def stop_waiting_for(self, channel: PosixChannel) -> None:
        self._waiting.pop(channel, None)
        if not self._waiting and (stop := self._stop_polling) is not None:
            self._stop_polling = None
            stop()

    def forget(self, channel: PosixChannel) -> None:
        self.stop_waiting_for(channel)
        self.channels.pop(channel, None)

    def end_flushes(self) -> None:
        for channel in list(self._waiting):
            channel.end_flushes()

    def give_up(self, error: UcpError) -> None:
        """No answer can come any more, so fail all that might wait for one. New peers then take another transport."""
        self._ruin = error
        self.inbox.close()
        self._writers.lose_all(error)
        for channel in list(self.channels):
            channel.fail(error)

    def _serve_waiting(self) -> int:
        count = 0
        for channel in list(self._waiting):
            if channel in self._waiting and channel.is_due():
                channel.serve()
                count += 1
        return count

    def _arm_waiting(self) -> bool:
        if any(channel.is_due() for channel in self._waiting):
            return False
        all_will_wake_us = min([channel.ask_to_be_woken() for channel in self._waiting], default=True)
        if not all_will_wake_us and (now := self.driver.now()) >= self._nap_ends:
            self._nap_ends = now + nap_after(now - self._waiting_since)
            self.driver.call_at(self._nap_ends, self.inbox.stir)
        return True

    def _plan_check(self) -> None:
        if self._check is None:
            self._check = self.driver.call_at(self.driver.now() + LIBUCP_CHECK_INTERVAL, self._check_libucp_peers)

    def _check_libucp_peers(self) -> None:
        self._check = None
        for channel in [channel for channel in self.channels if channel.line is None]:
            self._plan_check()
            if not channel.doomed and not channel.outbox.is_listening():
                self._writers.note_death()
                channel.fail_soon(ConnectionReset(f"{channel.peer} has closed, or its process has ended"))


class _FailedChannel(Channel):
    name = "posix, unconnected"
    connected = False

    def __init__(self, interface: PosixInterface, owner: ChannelOwner, error: UcpError) -> None:
        self._open = True

        def report() -> None:
            if self._open and not interface.closed:
                owner.fail(error)

        interface.driver.call_soon(report)

    def am_send(self, am_id: int, header: bytes, payload: Payload, completion: Completion | None) -> Status:
        return NO_RESOURCE

    def flush(self, completion: Completion) -> Status:
        return NO_RESOURCE

    def close(self, farewell: tuple[int, bytes] | None = None) -> None:
        self._open = False


def _new_number() -> int:
    """Not the driver's random numbers, which a forked child would repeat. Never zero."""
    return int.from_bytes(os.urandom(8)) | 1
