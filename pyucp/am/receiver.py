"""The receiving side of active messages, which turns frames into messages and queues each for its handler.

The `on_*` methods run inside a transport's callback, where the frame is only lent. So they copy what they need, and
defer the user's handler until the stack is at rest.
"""

import logging
import operator
import struct
import weakref
from collections.abc import Callable
from functools import partial
from typing import Final

from pyucp.am import wire
from pyucp.am.message import ActiveMessage, rendezvous_message
from pyucp.base.errors import InvalidParam, ProtocolError, UcpError
from pyucp.base.header import Header
from pyucp.base.status import Status
from pyucp.proto.engine import Engine
from pyucp.proto.flow.budget import ENTRY_SIZE, RTS_SIZE, Account
from pyucp.proto.flow.wire import Family
from pyucp.proto.link import Link
from pyucp.proto.reassembly import Reassembler
from pyucp.rndv.receiver import Rts
from pyucp.transports.base import Origin

logger = logging.getLogger("pyucp")

AmHandler = Callable[[ActiveMessage], object]

_unpack_word: Final = wire.SINGLE.unpack_from
_AFTER_WORD: Final = slice(wire.SINGLE.size, None)
_KEPT_SIZE: Final = 2 * ENTRY_SIZE  # A kept message and its weak reference are charged this, beside its bytes.


def checked_am_id(am_id: int) -> int:
    """Give the user's handler id as an `int`, or raise if it does not fit the 16 bits that the wire has for it."""
    try:
        number = operator.index(am_id)
    except TypeError:
        raise TypeError(f"an active message's id must be an integer, not {type(am_id).__name__}") from None
    if not 0 <= number <= wire.MAX_AM_ID:
        raise InvalidParam(f"an active message's id must be from 0 to {wire.MAX_AM_ID}, not {number}")
    return number


class _AssemblyBuffer:
    """The buffer in which the fragments of an eager message are put together, since no receive supplies one.

    It grows as bytes really come, so a peer cannot make us allocate memory just by claiming a length. The bytes count
    against the sender's share of the budget until the message is whole.
    """

    __slots__ = ("_account", "_ahead", "_charged", "data")

    def __init__(self, account: Account) -> None:
        self._account = account
        self._charged = 0
        self.data = bytearray()
        self._ahead: dict[int, bytes] = {}  # Fragments that another lane has brought early wait here, by offset.

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, span: slice) -> memoryview:
        return memoryview(self.data[span])

    def __setitem__(self, span: slice, payload: bytes | memoryview) -> None:
        """Append a fragment if it is the next one, and otherwise keep it until those before it have come."""
        self._account.charge(len(payload), pausing=False)  # Pausing the sender would keep the message from ending.
        self._charged += len(payload)
        data = self.data
        if span.start == len(data):
            data += payload
            while len(data) in self._ahead:
                data += self._ahead.pop(len(data))
        elif len(payload):
            self._ahead[span.start] = bytes(payload)

    def stop_charging(self) -> None:
        """Take the bytes off the sender's account, because the message is whole or has been lost."""
        charged, self._charged = self._charged, 0
        self._account.release(charged)


