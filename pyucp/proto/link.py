"""The link: an endpoint as protocols see it.

A link exists as soon as either side needs it, with or without a user's `Endpoint` on top.

- Operations leave in the order posted. One that is blocked holds back those behind it.
- Control frames, and then transfers that answer the peer, go ahead of them: they may be blocked on the peer,
  and the peer on our answer.
- Every unfinished operation is in `operations` or `inline_sends`, and the link's end aborts them all. No family
  has a failure path of its own.
"""

from __future__ import annotations

import enum
import typing
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from typing import Final

from pyucp.base.errors import PeerClosed, UcpError, interruption
from pyucp.base.status import INPROGRESS, NO_RESOURCE, OK
from pyucp.drivers.driver import logger
from pyucp.proto.engine import Abortable, Engine
from pyucp.proto.flow.budget import ENTRY_SIZE, OverLimit
from pyucp.proto.flow.window import Windows
from pyucp.proto.inline import InlineSend, inline_send
from pyucp.proto.lane import Lane, LaneConfig, LinkConfig, Locality, NoChannel, PeerKind, TracedChannel
from pyucp.proto.ledger import Ledger
from pyucp.proto.protocol import Operation, Protocol
from pyucp.proto.reconfig import Reconfig
from pyucp.proto.transfer import Transfer
from pyucp.tracing.trace import LaneOpened, LinkMoved, LinkOpened, ProtocolChosen, RemoteIdLearnt, TransferPosted
from pyucp.transports.base import Channel, Completion, Interface, PausableOrigin

_NO_CHANNEL: Final = NoChannel()
_FEW_ANSWERS: Final = 4096


class State(enum.StrEnum):
    WIRING = "wiring"  # no lane can be used yet
    OPEN = "open"
    FAILED = "failed"  # by the peer or the network
    CLOSED = "closed"  # by this side


@typing.runtime_checkable
class Queued(Abortable, typing.Protocol):
    def advance(self) -> bool:
        """Go as far as the link allows. True once it no longer needs its place in the queue."""


class Wiring(typing.Protocol):
    """How a link finds and leaves its peer. Installed by wireup."""

    @property
    def awaits_answer(self) -> bool:
        """Whether a wireup message is due on a connection whose loss the link would not hear of."""

    def request_remote_id(self) -> None:
        """Find out the peer's id for this link, if that is not under way."""

    def disconnect(self, completion: Completion) -> None:
        """The user has closed the endpoint, and nothing is left unconfirmed. May complete at once."""

    def abandon(self, error: UcpError) -> None:
        """The user has closed the endpoint by force. Whatever is unfinished ends with `error`."""

    def on_end(self) -> tuple[int, bytes] | None:
        """The link has ended. Gives a last frame that tells the peer so, if there is one."""


class _Unwired:
    """All that the worker asks of a link whose making Ctrl-C has cut short."""

    awaits_answer = False

    def on_end(self) -> None:
        pass


_UNWIRED: Final = typing.cast(Wiring, _Unwired())


