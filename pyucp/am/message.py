"""The `ActiveMessage` that a handler is given, and the request that receives its data."""

from __future__ import annotations

from collections.abc import Callable
from sys import getrefcount
from typing import TYPE_CHECKING, Any, Final

from pyucp.base.errors import InvalidParam, MessageTruncated, UcpError
from pyucp.base.status import OK, Status
from pyucp.dt.buffers import Buffer, iterate
from pyucp.dt.generic import Generic
from pyucp.dt.iterator import DataIterator, finish
from pyucp.proto.link import Link
from pyucp.proto.request import Reclaim, Request
from pyucp.proto.stash import Stash
from pyucp.proto.transfer import NO_DATA
from pyucp.rndv.receiver import RndvRecv, Rts
from pyucp.tracing.trace import HandlerCalled
from pyucp.transports.base import Origin

if TYPE_CHECKING:
    from pyucp.am.receiver import AmReceiver

_MOST_UNCHARGED: Final = 1024  # A worker may have one kept message of up to this many bytes that is not charged.


class ActiveMessage:
    """An active message that has arrived. It may be kept after the handler returns.

    `am_id` is the handler's id, `header` is the sender's header, and `length` is the size of the data in bytes.

    A message that is kept counts against its sender's share of the budget until the program takes it: by reading
    `data`, by `recv` or `decline`, or by dropping it.
    """

    __slots__ = (
        *("__weakref__", "_rts", "_data", "_origin", "_read", "_receiver", "_release"),
        *("_reply_ep", "_reply_link", "_stash", "_taken", "am_id", "header", "length"),
    )

    def __init__(
        self,
        receiver: AmReceiver,
        am_id: int,
        header: bytes,
        data: bytes | bytearray,
        reply_link: Link | None,
        origin: Origin,
    ) -> None:
        self.am_id = am_id
        self.header = header
        self._data: bytes | bytearray | None = data
        self.length = len(data)
        self._receiver = receiver
        self._reply_link = reply_link
        if reply_link is not None:  # Holding the endpoint keeps the link in use while the message may be answered.
            self._reply_ep = receiver.endpoint_for(reply_link)
        self._rts: Rts | None = None  # A rendezvous has this in place of `_data`.
        self._stash: Stash | None = None  # This holds the data that a cancelled receive has given back.
        self._origin = origin
        self._release: Callable[[], None] | None = None  # This ends the sender's charge for a kept message.
        self._taken = False  # The user has called `recv` or `decline`.
        self._read = False  # The user has done that, or has read `data`.

    @property
    def data(self) -> bytes | bytearray | None:
        """The bytes, or None for a rendezvous, whose sender waits until it is fetched, declined or dropped."""
        if self._data is not None:
            self._read = True
            if self._release is not None:
                with self._receiver.engine.driver.lock:
                    self._stop_charging()
        return self._data

    def _dispatch(self) -> None:
        """Call the user's handler, and charge the sender if the handler keeps the message without reading it."""
        receiver = self._receiver
        handler = receiver.handlers.get(self.am_id)
        if handler is None:
            receiver.refuse(self)
            return
        if receiver.engine.trace is not None:
            receiver.engine.trace.emit(HandlerCalled, self.am_id, len(self.header), self.length)
        references, returned = getrefcount(self), False
        try:
            handler(self)
            returned = True
        finally:
            # If the handler has raised, the traceback keeps the message alive, and a rendezvous sender would wait on.
            if not returned and self._data is None:
                self.decline()
        # Most handlers keep nothing, and the count of references shows that for far less than a weak reference.
        if getrefcount(self) <= references or self._read:
            return
        if self._data is None or self.length > _MOST_UNCHARGED or self._reply_link is not None:
            self._charge()
            return
        # To charge a small message costs as much as to receive it, and a program that keeps up reads it before the next
        # one comes. So the newest is charged only if it is still unread then.
        earlier, receiver.uncharged = receiver.uncharged, self
        if earlier is not None and not earlier._read:
            earlier._charge()

    def _charge(self) -> None:
        """Count this kept message against its sender, until it is read or dropped."""
        self._release = self._receiver.keep(self, self._origin)
        if self._read:  # Another thread has read it meanwhile.
            self._stop_charging()

    @property
    def reply_ep(self) -> Any:
        """The `Endpoint` to the sender, if it asked for a reply, and otherwise None."""
        # The type is `Any` because `Endpoint` belongs to `core`, a layer above this one.
        return None if self._reply_link is None else self._receiver.endpoint_for(self._reply_link)

    def recv(self, buffer: Buffer) -> Request[int]:
        """Bring the data into `buffer`, and give a request whose result is its length. This may be done only once.

        If the data does not fit, the request fails with `MessageTruncated`, and the send still succeeds.
        """
        driver = self._receiver.engine.driver
        with driver.lock:
            if self._taken:
                raise InvalidParam(f"the active message for handler {self.am_id} has been received or declined already")
            receive = _AmReceive(self, iterate(buffer, True))
            self._start(receive)
            driver.announce_finished()
            if driver.deferred:
                driver.settle()
        return receive

    def _start(self, receive: _AmReceive) -> None:
        """Fill the receive's buffer from wherever the data is: in a stash, in this message, or with the sender."""
        destination = receive.data
        rts = self._take()
        if self.length > len(destination):
            if rts is not None:
                rts.decline()
            text = f"the active message has {self.length} bytes, and the buffer holds {len(destination)}"
            receive.end(MessageTruncated(text, None, self.length))
            return
        self._receiver.engine.unattached[receive] = None
        if self._stash is not None:
            self._stash.empty_into(destination, receive.end)
        elif rts is None:
            destination[: self.length] = memoryview(self._data or b"")
            receive.end(None)
        else:
            receive.fetch = rts.fetch(destination, receive.end)

    def decline(self, status: Status = OK) -> None:
        """Do without the data. The send of a rendezvous ends with `status`; an eager one has ended already."""
        status = Status(status)
        if status > OK:
            raise InvalidParam(f"a message is declined with OK or with an error, not {status.name}")
        driver = self._receiver.engine.driver
        with driver.lock:
            if (rts := self._take()) is not None:
                rts.decline(status)
            driver.announce_finished()
            driver.settle()

    def __repr__(self) -> str:
        kind = "rendezvous" if self._data is None else "eager"
        return f"<ActiveMessage for handler {self.am_id}: {len(self.header)}-byte header, {self.length} bytes, {kind}>"

    def _stop_charging(self) -> None:
        release, self._release = self._release, None
        if release is not None:
            release()

    def _take(self) -> Rts | None:
        """Mark the message as received or declined, and give its RTS if that has yet to be answered."""
        self._taken = self._read = True
        self._stop_charging()
        return None if self._rts is None else self._receiver.claim(self._rts)


