"""Works out which worker is at the other end of each link and channel.

No event says so directly, and the evidence may come late. So all the records are scanned before any is drawn. The best
evidence is a channel that one worker sends on and another receives from. Next comes the peer's id for the link, and
last the name that the link's owner had for the peer.
"""

import re
from collections.abc import Sequence

from pyucp.study.reading import Record
from pyucp.study.timeline import Lifeline, printable
from pyucp.wireup.identity import default_name

# A link is identified by its worker's name and its id.
_LinkKey = tuple[str, int]


class Peers:
    """The lifelines of a trace: one for each traced worker, and one for each peer that left no trace."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.workers: dict[str, Lifeline] = {}
        # This lifeline stands for all libucp senders to a shared-memory FIFO, whose frames do not name a sender.
        self.unnamed: Lifeline | None = None
        self._untraced: dict[str, Lifeline] = {}
        # This maps the names that peers may use for a worker to its name in the trace.
        self._aliases: dict[str, str] = {}
        self._peer_names: dict[_LinkKey, str] = {}
        self._remote_ids: dict[_LinkKey, int] = {}
        self._link_owners: dict[int, str] = {}
        self._links: dict[str, _LinkKey] = {}  # This and the next two are indexed by the channel's name.
        self._senders: dict[str, str] = {}
        self._receivers: dict[str, str] = {}
        for record in records:
            self._learn(record["event"], record["worker"], record)
        self._reached = {link: self._receivers[name] for name, link in self._links.items() if name in self._receivers}

    def lifelines(self) -> list[Lifeline]:
        """Return the traced workers in natural order ("rank 2" before "rank 10"), and then the untraced peers."""
        return [*sorted(self.workers.values(), key=_naturally), *self._untraced.values()]

    def link_of(self, channel: str) -> int:
        """Return the sender's id for the link that owns a channel, or 0 if that is unknown."""
        return self._links.get(channel, ("", 0))[1]

    def of_link(self, worker: str, link: int) -> Lifeline:
        """Return the peer of one worker's link."""
        key = worker, link
        known = self._reached.get(key)
        if known is None and key in self._remote_ids:
            known = self._link_owners.get(self._remote_ids[key])
        return self.named(self._peer_names.get(key, "a peer")) if known is None else self.workers[known]

    def receiver(self, channel: str) -> Lifeline:
        """Return the worker that receives from a channel."""
        if channel in self._receivers:
            return self.workers[self._receivers[channel]]
        return self.of_link(*self._links[channel]) if channel in self._links else self.named("a peer")

    def sender(self, channel: str) -> Lifeline:
        """Return the worker that sends on a channel. An untraced sender is inferred from the channel's name."""
        if channel in self._senders:
            return self.workers[self._senders[channel]]
        # A tcp channel is named "tcp FROM>TO#N". A traced link may own the opposite direction of that connection.
        if ends := re.fullmatch(r"(\S+) (\S+)>(\S+)#(\d+)", channel):
            twin = f"{ends[1]} {ends[3]}>{ends[2]}#{ends[4]}"
            return self.receiver(twin) if twin in self._links else self.named(f"{ends[1]} {ends[2]}")
        if shared := re.fullmatch(r"(\S+) 0+", channel):
            self.unnamed = self.named(f"unnamed {shared[1]} senders")
            return self.unnamed
        return self.named(channel)

    def named(self, name: str) -> Lifeline:
        """Return the traced worker that has this name or alias, or else the lifeline of an untraced peer of
        that name.
        """
        known = self.workers.get(self._aliases.get(name, name))
        return known or self._untraced.setdefault(name, Lifeline(printable(name), traced=False))

    def _learn(self, event: str, worker: str, record: Record) -> None:
        """Keep what one record shows about workers, links and channels."""
        if worker not in self.workers:
            self.workers[worker] = Lifeline(printable(worker), traced=True)
            self._aliases.setdefault(ascii(worker)[1:-1], worker)
        if event == "FrameSent":
            self._senders[record["channel"]] = worker
        elif event == "FrameReceived":
            self._receivers[record["channel"]] = worker
        elif event == "WorkerOpened":
            self._aliases[default_name(record["uuid"])] = worker
        elif event == "LinkOpened":
            self._peer_names[worker, record["link"]] = record["peer"]
            self._link_owners[record["link"]] = worker
        elif event == "LaneOpened":
            self._links[record["channel"]] = worker, record["link"]
        elif event == "RemoteIdLearnt" and type(record.get("remote_id")) is int:
            self._remote_ids[worker, record["link"]] = record["remote_id"]


def _naturally(lifeline: Lifeline) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), lifeline.name)
