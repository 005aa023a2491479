"""One queue pair: a channel to a peer, and the origin of what that peer sends.

The device finishes work in the order posted, so `_in_flight` says what each completion is for. It finishes a send when
the peer's *device* has it. That is all that a flush can learn of libucp; a pyucp peer is also asked for its word:

    frames, FLUSH -->        <-- FLUSHED

    unpaired --connect_to--> open --close or fail--> draining --last completion--> halted --a second--> destroyed
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Final

import attrs

from pyucp.base.errors import (
    Canceled,
    ConnectionReset,
    InvalidParam,
    NoMemory,
    PeerClosed,
    ProtocolError,
    UcpError,
    Unreachable,
    Unsupported,
    interruption,
)
from pyucp.base.status import INPROGRESS, NO_RESOURCE, OK, Status
from pyucp.transports.base import Channel, ChannelOwner, Completion, Payload
from pyucp.transports.verbs import wire
from pyucp.transports.verbs.credits import Credits
from pyucp.transports.verbs.domain import Pin
from pyucp.transports.verbs.failures import error_for_status
from pyucp.transports.verbs.queues import SEND_DEPTH, Slot
from pyucp.transports.verbs.wire import AM_ID, BARE_GRANT, Notice

if TYPE_CHECKING:
    from pyucp.transports.verbs.interface import VerbsInterface

_GRANT_MESSAGE: Final = bytes([BARE_GRANT])
_LAST_CHANCE: Final = 1.0  # seconds for an interrupted channel to tell its peer
_LONGEST_BACKLOG: Final = 8192  # a peer that keeps to its credit cannot be owed a quarter of this


@attrs.define(eq=False)
class _Origin:
    pause: Callable[[], None]
    resume: Callable[[], None]
    holds_up: Callable[[Channel], bool]
    name: str = "rc_verbs, unpaired"
    peer: str = "a peer"


@attrs.define(eq=False)
class _Access:
    """A get, or a put that borrows its payload."""

    completion: Completion
    pin: Pin | None  # None if it is small, and goes through its slot
    view: memoryview | None  # for the bytes in the slot


class VerbsChannel(Channel):
    def __init__(self, interface: VerbsInterface, owner: ChannelOwner) -> None:
        self._interface = interface
        self._queues = interface.queues
        self._pair = self._queues.create_pair()
        self.number: int = self._pair.qp_num
        self.name = _name(interface.here, self.number)
        self.connected = False
        self.halted = False
        self._owner: ChannelOwner | None = owner  # until the channel closes or fails
        self._peer: wire.ChannelAddress | None = None
        self._receiving = False
        self._heard = False  # from the peer's queue pair, which until then may not have been connected
        self._refusing = True
        self._credits = Credits()
        self._origin = _Origin(
            pause=self._credits.withhold, resume=self._resume, holds_up=lambda channel: channel is self
        )
        self._in_flight: deque[tuple[Slot, _Access | None]] = deque()
        self._finished = 0
        self._backlog: deque[bytes] = deque()  # whole messages that need no credit, and wait for a slot
        self._unconfirmed = False  # a frame has gone since the last FLUSH
        self._asked = self._answered = 0  # FLUSH and FLUSHED
        self._flushes: deque[tuple[int, int, Completion]] = deque()  # with the `_finished` and `_answered` they need

    # Connecting.

    @property
    def address(self) -> bytes:
        return wire.ChannelAddress(self.number, pyucp=True).pack()

    def connect_to(self, device_address: bytes, channel_address: bytes) -> None:
        device, peer = wire.DeviceAddress.parse(device_address), wire.ChannelAddress.parse(channel_address)
        driver = self._interface.driver
        try:
            self._queues.connect_pair(self._pair, device, peer.queue_pair)
        except UcpError as error:
            driver.call_soon(partial(self._fail, Unreachable(str(error))))
            return
        self._peer, self._receiving = peer, True
        self._origin.name = _name(device, peer.queue_pair)
        self._origin.peer = f"the worker at {device}, queue pair {peer.queue_pair:#x}"
        driver.call_soon(self._begin)

    def _begin(self) -> None:
        if self._owner is not None:
            self.connected = True
            self._interface.waiting[self] = None
            self.use_room()

    # Sending.

    def am_send(self, am_id: int, header: bytes, payload: Payload, completion: Completion | None) -> Status:
        if self._refusing or not self._credits.left or not self._has_room():
            return self._refuse()
        slot, start = self._queues.free_slots[-1], 1 + len(header)
        view, end = slot.view, start + len(payload)
        view[1:start] = header
        view[start:end] = payload
        view[0] = am_id | self._credits.spend()
        self._unconfirmed = True
        try:
            self._in_flight.append((self._queues.free_slots.pop(), None))
            self._queues.post_send(self._pair, slot, end)
        except BaseException as exception:
            self._report_interruption(exception)
            raise
        return OK

    def put(self, payload: Payload, address: int, key: bytes, completion: Completion) -> Status:
        return self._access(memoryview(payload), address, key, completion, reads=False)

    def get(self, view: memoryview, address: int, key: bytes, completion: Completion) -> Status:
        return self._access(view, address, key, completion, reads=True)

    def flush(self, completion: Completion) -> Status:
        if self._refusing:
            return NO_RESOURCE
        assert self._peer is not None
        if self._unconfirmed and self._peer.pyucp:
            try:
                self._unconfirmed = False
                self._asked += 1
                self._say(Notice.FLUSH.pack())
            except BaseException as exception:
                self._report_interruption(exception)
                raise
        elif not self._in_flight and not self._flushes:
            return OK
        self._flushes.append((self._finished + len(self._in_flight), self._asked, completion))
        return INPROGRESS

    def probe(self) -> None:
        """Only sending shows that a peer has gone. Its device answers an empty write, so its worker may be busy."""
        if (self._heard or self._finished) and self._owner is not None and not self._in_flight and self._has_room():
            try:
                self._in_flight.append((self._queues.free_slots.pop(), None))
                self._queues.post_access(self._pair, (0, 0, 0), 0, 0, reads=False)
            except BaseException as exception:
                self._report_interruption(exception)
                raise

    def _access(self, view: memoryview, address: int, key: bytes, completion: Completion, *, reads: bool) -> Status:
        if self._refusing or not self._has_room():
            return self._refuse()
        length, remote_key = len(view), wire.parse_key(key)
        if not 0 <= address < 2**64 - length:
            raise InvalidParam(f"{length} bytes at {address:#x} lie outside any memory")
        if not length:
            return OK
        slot = self._queues.free_slots[-1]
        if length <= wire.SEGMENT_SIZE:  # a copy costs far less than a registration
            local, access = (slot.address, length, slot.key), _Access(completion, None, view) if reads else None
            if not reads:
                slot.view[:length] = view
        elif pin := self._pin(view, reads):
            local, access = (pin.address, length, pin.local_key), _Access(completion, pin, None)
        else:
            return self._refuse()
        try:
            self._in_flight.append((self._queues.free_slots.pop(), access))
            self._queues.post_access(self._pair, local, address, remote_key, reads=reads)
        except BaseException as exception:
            self._report_interruption(exception)
            raise
        return OK if access is None else INPROGRESS

    def _pin(self, view: memoryview, reads: bool) -> Pin | None:
        """None if the locked memory that it needs may come free."""
        domain = self._interface.domain
        try:
            return Pin(domain, view, self._queues.verbs.IBV_ACCESS_LOCAL_WRITE if reads else 0)
        except UcpError as error:
            if isinstance(error, NoMemory):
                if any(access and access.pin for _, access in self._in_flight):
                    return None
            elif view.readonly:  # a read-only mapping of a file cannot be registered even for reading
                return self._pin(memoryview(bytearray(view)), reads)
            domain.warn_of_limit(error)
            raise Unsupported(str(error)) from None

    def _say(self, message: bytes) -> None:
        self._backlog.append(message)
        self._send_backlog()

    def _send_backlog(self) -> None:
        while self._backlog and self._has_room():
            try:
                slot, message = self._queues.free_slots.pop(), self._backlog.popleft()
                slot.view[: len(message)] = message
                self._in_flight.append((slot, None))
                self._queues.post_send(self._pair, slot, len(message))
            except BaseException as exception:
                self._report_interruption(exception)
                raise
        if self._backlog:
            self._interface.waiting[self] = None

    def _has_room(self) -> bool:
        return len(self._in_flight) < SEND_DEPTH and self._queues.has_slot()

    def _refuse(self) -> Status:
        self._refusing = True
        if self.connected and self._owner is not None:
            self._interface.waiting[self] = None
        return NO_RESOURCE

    def _resume(self) -> None:
        """End a pause of the origin.

        A pause only withholds credit. The frames for which the peer still had credit are handled as they come, since
        they lie in the receive queue that all peers share, and leaving them there would stop the others too.
        """
        try:
            if self._credits.release() and self._owner is not None:
                self._say(_GRANT_MESSAGE)
        except BaseException as exception:
            self._report_interruption(exception)
            raise

    # From the interface.

    def use_room(self) -> None:
        self._send_backlog()
        if self._backlog:
            return
        if self._owner is None or not (self._refusing and self.connected):
            self._interface.waiting.pop(self, None)
        elif self._credits.left and self._has_room():
            try:
                self._interface.waiting.pop(self, None)
                self._refusing = False
                self._owner.on_room()
            except BaseException:  # Ctrl-C. The owner is told again
                self._refuse()
                raise

    def on_sent(self) -> None:
        if self.halted:
            return
        slot, access = self._in_flight.popleft()
        self._finished += 1
        if access is not None:
            if access.pin is not None:
                access.pin.close()
            elif access.view is not None:
                access.view[:] = slot.view[: len(access.view)]
                access.view = None
        self._queues.free_slots.append(slot)
        if self._owner is None:
            self._halt_if_drained()
            return
        if access is not None:
            access.completion()
        if self._flushes:
            self._end_flushes()

    def on_message(self, message: memoryview) -> None:
        if not self._receiving:
            return
        self._heard = True
        try:
            if not message:
                raise ProtocolError("a message has no header")
            if len(self._backlog) > _LONGEST_BACKLOG:
                raise ProtocolError("it keeps asking, and reads no answer")
            header = message[0]
            if header >= BARE_GRANT and len(message) > 1:
                self._on_notice(message[1])
                return
            if header > AM_ID and self._credits.note(header) and self._owner is not None:
                self._say(_GRANT_MESSAGE)
            if header < BARE_GRANT and not self._interface.closed:
                self._interface.receiver.handlers[header & AM_ID](message[1:], self._origin)
        except ProtocolError as error:
            self._fail(ProtocolError(f"{self._origin.peer} broke the protocol: {error}"), Notice.REJECTED)

    def on_error(self, status: int, *, sending: bool) -> None:
        if not self.halted:
            self._fail(error_for_status(status, self._origin.peer, sending=sending))

    def on_interrupted(self, exception: BaseException) -> None:
        """A frame or a completion may have been lost."""
        if not self.halted:
            driver = self._interface.driver
            driver.call_at(driver.now() + _LAST_CHANCE, self._halt)  # what it waits to drain may never have been posted
            self._fail(interruption(exception), Notice.REJECTED)

    def _report_interruption(self, exception: BaseException) -> None:
        """Later, since the layer above may be the caller."""
        self._interface.driver.call_soon(partial(self.on_interrupted, exception))

    def _on_notice(self, notice: int) -> None:
        if notice == Notice.FLUSH:
            if self._owner is not None:
                self._say(Notice.FLUSHED.pack())
        elif notice == Notice.FLUSHED and self._answered < self._asked:
            self._answered += 1
            self._end_flushes()
        elif notice == Notice.CLOSED:
            self._fail(PeerClosed(f"{self._origin.peer} has closed"))
        elif notice == Notice.REJECTED:
            self._fail(ConnectionReset(f"{self._origin.peer} has dropped the connection over a frame that it rejects"))
        else:
            raise ProtocolError(f"notice {notice} is unknown, or was not asked for")

    def _end_flushes(self) -> None:
        flushes = self._flushes
        while flushes and flushes[0][0] <= self._finished and flushes[0][1] <= self._answered:
            flushes.popleft()[2]()

    # The end.

    def close(self, farewell: tuple[int, bytes] | None = None) -> None:
        if self._owner is not None:
            try:
                self._wind_up(Notice.CLOSED, farewell)
            except BaseException:  # Ctrl-C. The device must let go of its buffers, and the peer must hear
                self._wind_up(Notice.CLOSED)
                raise

    def destroy(self) -> None:
        self._queues.destroy_pair(self._pair)
        self._queues.free_slots += (slot for slot, _ in self._in_flight)
        self._in_flight.clear()
        self._lose_origin(Canceled("the endpoint on which the message was coming has ended"))

    def _fail(self, error: UcpError, notice: Notice | None = None) -> None:
        """With no `notice`, the peer can be told nothing."""
        owner = self._owner
        try:
            self._end_and_tell(owner, error, notice)
        except BaseException:  # Ctrl-C. Nothing else would tell the owner
            self._end_and_tell(owner, error, notice)
            raise

    def _end_and_tell(self, owner: ChannelOwner | None, error: UcpError, notice: Notice | None) -> None:
        if notice is None:
            self._halt()
        elif owner is not None:
            self._wind_up(notice)
        if owner is not None:
            owner.fail(error)
        self._lose_origin(error)

    def _wind_up(self, notice: Notice, farewell: tuple[int, bytes] | None = None) -> None:
        self._disown()
        # Only halting takes a buffer back from the device, and then nothing more can be sent.
        if self.halted or self._peer is None or any(access and access.pin for _, access in self._in_flight):
            self._halt()
            return
        if farewell is not None:
            self._say(bytes([farewell[0]]) + farewell[1])
        if self._peer.pyucp:
            self._say(notice.pack())
        self._halt_if_drained()

    def _disown(self) -> None:
        self._owner, self._refusing = None, True
        self._flushes.clear()
        for _, access in self._in_flight:
            if access is not None:
                access.view, access.completion = None, _nothing

    def _halt_if_drained(self) -> None:
        if not self._in_flight and not self._backlog:
            self._halt()

    def _halt(self) -> None:
        if not self.halted:
            self._disown()
            self._backlog.clear()
            self._queues.halt_pair(self._pair)
            for _, access in self._in_flight:
                if access is not None and access.pin is not None:
                    access.pin.close()
            self._interface.retire(self)
            self.halted = True  # last, so that a second call finishes one that Ctrl-C has cut short

    def _lose_origin(self, error: UcpError) -> None:
        if self._receiving:
            if not self._interface.closed:
                self._interface.receiver.on_origin_lost(self._origin, error)
            self._receiving = False


def _name(device: wire.DeviceAddress, queue_pair: int) -> str:
    host = f"lid{device.lid}" if device.roce is None else wire.gid_text(device.gid)
    return f"rc_verbs {host}#{queue_pair:#x}"


def _nothing() -> None:
    pass
