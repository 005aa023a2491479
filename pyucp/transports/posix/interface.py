"""Holds one worker's FIFOs and channels, and serves the channels that wait for room or for a flush."""

import contextlib
import os
import socket
import weakref
from collections.abc import Callable
from typing import Final

from pyucp.base.errors import ConnectionReset, ProtocolError, UcpError, Unreachable, interruption
from pyucp.base.status import NO_RESOURCE, Status
from pyucp.config.settings import Settings
from pyucp.drivers.driver import Driver, Timer
from pyucp.transports.base import Channel, ChannelOwner, Completion, Device, Interface, Payload, Receiver
from pyucp.transports.locality import Locality
from pyucp.transports.posix import linux, wire
from pyucp.transports.posix.channel import PosixChannel
from pyucp.transports.posix.libucp_writers import LibucpWriters
from pyucp.transports.posix.pyucp_writers import PyucpWriters
from pyucp.transports.posix.receive_fifo import backoff_after, start_round
from pyucp.transports.posix.regions import RemoteRegions
from pyucp.transports.posix.remote_fifo import RemoteFifo
from pyucp.transports.posix.writers import WriterTable

CHECK_INTERVAL: Final = 1.0
"""A timer looks for closed libucp peers and withdrawn regions at this interval, in seconds. Nothing announces them."""

_WINDOW: Final = 64
"""pyucp writers may leave this many unread frames in a FIFO, unless `UCX_POSIX_FIFO_SIZE` is set."""