class Link:
    # A large job has tens of thousands. Hence the slots, and lists for the short queues: an empty deque is 760 bytes.
    __slots__ = (
        *("_inline_completion", "am", "answers", "completions_due", "config", "confirmed", "control", "cut_short"),
        *("endpoint", "engine", "error", "fenced", "id", "in_order", "inline_sends", "inline_sizes", "lanes"),
        *("held_back", "on_failure", "operations", "out_of_order", "peer", "pending", "posted", "refused"),
        *("remote_id", "state", "stream", "tables", "unannounced", "unflushed", "windows", "wiring"),
    )

    def __init__(self, engine: Engine, peer: str) -> None:
        self.engine = engine
        self.peer = peer  # in words, for messages
        self.wiring: Wiring = _UNWIRED
        self.remote_id = 0
        self.state = State.WIRING
        self.error: UcpError | None = None
        self.on_failure: Callable[[UcpError], object] | None = None
        self.endpoint: typing.Any = None  # a `wireup.handle.Handle`, once the user has met the link
        self.stream: typing.Any = None  # the bytes received, once the stream family has any to keep

        self.lanes: Sequence[Lane] = ()  # numbered as in `config`
        self.refused: set[int] = set()  # the lanes on which the system has forbidden access to the peer's memory
        self.config: LinkConfig | None = None
        self.am: Channel = _NO_CHANNEL
        self.tables = engine.selector.tables(None)
        self.inline_sizes = self.tables.inline_sizes

        self.operations: dict[Abortable, None] = {}
        self.inline_sends: deque[InlineSend] = deque()  # unfinished, oldest first; too many and brief for `operations`
        self._inline_completion = self._on_inline_sent
        self.pending: deque[Queued] = deque()
        self.answers: list[Queued] = []
        self.control: list[tuple[int, bytes]] = []
        self.windows = Windows(self)
        self.held_back = Ledger()  # These eager sends went as a rendezvous, since the peer had no room for them.
        self.posted = 0  # transfers that carried data to the peer
        self.confirmed = 0  # how many of them a flush has covered
        self.in_order = Ledger()  # operations on the peer's memory, which it applies in the order sent
        self.out_of_order = Ledger()  # those that a later one could overtake, were it not for a fence
        self.unannounced = Ledger()  # A flush waits for these sends too, such as a put that has yet to send its ATP.
        self.completions_due: deque[int] = deque()  # tickets of `in_order` that a bare count will settle
        self.fenced = 0  # the last ticket of `in_order` that a fence has put before all later operations
        self.unflushed: set[int] = set()  # the lanes with puts that a fence has yet to confirm
        self.cut_short = False  # its end aborted a transfer
        self.id = engine.links.add(self)  # last, so that Ctrl-C cannot leave half a link there
        if engine.trace is not None:
            engine.trace.emit(LinkOpened, self.id, peer)

    # Set-up, by wireup.

    def make_lane(self, config: LaneConfig, channel: Channel, interface: Interface) -> Lane:
        trace = self.engine.trace
        if trace is None:
            return Lane(config, channel, interface)
        trace.emit(LaneOpened, self.id, str(config.device), channel.name)
        return Lane(config, TracedChannel(channel, trace), interface)

    def open(self, lanes: Sequence[Lane], locality: Locality, peer: PeerKind) -> None:
        """Start using the lanes, of which the first is `am`. What was posted meanwhile selects its protocol now."""
        am, *others = self.lanes = tuple(lanes)
        self.config = LinkConfig(am.config, tuple(lane.config for lane in others), locality, peer)
        self.am = am.channel
        self.tables = self.engine.selector.tables(self.config)
        if self.engine.trace is None:  # a trace shows every step
            self.inline_sizes = self.tables.inline_sizes
        self._move(State.OPEN, self.route)
        self.on_room()

    def learn_remote_id(self, remote_id: int) -> None:
        self.remote_id = remote_id
        if self.engine.trace is not None:
            self.engine.trace.emit(RemoteIdLearnt, self.id, remote_id)
        self.on_room()

    # Sending.

    def has_remote_id(self) -> bool:
        """For a protocol that needs an answer. If not, the id is asked for, and the protocol is blocked."""
        if not self.remote_id:
            self.wiring.request_remote_id()
        return bool(self.remote_id)

    def select(self, transfer: Transfer) -> Protocol:
        if transfer.key is None or self.config is None:
            table = self.tables[transfer.operation, type(transfer.data)]
        else:
            table = self.tables[transfer.operation, type(transfer.data), self.config.reach(transfer.key, self.refused)]
        transfer.protocol = protocol = table.protocols[bisect_left(table.ends, transfer.footprint)]
        trace = self.engine.trace
        if trace is not None and self.config is not None:
            trace.emit(ProtocolChosen, trace.number(transfer), protocol.name)
        return protocol

    def send_inline(
        self, operation: Operation, am_id: int, header: bytes, data: object, tag: int | None = None
    ) -> InlineSend | None:
        """Send a small message as one frame, if that can be done now. If not, `submit` it."""
        if type(data) is not bytes and type(data) is not memoryview:
            return None
        if self.pending or (length := len(data)) > self.inline_sizes[operation]:
            return None
        window = self.windows[operation]
        if (free := window.free - length - ENTRY_SIZE) < 0:
            return None
        try:
            status = self.am.am_send(am_id, header, data, self._inline_completion)
            if status is NO_RESOURCE:
                return None
            window.free = free
            self.posted += 1
            send = inline_send(self.engine, status, (self, operation, length, tag))
            if status is INPROGRESS:
                self.inline_sends.append(send)
        except BaseException as exception:
            self.fail(interruption(exception))
            raise
        if self.engine.driver.deferred:
            self.engine.driver.settle()
        return send

    def _on_inline_sent(self) -> None:
        send = self.inline_sends[0]
        if send._callbacks is None:
            send.status, send.done = OK, True
        else:
            send._finish(None, None)
        del self.inline_sends[0]

    def submit(self, transfer: Transfer) -> None:
        """Send a transfer, after all that were posted before it."""
        if self.engine.trace is not None:
            self._trace_posted(transfer)
        try:
            self.posted += 1
            self.operations[transfer] = None
            self.select(transfer)
            if self.pending or not transfer.advance():
                self.pending.append(transfer)
            self._review_pauses()
        except BaseException as exception:
            self.fail(interruption(exception))
            raise

    def admit(self, send: Transfer) -> bool:
        """Spend the credit for a message whose turn has come. False means that it must wait for a grant."""
        if self.config is None or self.error is not None:
            return self.error is not None  # The protocol of a link that has ended refuses the message.
        if isinstance(send.protocol, Reconfig):
            self.select(send)
        return self.windows[send.operation].admit(send)

    def hold_back(self, send: Transfer, rendezvous: Protocol) -> None:
        """Announce an eager message for which the peer has no room. A flush still waits until it has been fetched."""
        send.protocol = rendezvous
        if send.operation is not Operation.TAG_SEND_SYNC:  # That waits for its receive in any case.
            send.held_back = self.held_back.add()
        if (trace := self.engine.trace) is not None:
            trace.emit(ProtocolChosen, trace.number(send), rendezvous.name)

    def answer(self, transfer: Transfer, protocol: Protocol | None = None) -> None:
        """Begin a transfer that the peer has set off, and that so has no place in the order of sends.

        A fragment of a pipeline brings its `protocol`, which was selected with the pipeline's.
        """
        if self.engine.trace is not None:
            self._trace_posted(transfer)
        try:
            self.operations[transfer] = None
            transfer.protocol = protocol or self.select(transfer)
            if not transfer.protocol.progress(transfer):
                self.answers.append(transfer)
            self._limit_answers()
            self._review_pauses()
        except BaseException as exception:  # a get may copy for a long time, so Ctrl-C is likely to strike here
            self.fail(interruption(exception))
            raise

    def enqueue(self, operation: Queued) -> None:
        """Give its turn in the order of sends to an operation that carries no data, such as a flush."""
        if self.error is not None:
            operation.abort(self.error)
            return
        self.operations[operation] = None
        if self.pending or not operation.advance():
            self.pending.append(operation)
        self._review_pauses()

    def awaits_answer_behind(self, origin: PausableOrigin) -> bool:
        """Whether an unfinished send, fetch or flush may need a frame that the pause of `origin` would hold up."""
        held_up = not self.lanes or any(origin.holds_up(lane.transport_channel) for lane in self.lanes)
        return held_up and any(isinstance(operation, Queued) for operation in self.operations)

    def _review_pauses(self) -> None:
        if self.engine.pauses.paused and self.operations:
            self.engine.budget.review_soon()

    def send_control(self, am_id: int, frame: bytes) -> None:
        if self.error is None and (self.control or self.am.am_send(am_id, frame, b"", None) is NO_RESOURCE):
            self.control.append((am_id, frame))
            self._limit_answers()

    def _limit_answers(self) -> None:
        """A peer may go on asking, and never read."""
        count = len(self.control) + len(self.answers)
        if count > _FEW_ANSWERS and count * ENTRY_SIZE > self.engine.budget.limit:
            error = OverLimit(f"{self.engine.name} holds {count} answers that {self.peer} does not read")
            logger.warning("dropped an endpoint: %s", error)
            self.fail(error)

    def on_room(self) -> None:
        control = self.control
        try:
            while True:
                if not control:
                    break
                if self.am.am_send(*control[0], b"", None) is NO_RESOURCE:
                    return
                del control[0]
            for queue in self.answers, self.pending:
                while True:
                    if not queue:
                        break
                    if not queue[0].advance():
                        return
                    if queue:  # else advancing has ended the link
                        del queue[0]
                    continue  # for Ctrl-C: see test_loop_jumps.py
        except BaseException as exception:
            self.fail(interruption(exception))
            raise

    # The end.

    def fail(self, error: UcpError) -> None:
        """The peer is lost, or can no longer be trusted to be in step with us."""
        if self.error is None:
            if self.on_failure is not None:
                error._known = True  # The user's `on_error` gets it, so the requests that fail with it need no report.
            try:
                self._end(State.FAILED, error)
            finally:
                if self.error is not None and self.on_failure is not None:
                    self.on_failure(error)

    def close(self, error: UcpError) -> None:
        """End the link from this side. Whatever is unfinished ends with `error`."""
        if self.error is None:
            self._end(State.CLOSED, error)

    def _end(self, state: State, error: UcpError) -> None:
        try:
            self._let_go(state, error)
        except BaseException:  # Ctrl-C. Nothing else would end the operations
            self._let_go(state, error)
            raise

    def _let_go(self, state: State, error: UcpError) -> None:
        self.error = error
        self.operations.update(dict.fromkeys(self.inline_sends))
        self.inline_sends.clear()
        self.cut_short = any(isinstance(operation, Transfer | InlineSend) for operation in self.operations)
        if state is State.FAILED and self.confirmed < self.posted:
            if self.in_order.open or self.unflushed:
                self.engine.lost_access = self.engine.lost_access or error
            if self.on_failure is None and not isinstance(error, PeerClosed):
                self.engine.losses.add(self.id, self.peer, error)
        self._move(state, str(error))
        self.engine.links.remove(self.id)
        self.am, self.tables = _NO_CHANNEL, self.engine.selector.tables(None)
        self.pending.clear()
        self.answers.clear()
        self.in_order.forget_waiters()
        self.out_of_order.forget_waiters()
        self.unannounced.forget_waiters()
        self.held_back.forget_waiters()
        # The channels go first: a request must not end while one of them still reads its buffer.
        farewell = self.wiring.on_end()
        self.control.clear()
        for lane in self.lanes:
            lane.channel.close(farewell)
            farewell = None
        for operation in list(self.operations):
            operation.abort(error)
        self.operations.clear()

    # For explanations and traces.

    @property
    def route(self) -> str:
        return " and ".join(str(lane.config.device) for lane in self.lanes) or "no lane"

    def why_blocked(self) -> str:
        if self.remote_id and (self.held_back.open or any(window.blocked for window in self.windows.values())):
            return (
                f"waiting for room at {self.peer}, which comes when its program takes what was sent before"
                " and its worker makes progress (PYUCP_MAX_UNEXPECTED there sets how much it keeps)"
            )
        if self.state is State.WIRING:
            reason = "for wireup to connect a lane"
        elif not self.am.connected:
            reason = "for the peer to accept the connection"
        elif not self.remote_id:
            reason = "for the peer to answer wireup, or to read what was sent before"
        else:
            reason = "for the peer to read what was sent before"
        return f"waiting {reason}, which it does only while its worker makes progress"

    def _move(self, state: State, reason: str) -> None:
        before, self.state = self.state, state
        if self.engine.trace is not None:
            self.engine.trace.emit(LinkMoved, self.id, before.value, state.value, reason)

    def _trace_posted(self, transfer: Transfer) -> None:
        trace = self.engine.trace
        assert trace is not None
        trace.emit(
            TransferPosted, trace.number(transfer), self.id, transfer.operation.value, transfer.length, transfer.tag
        )