def rendezvous_message(
    receiver: AmReceiver, am_id: int, header: bytes, reply_link: Link | None, rts: Rts, origin: Origin
) -> ActiveMessage:
    """Make the message for an RTS, which has a header and a length but no data yet."""
    message = ActiveMessage(receiver, am_id, header, b"", reply_link, origin)
    message._data, message.length, message._rts = None, rts.size, rts
    return message


class _AmReceive(Request[int]):
    """The request that `ActiveMessage.recv` gives. `fetch` is the rendezvous that is filling its buffer, if any."""

    __slots__ = ("_message", "data", "fetch")

    def __init__(self, message: ActiveMessage, data: DataIterator) -> None:
        Request.__init__(self, message._receiver.engine)
        self._message = message
        self.data = data
        self.fetch: RndvRecv | None = None

    def end(self, error: UcpError | None) -> None:
        """Let go of the user's buffer, and finish the request. Only the first call counts."""
        if self.done:
            return
        if not isinstance(self.data, memoryview):
            error = finish(self.data, error)
        self.data, self.fetch = NO_DATA, None
        self._engine.unattached.pop(self, None)
        self._finish(self._message.length, error)

    def _prepare_to_give_back(self) -> object:
        return self.data

    def _give_back(self, buffer: DataIterator | None) -> Reclaim | None:
        """Return the data to the message, because the awaiting task has been cancelled, so `recv` may be called again.

        The result is a function that restarts this request, for a task that awaits it once more. It is None for a
        generic datatype, whose unpacked data cannot be read back.
        """
        message = self._message
        if not self.done:
            buffer = self.data
        if buffer is None or isinstance(buffer, Generic):
            return None
        stash = message._stash
        if stash is not None:
            stash.forget_taker()
        else:
            stash = message._stash = Stash.copy_of(buffer, message.length)
            if self.done or self.fetch is None:
                stash.on_filled(None)
            else:
                self.fetch.divert(stash)
        message._taken, self.data, self.fetch = False, NO_DATA, None
        self._engine.unattached.pop(self, None)
        self._end_given_back()

        def reclaim(at_once: bool) -> bool:
            if message._taken or (at_once and not stash.filled):
                return False
            self._reopen()
            self.data = buffer
            message._start(self)
            return True

        return reclaim

    def _describe(self) -> str:
        return f"receive of {self._message.length} bytes for handler {self._message.am_id} on {self._engine.name}"

    def _stage(self) -> str:
        return "waiting for the data of a rendezvous, which moves only while the sender makes progress"