class PosixInterface(Interface):
    """The posix device, opened for one worker (`uct_mm_iface_t`).

    It owns the worker's two FIFOs, each through the table of its writers, and the datagram socket on which writers wake
    it.
    """

    def __init__(self, device: Device, here: Locality, settings: Settings, driver: Driver, receiver: Receiver) -> None:
        self.device = device
        self.settings = settings
        self.driver = driver
        self.receiver = receiver
        self.closed = False
        self.channels: dict[PosixChannel, None] = {}
        self._here = here
        self._remote_fifos: weakref.WeakValueDictionary[bytes, RemoteFifo] = weakref.WeakValueDictionary()
        self._waiting: dict[PosixChannel, None] = {}  # These channels wait for room or for a flush.
        self._stop_polling: Callable[[], None] | None = None
        self._waiting_since = self._backoff_ends = 0.0
        self._check: Timer | None = None
        nonce, in_namespace = _new_number(), here.pid_namespace is not None
        slots = settings.posix_fifo_size or wire.DEFAULT_SLOTS
        with contextlib.ExitStack() as undo:
            self.signal_socket = linux.local_socket(socket.SOCK_DGRAM)
            undo.callback(self._close_signal_socket)
            self.signal_socket.bind("")
            driver.watch(self.signal_socket.fileno(), self._on_signal)
            self._pyucp = PyucpWriters(self, nonce, slots, in_namespace)
            undo.callback(self._pyucp.close)
            self._libucp = LibucpWriters(self, _new_number(), in_namespace)
            undo.pop_all()
        self._pyucp.fifo.show_proof(wire.proof(settings.key, nonce))
        self.device_address = here.device_address
        mark = wire.Mark(self._pyucp.fifo.segment_id, nonce, slots, settings.posix_fifo_size or _WINDOW)
        self.address = wire.FifoAddress(self._libucp.fifo.segment_id, here.pid_namespace, mark=mark).pack()

    # The layer above calls these methods.

    def why_unreachable(self, device_address: bytes, interface_address: bytes) -> str | None:
        """Try to map the peer's FIFO, which is the only sure test, and give the reason if that fails."""
        try:
            self._reach(device_address, interface_address)
        except (UcpError, OSError) as error:
            return str(error)
        return None

    def frame_limit(self, interface_address: bytes) -> int | None:
        return wire.longest_frame(wire.FifoAddress.parse(interface_address).mark)

    def connect(self, device_address: bytes, interface_address: bytes, owner: ChannelOwner) -> Channel:
        """Make a channel, which can send at once. A libucp peer has no socket, so a timer watches for its end."""
        try:
            channel = PosixChannel(self, self._reach(device_address, interface_address), owner, _new_number())
        except (UcpError, OSError) as error:
            return _FailedChannel(self, owner, Unreachable(f"cannot connect to the worker by shared memory: {error}"))
        self.channels[channel] = None
        if channel.socket is None:
            self._libucp.fifo.expect_writer(channel.remote.slots)
            self._plan_check()
        return channel

    def close(self) -> None:
        """Release every channel, and close both FIFOs. pyucp peers are told GOODBYE."""
        self.closed = True
        if self._check is not None:
            self._check.cancel()
        for channel in list(self.channels):
            channel.release()
        self._pyucp.close()
        self._libucp.close()
        self._close_signal_socket()

    def _close_signal_socket(self) -> None:
        if self.signal_socket.fileno() >= 0:
            self.driver.watch(self.signal_socket.fileno(), None)
            self.signal_socket.close()

    def _on_signal(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.signal_socket.recv(1)

    def _reach(self, device_address: bytes, interface_address: bytes) -> RemoteFifo:
        """Map a peer's FIFO, or find it mapped. Raises an error that says why, if the peer cannot be reached."""
        address = wire.FifoAddress.parse(interface_address)
        # A named file is the same in every pid namespace, and libucp then does not say which it is in.
        namespace = address.pid_namespace if address.segment_id & wire.IN_PROC else self._here.pid_namespace
        if reason := self.writers_like(address.mark).fatal_error or self._here.why_apart(device_address, namespace):
            raise Unreachable(str(reason))
        remote = self._remote_fifos.get(interface_address)
        if remote is None or not remote.is_listening():
            remote = RemoteFifo(address, RemoteRegions(self._plan_check))
            if not remote.is_listening():
                raise Unreachable("it cannot be woken: it has closed, or is in another network namespace")
            if not self._shares_key(remote):
                raise Unreachable("the two ends do not have the same PYUCP_KEY")
            if remote.mark is None and remote.slots > self._libucp.fifo.capacity:
                raise ProtocolError(f"its FIFO has {remote.slots} slots; set UCX_POSIX_FIFO_SIZE to that here too")
            self._remote_fifos[interface_address] = remote
        return remote

    def _shares_key(self, remote: RemoteFifo) -> bool:
        """Say whether the peer has the same `PYUCP_KEY` as this worker, or has none as well."""
        if remote.mark is None:  # The peer is libucp, which has no key.
            return self.settings.key is None
        return remote.memory[wire.PROOF] == wire.proof(self.settings.key, remote.mark.nonce)

    # The channels and the writer tables call these methods.

    def writers_like(self, mark: wire.Mark | None) -> WriterTable:
        """Give the table of the FIFO into which a peer with that mark in its address writes."""
        return self._libucp if mark is None else self._pyucp

    def channels_answered_in(self, writers: WriterTable) -> list[PosixChannel]:
        """List the channels whose peers send their own frames into the FIFO of `writers`."""
        return [channel for channel in self.channels if channel.reply_writers is writers]

    def signal_remote(self, address: bytes) -> None:
        """Wake the reader whose signal socket has this address (`uct_mm_ep_signal_remote`)."""
        try:
            self.signal_socket.sendto(b"\0", address)
        except BlockingIOError:
            # Either that reader has signals waiting already, or other peers have left so many of ours unread that our
            # socket's send buffer is full. A fresh socket gets through in the second case.
            with linux.local_socket(socket.SOCK_DGRAM) as spare:
                try:
                    spare.sendto(b"\0", address)
                except OSError:
                    pass
        except OSError:
            pass  # The peer has gone, which its channel's socket or `_check_peers` will show.

    def wait_for(self, channel: PosixChannel) -> None:
        """Serve the channel in every round. The poller exists only while a channel waits, to keep idle rounds cheap."""
        self._waiting[channel] = None
        self._waiting_since = self.driver.now()
        if self._stop_polling is None:
            self._stop_polling = self.driver.add_poller(self._serve_waiting, self._arm_waiting)
        self.driver.call_soon(start_round)  # A driver that is asleep has not asked this channel's reader to wake it.

    def stop_waiting_for(self, channel: PosixChannel) -> None:
        """Take a channel off the waiting list, and remove the poller if it was the last."""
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
        """Serve each waiting channel that has something to do, and say how many had."""
        count = 0
        for channel in list(self._waiting):
            if channel in self._waiting and channel.is_due():
                try:
                    channel.serve()
                except BaseException as exception:
                    # The owner may have missed a completion or the news of room, and would wait for ever.
                    channel.fail_soon(interruption(exception))
                    raise
                count += 1
        return count

    def _arm_waiting(self) -> bool:
        """Prepare to sleep: ask each pyucp reader to wake this worker, and set a timer if a reader is libucp."""
        if any(channel.is_due() for channel in self._waiting):
            return False
        all_will_wake_us = min([channel.ask_to_be_woken() for channel in self._waiting], default=True)
        if not all_will_wake_us and (now := self.driver.now()) >= self._backoff_ends:
            self._backoff_ends = now + backoff_after(now - self._waiting_since)
            self.driver.call_at(self._backoff_ends, start_round)
        return True

    def _plan_check(self) -> None:
        if self._check is None:
            self._check = self.driver.call_at(self.driver.now() + CHECK_INTERVAL, self._check_peers)

    def _check_peers(self) -> None:
        """Unmap withdrawn regions, and fail the channels to libucp peers that have gone."""
        self._check = None
        for remote in list(self._remote_fifos.values()):
            if remote.regions.sweep():
                self._plan_check()
        for channel in [channel for channel in self.channels if channel.socket is None]:
            self._plan_check()
            if not channel.failing and not channel.remote.is_listening():
                self._libucp.note_death()
                channel.fail_soon(ConnectionReset(f"{channel.peer} has closed, or its process has ended"))


class _FailedChannel(Channel):
    """Stands in for a channel that could not connect, since `connect` must report its failure later."""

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
    """Make a nonce or a stamp, which is never zero. A forked child would repeat the driver's random numbers."""
    return int.from_bytes(os.urandom(8)) | 1
