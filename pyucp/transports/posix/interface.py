"""A worker's share of posix: its FIFOs, its channels, and the waiting that a full FIFO makes them do."""

import contextlib
import os
import socket
import weakref
from collections.abc import Callable
from typing import Final

from pyucp.base.errors import ConnectionReset, ProtocolError, UcpError, Unreachable
from pyucp.base.status import NO_RESOURCE, Status
from pyucp.config.settings import Settings
from pyucp.drivers.driver import Driver, Timer
from pyucp.transports.base import Channel, ChannelOwner, Completion, Device, Interface, Payload, Receiver
from pyucp.transports.locality import Locality
from pyucp.transports.posix import linux, wire
from pyucp.transports.posix.channel import PosixChannel
from pyucp.transports.posix.inbox import nap_after, stir
from pyucp.transports.posix.libucp_writers import LibucpWriters
from pyucp.transports.posix.outbox import Outbox
from pyucp.transports.posix.pyucp_writers import PyucpWriters
from pyucp.transports.posix.regions import RemoteRegions
from pyucp.transports.posix.writers import WriterTable

CHECK_INTERVAL: Final = 1.0
"""Seconds between two looks at what nothing announces: the end of a libucp peer, and the withdrawal of a region."""

_WINDOW: Final = 64
"""How many unread frames pyucp writers may leave in a FIFO, unless `UCX_POSIX_FIFO_SIZE` is set."""


class PosixInterface(Interface):
    def __init__(self, device: Device, here: Locality, settings: Settings, driver: Driver, receiver: Receiver) -> None:
        self.device = device
        self.settings = settings
        self.driver = driver
        self.receiver = receiver
        self.closed = False
        self.channels: dict[PosixChannel, None] = {}
        self._here = here
        self._outboxes: weakref.WeakValueDictionary[bytes, Outbox] = weakref.WeakValueDictionary()
        self._waiting: dict[PosixChannel, None] = {}  # for room, or for a flush
        self._stop_polling: Callable[[], None] | None = None
        self._waiting_since = self._nap_ends = 0.0
        self._check: Timer | None = None
        nonce, in_namespace = _new_number(), here.pid_namespace is not None
        slots = settings.posix_fifo_size or wire.DEFAULT_SLOTS
        with contextlib.ExitStack() as undo:
            self.bell = linux.local_socket(socket.SOCK_DGRAM)
            undo.callback(self._close_bell)
            self.bell.bind("")
            driver.watch(self.bell.fileno(), self._silence)
            self._pyucp = PyucpWriters(self, nonce, slots, in_namespace)
            undo.callback(self._pyucp.close)
            self._libucp = LibucpWriters(self, _new_number(), in_namespace)
            undo.pop_all()
        self._pyucp.inbox.show_proof(wire.proof(settings.key, nonce))
        self.device_address = here.device_address
        mark = wire.Mark(self._pyucp.inbox.segment_id, nonce, slots, settings.posix_fifo_size or _WINDOW)
        self.address = wire.FifoAddress(self._libucp.inbox.segment_id, here.pid_namespace, mark=mark).pack()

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
            self._libucp.inbox.expect_writer(channel.outbox.slots)
            self._plan_check()
        return channel

    def close(self) -> None:
        self.closed = True
        if self._check is not None:
            self._check.cancel()
        for channel in list(self.channels):
            channel.release()
        self._pyucp.close()
        self._libucp.close()
        self._close_bell()

    def _close_bell(self) -> None:
        if self.bell.fileno() >= 0:
            self.driver.watch(self.bell.fileno(), None)
            self.bell.close()

    def _silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.bell.recv(1)

    def _reach(self, device_address: bytes, interface_address: bytes) -> Outbox:
        address = wire.FifoAddress.parse(interface_address)
        # A named file is the same in every pid namespace, and libucp then does not say which it is in.
        namespace = address.pid_namespace if address.segment_id & wire.IN_PROC else self._here.pid_namespace
        if reason := self.writers_like(address.mark).ruin or self._here.why_apart(device_address, namespace):
            raise Unreachable(str(reason))
        outbox = self._outboxes.get(interface_address)
        if outbox is None or not outbox.is_listening():
            outbox = Outbox(address, RemoteRegions(self._plan_check))
            if not outbox.is_listening():
                raise Unreachable("it cannot be woken: it has closed, or is in another network namespace")
            if not self._shares_key(outbox):
                raise Unreachable("the two ends do not have the same PYUCP_KEY")
            if outbox.mark is None and outbox.slots > self._libucp.inbox.capacity:
                raise ProtocolError(f"its FIFO has {outbox.slots} slots; set UCX_POSIX_FIFO_SIZE to that here too")
            self._outboxes[interface_address] = outbox
        return outbox

    def _shares_key(self, outbox: Outbox) -> bool:
        if outbox.mark is None:  # libucp
            return self.settings.key is None
        return outbox.memory[wire.PROOF] == wire.proof(self.settings.key, outbox.mark.nonce)

    # For the channels and the writers.

    def writers_like(self, mark: wire.Mark | None) -> WriterTable:
        """The writers among which a peer with that mark in its address will be."""
        return self._libucp if mark is None else self._pyucp

    def channels_answered_in(self, writers: WriterTable) -> list[PosixChannel]:
        return [channel for channel in self.channels if channel.answers is writers]

    def ring(self, bell: bytes) -> None:
        try:
            self.bell.sendto(b"\0", bell)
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
        self.driver.call_soon(stir)  # whoever sleeps has not asked this channel's reader to wake it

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
            self.driver.call_at(self._nap_ends, stir)
        return True

    def _plan_check(self) -> None:
        if self._check is None:
            self._check = self.driver.call_at(self.driver.now() + CHECK_INTERVAL, self._check_peers)

    def _check_peers(self) -> None:
        self._check = None
        for outbox in list(self._outboxes.values()):
            if outbox.regions.sweep():
                self._plan_check()
        for channel in [channel for channel in self.channels if channel.line is None]:
            self._plan_check()
            if not channel.doomed and not channel.outbox.is_listening():
                self._libucp.note_death()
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