class AmReceiver:
    """A worker's table of handlers, and the methods that make an `ActiveMessage` from the frames of each message."""

    endpoint_for: Callable[[Link], object]  # The worker sets this. It gives the user's endpoint on a link.

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.handlers: dict[int, AmHandler] = {}
        self._reassembler = Reassembler(engine)
        self._defer = engine.driver.deferred.append
        self._unanswered: dict[Rts, weakref.ref[ActiveMessage]] = {}  # The senders of these are still waiting.
        self._warned: set[int] = set()  # These ids have been reported as having no handler.
        self._accounts = engine.budget.accounts[Family.AM]
        self.uncharged: ActiveMessage | None = None  # This is the newest small message that a handler has kept.
        self._kept: dict[weakref.ref[ActiveMessage], tuple[Account, int]] = {}  # Each has its account and its charge.

    def claim(self, rts: Rts) -> Rts | None:
        """Give `rts` back to the first caller, who must then fetch its data or decline it, and None to later ones.

        `recv`, `decline` and the dropping of the message all come here, so that an RTS is answered exactly once.
        """
        return rts if self._unanswered.pop(rts, None) else None

    def keep(self, message: ActiveMessage, origin: Origin) -> Callable[[], None]:
        """Charge the sender for a message that its handler has put aside unread, and give a function that undoes this.

        A consumer that is slower than the sender would otherwise let its queue of messages grow without bound.
        """
        defer = self.engine.driver.defer  # The message may be read or dropped in any thread, at any moment.

        def release() -> None:
            defer(partial(self._release_kept, reference))

        reference = weakref.ref(message, lambda _: release())
        size = _KEPT_SIZE + len(message.header) + (message.length if message._rts is None else RTS_SIZE)
        account = self._accounts[origin]
        self._kept[reference] = account, size
        account.add(size, pausing=True)
        return release

    def _release_kept(self, reference: weakref.ref[ActiveMessage]) -> None:
        if (entry := self._kept.pop(reference, None)) is not None:
            account, size = entry
            account.release(size)

    def on_single(self, frame: memoryview, origin: Origin) -> None:
        """Handle a message that is whole in one frame. This is every small message's path, so it is kept short."""
        try:
            am_id, _, header_length = _unpack_word(frame)
        except struct.error:
            am_id, _, header_length = wire.SINGLE.parse(frame)  # This raises an error that says what is wrong.
        if header_length:
            _, _, header, data = _split(frame, wire.SINGLE, len(frame))
            self._defer(ActiveMessage(self, am_id, header, data.tobytes(), None, origin)._dispatch)
        else:
            self._defer(ActiveMessage(self, am_id, b"", frame[_AFTER_WORD].tobytes(), None, origin)._dispatch)

    def on_single_reply(self, frame: memoryview, origin: Origin) -> None:
        """Handle a one-frame message that asks for a reply. It is dropped if the link that it names has gone."""
        footer = wire.SINGLE_REPLY_FOOTER
        am_id, _, header, data = _split(frame, wire.SINGLE_REPLY, len(frame) - footer.size)
        (link_id,) = footer.parse(frame[-footer.size :])
        if (link := self.engine.links.find(link_id)) is not None:
            self._arrived(ActiveMessage(self, am_id, header, bytes(data), link, origin))

    def on_first(self, frame: memoryview, origin: Origin) -> None:
        """Begin to put a message together. If the link that it names has gone, its fragments are dropped."""
        am_id, flags, header, data = _split(frame, wire.FIRST, len(frame) - wire.FIRST_FOOTER.size)
        message_id, link_id, length = wire.FIRST_FOOTER.parse(frame[-wire.FIRST_FOOTER.size :])
        link = self.engine.links.find(link_id)
        self.engine.budget.check_length(length)
        whole = _AssemblyBuffer(self._accounts[origin])

        def on_end(error: UcpError | None) -> None:
            whole.stop_charging()
            if error is None and link is not None:
                reply_link = _reply_link(link, flags)
                self._arrived(ActiveMessage(self, am_id, header, whole.data, reply_link, origin))

        assembly = self._reassembler.begin((link_id, message_id), length, origin, on_end, extra=len(header))
        assembly.set_destination(None if link is None else whole)
        self._reassembler.add((link_id, message_id), 0, data, origin)

    def on_middle(self, frame: memoryview, origin: Origin) -> None:
        """Add a later fragment to its message. On another lane it may have overtaken the first one."""
        footer = wire.MIDDLE_FOOTER
        (offset,) = wire.MIDDLE.parse(frame)
        message_id, link_id = footer.parse(frame[wire.MIDDLE.size :][-footer.size :])
        self.engine.links.find(link_id)  # This raises for an id that this worker has never given out.
        self._reassembler.add((link_id, message_id), offset, frame[wire.MIDDLE.size : -footer.size], origin)

    def on_rts(self, word: int, rts: Rts, rest: memoryview, origin: Origin) -> None:
        """Make a message of an RTS, and watch it, so that the sender is answered even if the user just drops it."""
        am_id, flags, header_length = wire.SINGLE.parse(word.to_bytes(8, "little"))
        if header_length > len(rest):
            raise ProtocolError(f"an RTS has {len(rest)} bytes left for a header of {header_length}")
        if rts.link is not None:
            header = bytes(rest[len(rest) - header_length :])
            reply_link = _reply_link(rts.link, flags)
            message = rendezvous_message(self, am_id, header, reply_link, rts, origin)
            # The garbage collector may run the callback at any point, so the callback only defers the ATS. `claim`
            # drops the weak reference, so an answered message has no callback.
            release, defer = partial(self._release_sender, rts), self.engine.driver.defer
            self._unanswered[rts] = weakref.ref(message, lambda _: defer(release))
            self._arrived(message)

    def _release_sender(self, rts: Rts) -> None:
        """Let the peer's send complete, because the user has dropped its message without receiving or declining it."""
        if self.claim(rts) is not None:
            rts.decline()

    def _arrived(self, message: ActiveMessage) -> None:
        self._defer(message._dispatch)

    def refuse(self, message: ActiveMessage) -> None:
        """Decline a message that has no handler, which fails a rendezvous send, and warn once for each id."""
        message.decline(Status.INVALID_PARAM)
        if message.am_id not in self._warned:
            self._warned.add(message.am_id)
            logger.warning(
                "%s has no handler for active message id %d, and drops such messages; call set_am_handler first",
                self.engine.name,
                message.am_id,
            )


def _reply_link(link: Link, flags: int) -> Link | None:
    return link if flags & wire.REPLY_FLAG else None


def _split(frame: memoryview, layout: Header, end: int) -> tuple[int, int, bytes, memoryview]:
    """Give the handler's id, the flags, the user's header and the data of a frame whose footer starts at `end`."""
    am_id, flags, header_length = layout.parse(frame)
    header_start = end - header_length
    if header_start < layout.size:
        raise ProtocolError(f"{layout.name} has {len(frame)} bytes, too few for a user header of {header_length}")
    return am_id, flags, bytes(frame[header_start:end]) if header_length else b"", frame[layout.size : header_start]
