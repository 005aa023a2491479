"""The receiving side of tags: turns frames into arrivals, and matches them with receives (`eager_rcv.c`)."""

import itertools
import struct
from collections.abc import Callable
from typing import Final

from pyucp.base.errors import ProtocolError, UcpError, interruption
from pyucp.proto.engine import Engine
from pyucp.proto.flow.budget import Account, OverLimit
from pyucp.proto.flow.wire import Family
from pyucp.proto.reassembly import Reassembler
from pyucp.proto.request import Reclaim
from pyucp.proto.stash import Stash
from pyucp.proto.transfer import NO_DATA
from pyucp.rndv.receiver import Rts
from pyucp.tag.arrivals import Arrival, Fragmented, GivenBack, HeldBack, Landing, Refused, RtsArrival, SyncAck, Whole
from pyucp.tag.match import TAG_MASK_FULL, PostedQueue, UnexpectedQueue
from pyucp.tag.receive import TagReceive
from pyucp.tag.wire import EAGER_FIRST, EAGER_MIDDLE, EAGER_ONLY, SYNC_FIRST, SYNC_ONLY
from pyucp.tracing.call_site import call_site
from pyucp.tracing.trace import MessageDequeued, MessageQueued, ReceivePosted, Taken
from pyucp.transports.base import Origin, Placement

_unpack_only: Final = EAGER_ONLY.unpack_from
_ONLY_PAYLOAD: Final = slice(EAGER_ONLY.size, None)
_MOST_REFUSED: Final = 1024  # A libucp that writes to our FIFO cannot be dropped, so it may be refused without end.


