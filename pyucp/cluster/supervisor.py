"""The coordinator's service to launchers: it starts the job when all have come, and decides when and why it ends.

    launcher                                    supervisor
    apply(node, nodes, ranks, ...)       -->
                                         <--    waiting(missing); or refused(reason)
                                         <--    start(first, size, job, ips, traced)
    exit(rank, returncode)               -->
    fail(reason, status), expire(reason) -->
                                         <--    report(rank, text), for each rank, after an `expire`
                                         <--    end(reason, status), once; status 0 is success
    trace(file, data), then done         -->    it passes each `trace` on to those that asked for it
                                         <--    bye, when all are done or lost

Node 0's own launcher is one of these like any other. So a job on one machine takes the same way as a job on many.
"""

import math
import threading
import time

import attrs

from pyucp import ProtocolError, Rejected
from pyucp.cluster import messages, network
from pyucp.cluster.exchange import Exchange
from pyucp.cluster.line import Line
from pyucp.cluster.messages import Conversation, Message
from pyucp.cluster.muster import Application, Muster
from pyucp.cluster.roster import TIMED_OUT, Failure, Roster

TICK = 0.1
EXPLAIN_TIMEOUT = 3.0
SUCCESS = Failure("", 0)


class Supervisor:
    """`changed` guards everything, the exchange included.

    Without `stops_ranks`, no launcher will stop the ranks that wait in `join` if the job fails, so they are told.
    """

    def __init__(self, muster: Muster, node_timeout: float, *, stops_ranks: bool = True) -> None:
        self.changed = threading.Condition()
        self.exchange: Exchange | None = None  # once every node has come
        self._muster = muster
        self._node_timeout = node_timeout
        self._stops_ranks = stops_ranks
        self._lines: dict[int, Line] = {}
        self._outward: dict[int, str | None] = {}  # our address on each node's connection; None on this machine
        self._shares: list[range] = []
        self._gone: set[int] = set()  # done, or lost
        self._verdict: Failure | None = None
        self._expired = False
        self._closed = False
        threading.Thread(target=self._supervise, name="supervisor", daemon=True).start()

    def serve(self, conversation: Conversation, message: Message) -> None:
        """From a launcher's `apply` until its connection ends."""
        applicant = Application.parse(message)
        node, outward = applicant.node, network.outward_ip(conversation.connection)
        with self.changed:
            if self._verdict is not None:
                raise Rejected(self._verdict.reason or "that job has ended")
            try:
                self._muster.enrol(applicant)
            except Rejected as error:
                if not self._muster.complete:  # some machine has the wrong command, so the job would never start
                    self._decide(Failure(str(error), 1))
                raise
            self._outward[node] = outward
            line = self._lines[node] = Line(
                conversation,
                self._node_timeout if node else math.inf,  # node 0 is this process, and is suspended with it
                lambda message: self._on_message(node, message),
                lambda reason: self._on_lost(node, reason),
            )
            if self._muster.complete:
                self._start()
            else:
                self._tell_all("waiting", missing=self._muster.missing)
        line.wait_closed()

    def close(self) -> None:
        with self.changed:
            # Each launcher closes its line when it has read `bye`. To close first could reset that away.
            self.changed.wait_for(lambda: not self._lines, timeout=1)
            self._closed = True
            for line in self._lines.values():
                line.close()
            self._stop_exchange()

    def _stop_exchange(self) -> None:
        if self.exchange is not None:
            self.exchange.stop((self._verdict or SUCCESS).reason or "the job was stopped before every rank had joined")
        self.changed.notify_all()

    def _start(self) -> None:
        muster, self._shares = self._muster, self._muster.assign()
        roster = Roster(self._shares[-1].stop, self._name_rank)
        self.exchange = Exchange(roster, self.changed, timed=any(each.timed for each in muster.present.values()))
        traced = any(each.traced for each in muster.present.values())
        reached_at = sorted({ip for ip in self._outward.values() if ip is not None})
        for node, line in self._lines.items():
            ips = reached_at if self._outward[node] is None else []  # another machine knows its own
            line.say(
                "start", first=self._shares[node].start, size=roster.size, job=self.exchange.job, ips=ips, traced=traced
            )

    def _name_rank(self, rank: int) -> str:
        if self._muster.nodes == 1:
            return f"rank {rank}"
        node = next(node for node, share in enumerate(self._shares) if rank in share)
        return f"rank {rank} on {self._muster.name(node)}"

    def _on_message(self, node: int, message: Message) -> None:
        with self.changed:
            match message["kind"]:
                case "exit" if self.exchange is not None:
                    rank = messages.number(message, "rank", self._shares[node].start, self._shares[node].stop - 1)
                    self.exchange.roster.exit(rank, messages.field(message, "returncode", int), time.monotonic())
                    self._judge()
                case "fail":
                    failure = Failure(messages.words(message, "reason"), messages.number(message, "status", 1, 255))
                    self._decide(self._from(node, failure))
                case "expire":
                    self._decide(Failure(messages.words(message, "reason"), TIMED_OUT), expired=True)
                case "trace":
                    piece = {"file": messages.field(message, "file", int), "data": messages.field(message, "data", str)}
                    for other, line in self._lines.items():
                        if other != node and self._muster.present[other].traced:
                            line.say("trace", node=node, **piece)
                case "done":
                    self._gone.add(node)
                    self.changed.notify_all()
                case _:
                    raise ProtocolError("it sent a message out of turn")

    def _from(self, node: int, failure: Failure) -> Failure:
        if self._muster.nodes == 1:
            return failure
        return attrs.evolve(failure, reason=f"{self._muster.name(node)}: {failure.reason}")

    def _on_lost(self, node: int, reason: str) -> None:
        with self.changed:
            del self._lines[node]
            if node not in self._gone:
                self._decide(Failure(f"{self._muster.name(node)} was lost: {reason}", 1))
            self._gone.add(node)
            self.changed.notify_all()

    def _judge(self) -> None:
        if self.exchange is not None and self._verdict is None:
            roster = self.exchange.roster
            if (failure := roster.failure(time.monotonic())) is not None or roster.all_exited:
                self._decide(failure or SUCCESS)

    def _decide(self, verdict: Failure, *, expired: bool = False) -> None:
        if self._verdict is None:
            self._verdict, self._expired = verdict, expired
            self.changed.notify_all()

    def _supervise(self) -> None:
        def all_gone() -> bool:
            return self._closed or len(self._gone) == len(self._muster.present) > 0

        with self.changed:
            while self._verdict is None and not all_gone():
                self.changed.wait(TICK)
                self._judge()
            if self._expired and self.exchange is not None:
                self._report(self.exchange)
            if not self._stops_ranks:
                self._stop_exchange()
            self._tell_all("end", **attrs.asdict(self._verdict or SUCCESS))
            self.changed.wait_for(all_gone)
            self._tell_all("bye")

    def _report(self, exchange: Exchange) -> None:
        exchange.ask_all()
        self.changed.wait_for(lambda: exchange.all_explained, EXPLAIN_TIMEOUT)
        for rank in range(exchange.roster.size):
            self._tell_all("report", rank=rank, text=exchange.explanations.get(rank) or exchange.roster.state(rank))

    def _tell_all(self, kind: str, **fields: object) -> None:
        for line in self._lines.values():
            line.say(kind, **fields)
