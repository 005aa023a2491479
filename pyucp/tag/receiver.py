"""The receiving side of tags: turns frames into arrivals, and brings arrivals and receives together."""

import functools

from pyucp.base.errors import ProtocolError, UcpError, interruption
from pyucp.base.trace import MessageDequeued, MessageQueued, ReceivePosted
from pyucp.proto.engine import Engine
from pyucp.rndv.fetch import Announcement, Announcements
from pyucp.rndv.wire import Opcode
from pyucp.tag.arrivals import Acknowledge, Announced, Arrival, Fragmented, Whole
from pyucp.tag.match import PostedQueue, UnexpectedQueue
from pyucp.tag.receive import TagReceive
from pyucp.tag.wire import EAGER_FIRST, EAGER_MIDDLE, EAGER_ONLY, SYNC_ACK, SYNC_FIRST, SYNC_ONLY
from pyucp.transports.base import Origin, Placement


class _Strays:
    """Fragments that have overtaken their first, as they can when a peer sends on several lanes."""

    def __init__(self, table: dict[int, "_Strays"], message_id: int, origin: Origin) -> None:
        self.fragments: list[tuple[int, bytes]] = []
        self.origin = origin
        self._table = table
        self._message_id = message_id

    def abort(self, error: UcpError) -> None:
        del self._table[self._message_id]


class TagReceiver:
    def __init__(self, engine: Engine, announcements: Announcements) -> None:
        self.engine = engine
        self.posted: PostedQueue[TagReceive] = PostedQueue()
        self.unexpected: UnexpectedQueue[Arrival] = UnexpectedQueue()
        self.receiving: dict[TagReceive, Arrival] = {}  # matched, with data still to come
        self._partial: dict[int, Fragmented] = {}  # by message id
        self._strays: dict[int, _Strays] = {}
        engine.handle(EAGER_ONLY, self._on_only)
        engine.handle(EAGER_FIRST, self._on_first)
        engine.handle(EAGER_MIDDLE, self._on_middle, self._place_middle)
        engine.handle(SYNC_ONLY, self._on_sync_only)
        engine.handle(SYNC_FIRST, self._on_sync_first)
        announcements.route(Opcode.TAG, self._on_rts)

    # From the user.

    def post(self, receive: TagReceive, arrival: Arrival | None = None) -> None:
        """Match a receive or queue it. `arrival` is the message that a probe has already taken for it."""
        trace = self.engine.trace
        if trace is not None:
            trace.emit(ReceivePosted, trace.number(receive), receive.tag, receive.mask, len(receive.data))
        if arrival is None and self.unexpected.tags:
            arrival = self.probe(receive.tag, receive.mask, True)
        if arrival is None:
            self.posted.add(receive, receive.tag, receive.mask)
        else:
            self._deliver(arrival, receive)

    def probe(self, tag: int, mask: int, remove: bool) -> Arrival | None:
        arrival = self.unexpected.find(tag, mask)
        if arrival is not None and remove:
            self.unexpected.remove(arrival)
            if (trace := self.engine.trace) is not None:
                trace.emit(MessageDequeued, trace.number(arrival))
                trace.forget(arrival)
        return arrival

    def abort_all(self, error: UcpError) -> None:
        for receive in [*self.receiving, *self.posted]:
            receive.end(error)
        self.posted, self.unexpected = PostedQueue(), UnexpectedQueue()

    # From the transports.

    def _on_only(self, frame: memoryview, origin: Origin) -> None:
        (tag,) = EAGER_ONLY.parse(frame)
        receive = self.posted.take(tag)
        if receive is None:
            self._queue(Whole(tag, bytes(frame[EAGER_ONLY.size :]), origin))
        else:
            receive.take(tag, frame[EAGER_ONLY.size :])

    def _on_sync_only(self, frame: memoryview, origin: Origin) -> None:
        tag, link_id, send_id = SYNC_ONLY.parse(frame)
        self._arrive(Whole(tag, bytes(frame[SYNC_ONLY.size :]), origin, self._acknowledger(link_id, send_id)))

    def _on_first(self, frame: memoryview, origin: Origin) -> None:
        tag, length, message_id = EAGER_FIRST.parse(frame)
        self._begin(tag, length, message_id, frame[EAGER_FIRST.size :], origin, None)

    def _on_sync_first(self, frame: memoryview, origin: Origin) -> None:
        tag, length, message_id, link_id, send_id = SYNC_FIRST.parse(frame)
        self._begin(tag, length, message_id, frame[SYNC_FIRST.size :], origin, self._acknowledger(link_id, send_id))

    def _on_middle(self, frame: memoryview, origin: Origin) -> None:
        message_id, offset = EAGER_MIDDLE.parse(frame)
        payload = frame[EAGER_MIDDLE.size :]
        if (message := self._partial.get(message_id)) is not None:
            message.assembly.add(offset, payload)
            return
        if (strays := self._strays.get(message_id)) is None:
            strays = self._strays[message_id] = _Strays(self._strays, message_id, origin)
            self.engine.depend(strays, origin)
        strays.fragments.append((offset, bytes(payload)))

    def _place_middle(self, head: memoryview, length: int, origin: Origin) -> Placement | None:
        message_id, offset = EAGER_MIDDLE.parse(head)
        if (message := self._partial.get(message_id)) is None:
            return None
        return message.assembly.place(offset, length - EAGER_MIDDLE.size, EAGER_MIDDLE.size)

    def _on_rts(self, tag: int, announcement: Announcement, rest: memoryview, origin: Origin) -> None:
        self._arrive(Announced(tag, announcement, origin))

    def _begin(
        self, tag: int, length: int, message_id: int, payload: memoryview, origin: Origin, ack: Acknowledge | None
    ) -> None:
        if len(payload) > length:
            raise ProtocolError(f"a first fragment carries {len(payload)} bytes of a {length}-byte message")
        if len(payload) == length:
            self._arrive(Whole(tag, bytes(payload), origin, ack))
            return
        if message_id in self._partial:
            raise ProtocolError(f"two unfinished messages have the id {message_id:#x}")

        def on_end() -> None:
            del self._partial[message_id]
            self.engine.undepend(message, origin)

        message = self._partial[message_id] = Fragmented(tag, length, origin, ack, on_end)
        self.engine.depend(message, origin)
        self._arrive(message)
        message.assembly.add(0, payload)
        if (strays := self._strays.pop(message_id, None)) is not None:
            self.engine.undepend(strays, strays.origin)
            for offset, fragment in strays.fragments:
                if message.assembly.whole:
                    raise ProtocolError(f"a {length}-byte message has more fragments than it has room for")
                message.assembly.add(offset, fragment)

    def _acknowledger(self, link_id: int, send_id: int) -> Acknowledge | None:
        link = self.engine.links.find(link_id)
        if link is None:
            return None
        return functools.partial(link.send_control, SYNC_ACK.am_id, SYNC_ACK.pack(send_id, 0))

    def _arrive(self, arrival: Arrival) -> None:
        receive = self.posted.take(arrival.tag)
        if receive is None:
            self._queue(arrival)
        else:
            self._deliver(arrival, receive)

    def _queue(self, arrival: Arrival) -> None:
        self.unexpected.add(arrival, arrival.tag)
        if (trace := self.engine.trace) is not None:
            trace.emit(MessageQueued, trace.number(arrival), arrival.tag, arrival.length)

    def _deliver(self, arrival: Arrival, receive: TagReceive) -> None:
        try:
            arrival.deliver(receive)
            if not receive.done:
                self.receiving[receive] = arrival
        except BaseException as exception:
            receive.end(interruption(exception))
            raise