class TagReceiver:
    """The two matching queues of one worker, and the handlers of the frames that feed them."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.posted: PostedQueue[TagReceive] = PostedQueue()
        self.unexpected: UnexpectedQueue[Arrival] = UnexpectedQueue(lambda size: size <= engine.budget.free)
        self.receiving: dict[TagReceive, Arrival] = {}  # These are matched, and their data is still coming.
        self._reassembler = Reassembler(engine)
        self._accounts = engine.budget.accounts[Family.TAG]
        self._refusals = 0  # So many messages in a row have been refused for lack of memory.
        self.numbers = itertools.count(1)  # These number the messages in their order of arrival.
        engine.budget.index_size = lambda: self.unexpected.index_size
        engine.budget.has_posted_receives = lambda: not self.posted.empty
        self._paused = engine.pauses.paused

    # The user's calls come here.

    def post(self, receive: TagReceive, arrival: Arrival | None = None) -> None:
        """Match a receive or queue it. `arrival` is the message that a probe has already taken for it."""
        trace = self.engine.trace
        if trace is not None:
            trace.emit(ReceivePosted, trace.number(receive), receive.tag, receive.mask, len(receive.data))
        if arrival is None and self.unexpected.tags:
            arrival = self.unexpected.find(receive.tag, receive.mask)
        if arrival is None:
            self.posted.add(receive, receive.tag, receive.mask)
            if self._paused:  # The message for this receive may be behind a pause.
                self.engine.budget.review_soon()
        else:
            self._deliver(arrival, receive)

    def probe(self, tag: int, mask: int, remove: bool) -> Arrival | None:
        """Give the message that a receive would take. With `remove`, take it out of the queue for a later `post`."""
        arrival = self.unexpected.find(tag, mask)
        if arrival is not None and remove:
            self._dequeue(arrival)
            if self.engine.trace is not None:
                self.engine.trace.taken.append(Taken(arrival.tag, arrival.length, None, call_site()))
        return arrival

    def discard(self, arrival: Arrival) -> None:
        """Throw away a message that a probe has removed, and answer its sender as a receive would.

        It is received into an empty buffer, so that a sync send gets its ack and a rendezvous its ATS.
        """
        receive = TagReceive(self, memoryview(bytearray()), arrival.tag, TAG_MASK_FULL)
        receive._hand_over()  # The truncation is intended, and needs no report.
        self.post(receive, arrival)

    def give_back(
        self, receive: TagReceive, tag: int, copy: Callable[[], Stash], repost: Callable[[], None]
    ) -> Reclaim | None:
        """Undo a match, so that the message waits in its old place as if the receive had never been posted.

        `copy` makes a stash of the receive's buffer. `repost` makes the receive ready to be matched again.
        """
        if receive.done:
            stash = copy()
            stash.on_filled(None)
        elif receive in self.receiving:
            stash = self.receiving.pop(receive).divert(copy)
        else:
            return None  # A device has matched it, and has yet to say with what.
        receive.data = NO_DATA
        receive._end_given_back()
        message = GivenBack(tag, stash, receive.number, repost)
        # A receive that was posted for the message after this one may be too short, and must not destroy this one.
        other = next((each for each in self.posted if not (each.tag ^ tag) & each.mask and not each.matched), None)
        if other is not None and other.fits(message.length) and self.posted.remove(other, other.tag, other.mask):
            self._deliver(message, other)
        else:
            account = self._accounts[message.origin]
            account.add(message.held())
            self._enqueue(message, account)
            self.unexpected.move_ahead(message, lambda each: each.number < message.number)

        def reclaim(at_once: bool) -> bool:
            if message.repost is None or message not in self.unexpected.tags or (at_once and not stash.filled):
                return False
            message.repost()
            self.post(receive, message)
            return True

        return reclaim

    def abort_all(self, error: UcpError) -> None:
        """End every receive and drop every message, because the worker is closing."""
        for receive in [*self.receiving, *self.posted]:
            receive.end(error)
        self.posted, self.unexpected = PostedQueue(), UnexpectedQueue()

    # The frames come here. A frame is only lent to its handler, so whatever must wait is copied.

    def on_message(self, tag: int, payload: bytes | memoryview, origin: Origin) -> None:
        """Match or queue a whole message. A plug-in protocol's handler calls this, once it has decoded its frame."""
        self._arrive(Whole(tag, bytes(payload), origin))  # A view of the frame would not outlast the handler.

    def on_only(self, frame: memoryview, origin: Origin) -> None:
        """Handle EAGER_ONLY. If a receive is posted, the payload goes straight from the frame to its buffer."""
        try:
            (tag,) = _unpack_only(frame)
        except struct.error:
            (tag,) = EAGER_ONLY.parse(frame)  # This raises the error that says what is wrong.
        receive = self.posted.take(tag)
        if receive is None:
            self._queue(Whole(tag, bytes(frame[_ONLY_PAYLOAD]), origin))
            return
        try:
            receive.take(tag, frame[_ONLY_PAYLOAD])
        except BaseException as exception:  # The receive has left its queue, so nothing else would end it.
            receive.end(interruption(exception))
            raise

    def place_only(self, head: memoryview, length: int, origin: Origin) -> Placement | None:
        """Match a long EAGER_ONLY frame by its header alone, so that the rest can land in the receive's buffer.

        With no receive posted the answer is None. The transport then reads the whole frame, and `on_only` gets it.
        """
        (tag,) = EAGER_ONLY.parse(head)
        landing = Landing(self.engine, tag, length - EAGER_ONLY.size, origin)
        if (receive := self.posted.take(tag)) is None:
            return None
        self._deliver(landing, receive)
        return landing.placement

    def on_sync_only(self, frame: memoryview, origin: Origin) -> None:
        """Handle a sync message in one frame. The ack is sent at the match, and not now."""
        tag, link_id, send_id = SYNC_ONLY.parse(frame)
        self._arrive(Whole(tag, bytes(frame[SYNC_ONLY.size :]), origin, self._acknowledger(link_id, send_id)))

    def on_first(self, frame: memoryview, origin: Origin) -> None:
        tag, length, message_id = EAGER_FIRST.parse(frame)
        self._begin(tag, length, message_id, frame[EAGER_FIRST.size :], origin, None)

    def on_sync_first(self, frame: memoryview, origin: Origin) -> None:
        tag, length, message_id, link_id, send_id = SYNC_FIRST.parse(frame)
        self._begin(tag, length, message_id, frame[SYNC_FIRST.size :], origin, self._acknowledger(link_id, send_id))

    def on_middle(self, frame: memoryview, origin: Origin) -> None:
        """Handle a later fragment, which names its message by id and carries no tag."""
        message_id, offset = EAGER_MIDDLE.parse(frame)
        self._reassembler.add(message_id, offset, frame[EAGER_MIDDLE.size :], origin)

    def place_middle(self, head: memoryview, length: int, origin: Origin) -> Placement | None:
        message_id, offset = EAGER_MIDDLE.parse(head)
        return self._reassembler.place(message_id, offset, length - EAGER_MIDDLE.size, EAGER_MIDDLE.size)

    def on_rts(self, tag: int, rts: Rts, rest: memoryview, origin: Origin) -> None:
        """Match or queue a rendezvous message, whose RTS `rndv` has parsed."""
        self._arrive(RtsArrival(tag, rts, origin))

    def on_held_back(self, tag: int, rts: Rts, rest: memoryview, origin: Origin) -> None:
        """Match or queue the RTS of a message that flow control has held back, and fetch it when there is room."""
        message = HeldBack(tag, rts, origin)
        self._arrive(message)
        if message in self.unexpected.tags:
            message.account.fetches[message.fetch_if_room] = None
            self.engine.budget.wait_for_room(message.account)

    def _begin(
        self, tag: int, length: int, message_id: int, payload: memoryview, origin: Origin, ack: SyncAck | None
    ) -> None:
        """Match or queue a message by its first fragment, which may be all of it."""
        if len(payload) > length:
            raise ProtocolError(f"a first fragment carries {len(payload)} bytes of a {length}-byte message")
        if len(payload) == length:
            self._arrive(Whole(tag, bytes(payload), origin, ack))
            return
        message = Fragmented(tag, length, origin, ack)
        message.assembly = self._reassembler.begin(message_id, length, origin, message.on_end, self._accounts[origin])
        self._arrive(message)
        self._reassembler.add(message_id, 0, payload, origin)

    def _acknowledger(self, link_id: int, send_id: int) -> SyncAck | None:
        """Prepare the ack of a sync message, unless its link has ended."""
        link = self.engine.links.find(link_id)
        return None if link is None else SyncAck(link, send_id)

    def _arrive(self, arrival: Arrival) -> None:
        """Give a new message to the earliest receive that it matches, or else queue it."""
        receive = self.posted.take(arrival.tag)
        if receive is None:
            self._queue(arrival)
        else:
            self._deliver(arrival, receive)

    def _queue(self, arrival: Arrival) -> None:
        """Keep an unexpected message, at the cost of its sender's account.

        If memory is about to run out, a `Refused` takes its place, and the error drops the connection.
        """
        account = self._accounts[arrival.origin]
        try:
            account.charge(arrival.held())
        except OverLimit as error:
            self._refusals += 1
            if self._refusals <= _MOST_REFUSED:
                account.add((refused := Refused(arrival, str(error))).held())
                self._enqueue(refused, account)
            raise
        self._refusals = 0
        self._enqueue(arrival, account)

    def _enqueue(self, arrival: Arrival, account: Account) -> None:
        arrival.account = account
        arrival.number = arrival.number or next(self.numbers)
        self.unexpected.add(arrival, arrival.tag)
        if (trace := self.engine.trace) is not None:
            trace.emit(MessageQueued, trace.number(arrival), arrival.tag, arrival.length)

    def _dequeue(self, arrival: Arrival) -> None:
        self.unexpected.remove(arrival)
        arrival.on_dequeued()
        if (trace := self.engine.trace) is not None:
            trace.emit(MessageDequeued, trace.number(arrival))
            trace.forget(arrival)

    def _deliver(self, arrival: Arrival, receive: TagReceive) -> None:
        """Bring a message and its receive together. If that raises, both sides are told, so that neither hangs."""
        try:
            if arrival in self.unexpected.tags:
                self._dequeue(arrival)
            arrival.deliver(receive)
            if arrival.number:
                receive.number = arrival.number
            if not receive.done:
                self.receiving[receive] = arrival
        except BaseException as exception:
            error = interruption(exception)
            receive.end(error)
            if arrival not in self.unexpected.tags:
                arrival.abandon(error)
            raise
