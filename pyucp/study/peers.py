"""Who is at the other end of each link and channel. A trace says so only indirectly, and perhaps late."""

import re
from collections.abc import Sequence

from pyucp.study.reading import Record
from pyucp.study.timeline import Lifeline, printable
from pyucp.wireup.identity import default_name

_LinkKey = tuple[str, int]


class Peers:
    def __init__(self, records: Sequence[Record]) -> None:
        self.workers: dict[str, Lifeline] = {}
        self.unnamed: Lifeline | None = None  # libucp's frames in a shared FIFO do not say whose they are
        self._untraced: dict[str, Lifeline] = {}
        self._aliases: dict[str, str] = {}
        self._peer_names: dict[_LinkKey, str] = {}
        self._remote_ids: dict[_LinkKey, int] = {}
        self._link_owners: dict[int, str] = {}
        self._links: dict[str, _LinkKey] = {}  # by channel, as are the next two
        self._senders: dict[str, str] = {}
        self._receivers: dict[str, str] = {}
        for record in records:
            self._learn(record["event"], record["worker"], record)
        self._reached = {link: self._receivers[name] for name, link in self._links.items() if name in self._receivers}

    def lifelines(self) -> list[Lifeline]:
        """With "rank 2" before "rank 10"."""
        return [*sorted(self.workers.values(), key=_naturally), *self._untraced.values()]

    def link_of(self, channel: str) -> int:
        return self._links.get(channel, ("", 0))[1]

    def of_link(self, worker: str, link: int) -> Lifeline:
        key = worker, link
        known = self._reached.get(key)
        if known is None and key in self._remote_ids:
            known = self._link_owners.get(self._remote_ids[key])
        return self.named(self._peer_names.get(key, "a peer")) if known is None else self.workers[known]

    def receiver(self, channel: str) -> Lifeline:
        if channel in self._receivers:
            return self.workers[self._receivers[channel]]
        return self.of_link(*self._links[channel]) if channel in self._links else self.named("a peer")

    def sender(self, channel: str) -> Lifeline:
        if channel in self._senders:
            return self.workers[self._senders[channel]]
        # A tcp channel is called "tcp FROM>TO#N", so its twin in the other direction may be on one of our links.
        if ends := re.fullmatch(r"(\S+) (\S+)>(\S+)#(\d+)", channel):
            twin = f"{ends[1]} {ends[3]}>{ends[2]}#{ends[4]}"
            return self.receiver(twin) if twin in self._links else self.named(f"{ends[1]} {ends[2]}")
        if shared := re.fullmatch(r"(\S+) 0+", channel):
            self.unnamed = self.named(f"unnamed {shared[1]} senders")
            return self.unnamed
        return self.named(channel)

    def named(self, name: str) -> Lifeline:
        known = self.workers.get(self._aliases.get(name, name))
        return known or self._untraced.setdefault(name, Lifeline(printable(name), traced=False))

    def _learn(self, event: str, worker: str, record: Record) -> None:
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
