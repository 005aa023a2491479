"""The operations on a link itself: waiting for it to connect, flushing it and closing it.

A send ends when its buffer may be reused, which says nothing of delivery. A flush is how a program learns that the peer
has its data. It waits its turn behind the earlier sends, and then asks each lane's transport to confirm them.
"""

from pyucp.base.errors import PeerClosed, UcpError
from pyucp.base.status import INPROGRESS, NO_RESOURCE
from pyucp.proto.engine import Engine
from pyucp.proto.link import Link
from pyucp.proto.request import Request
from pyucp.tracing.trace import FlushPosted


class LinkRequest(Request[None]):
    """A request that concerns a whole link and has no data. `verb` names it in messages."""

    __slots__ = ("link",)

    verb: str

    def __init__(self, link: Link) -> None:
        super().__init__(link.engine)
        self.link = link

    def abort(self, error: UcpError) -> None:
        self._end(error)

    def _end(self, error: UcpError | None = None) -> None:
        if not self.done:
            self._finish(None, error)
            self.link.operations.pop(self, None)

    def _describe(self) -> str:
        return f"{self.verb} of the endpoint from {self._engine.name} to {self.link.peer}"

    def _stage(self) -> str:
        return self.link.why_blocked()


class Ready(LinkRequest):
    """Ends when the peer has accepted the connection."""

    __slots__ = ()

    verb = "connect"

    def start(self) -> None:
        """End now if the link is connected, and otherwise wait in its queue."""
        # A worker with plug-ins is ready only once it has agreed on them, which stands first in the link's queue.
        if self.link.engine.selector.plug_ins or not self.advance():
            self.link.enqueue(self)

    def advance(self) -> bool:
        if self.link.am.connected:
            self._end()
        return self.done


class Flush(LinkRequest):
    """Ends when the peer has handled all that was posted before it. It does not wait for an unmatched rendezvous.

    Like a transfer, it counts in `_holds` the answers that it still waits for: one from each lane, and one from each
    ledger.
    """

    __slots__ = ("_covers", "_holds", "_next_lane", "_waited")

    verb = "flush"

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._covers = link.sends.posted  # The flush confirms this many of the link's sends.
        self._next_lane = 0
        self._holds = 1
        self._waited = False  # It has had its turn in the link's queue, and waited for the messages held back then.

    def start(self) -> None:
        trace = self._engine.trace
        if trace is not None:
            trace.emit(FlushPosted, trace.number(self), self.link.id)
        self.link.enqueue(self)

    def advance(self) -> bool:
        """Wait for the held-back messages, then flush each lane in turn, then wait for the link's ledgers."""
        link = self.link
        if link.config is None:
            return False
        if not self._waited:
            self._waited = True
            if link.sends.held_back.open:  # It leaves the queue meanwhile, so that later messages can be announced.
                link.sends.held_back.when_retired(self._resume)
                return True
        while self._next_lane < len(link.lanes):
            status = link.lanes[self._next_lane].channel.flush(self._release)
            if status is NO_RESOURCE:
                return False
            self._holds += status is INPROGRESS
            self._next_lane += 1
        for ledger in link.ledgers():
            if ledger.open:
                self._holds += 1
                ledger.when_retired(self._release)
        self._release()
        return True

    def abort(self, error: UcpError) -> None:
        """End with the link's error. If that error lost a put, the worker's flush need not report it again."""
        if self.link.engine.losses.lost_write is error:
            self.link.engine.losses.lost_write = None
        super().abort(error)

    def _resume(self) -> None:
        """Go on once the held-back messages are fetched. The flush has had its turn, so it queues as an answer."""
        if not self.advance():
            self.link.answers.append(self)

    def _release(self) -> None:
        self._holds -= 1
        if not self._holds:
            self.link.sends.confirm(self._covers)
            self._flushed()

    def _flushed(self) -> None:
        """Do what follows a successful flush, which for a plain one is to end."""
        self._end()


class Confirmation(Flush):
    """A flush that the stack makes for its own ends, before it gives up a link or a worker.

    The user never sees it, so it takes no error from a link that fails. That error is left for the user to hear of.
    """

    __slots__ = ()

    _internal = True

    def abort(self, error: UcpError) -> None:
        self._end()


class Close(Flush):
    """Flushes the link, and then disconnects it in good order."""

    __slots__ = ()

    verb = "close"

    def advance(self) -> bool:
        if self.link.sends.confirmed < self._covers:
            return super().advance()
        self._flushed()  # With nothing to confirm, the peer need not even be listening.
        return True

    def abort(self, error: UcpError) -> None:
        # A worker that chose to close has no more use for what we sent. Were that an error, peers that all
        # close at once would fail or not by the luck of who is first.
        forgiven = isinstance(error, PeerClosed) and not self.link.sends.cut_short
        self._end(None if forgiven else error)

    def _flushed(self) -> None:
        self.link.wiring.disconnect(self._end)


class WorkerFlush(Request[None]):
    """Flushes each link that has sends to confirm. It ends when all have, with the first error if any failed.

    It also reports what was lost with links that failed earlier, and that the program has yet to hear of.
    """

    __slots__ = ("_first_error", "_flushes")

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        lost_write, engine.losses.lost_write = engine.losses.lost_write, None
        self._first_error = lost_write or engine.losses.take()
        self._flushes = {Flush(link): None for link in engine.links.values() if link.sends.unconfirmed}
        if not self._flushes:
            self._finish(None, self._first_error)
        for flush in list(self._flushes):
            flush.add_done_callback(self._on_flushed)
            flush.start()
        engine.driver.settle()

    def _on_flushed(self, flush: Flush) -> None:
        self._first_error = self._first_error or flush._error
        self._flushes.pop(flush, None)
        if not self._flushes and not self.done:
            self._finish(None, self._first_error)

    def _describe(self) -> str:
        return f"flush of {self._engine.name}"

    def _stage(self) -> str:
        return f"{len(self._flushes)} endpoints to go, such as the {next(iter(self._flushes)).explain()}"
