"""Which machines of a job have come, and which ranks each one runs. No I/O and no clock."""

from collections.abc import Sequence
from typing import Self

import attrs

from pyucp import Rejected
from pyucp.cluster import messages, tags


@attrs.frozen(kw_only=True)
class Application:
    """What a launcher says of itself. Under mpirun or srun, each rank applies as a node of one rank."""

    node: int
    nodes: int
    ranks: int
    host: str
    timed: bool = False
    traced: bool = False

    @classmethod
    def parse(cls, message: messages.Message) -> Self:
        nodes = messages.number(message, "nodes", 1, tags.MAX_SIZE)
        return cls(
            node=messages.number(message, "node", 0, nodes - 1),
            nodes=nodes,
            ranks=messages.number(message, "ranks", 1, tags.MAX_SIZE // nodes),
            host=messages.words(message, "host"),
            timed=messages.field(message, "timed", bool),
            traced=messages.field(message, "traced", bool),
        )


class Muster:
    """Ranks are numbered through the nodes in order, so machines need not run equally many."""

    def __init__(self, nodes: int, noun: str) -> None:
        self.nodes = nodes
        self.present: dict[int, Application] = {}
        self._noun = noun

    @property
    def complete(self) -> bool:
        return len(self.present) == self.nodes

    @property
    def missing(self) -> str:
        absent = [node for node in range(self.nodes) if node not in self.present]
        return f"{self._noun}{'s' * (len(absent) > 1)} {_some(absent)}"

    def enrol(self, applicant: Application) -> None:
        if applicant.nodes != self.nodes:
            raise Rejected(
                f"{self._name(applicant)} was started with --nodes {applicant.nodes}, but node 0 with"
                f" --nodes {self.nodes}; give every machine the same"
                if self._noun == "node"
                else f"{self._name(applicant)} is one of {applicant.nodes}, but this job has {self.nodes}; is the"
                " coordinator's port another job's?"
            )
        if (other := self.present.get(applicant.node)) is not None:
            option = "--node-rank" if self._noun == "node" else self._noun
            raise Rejected(f"{option} {applicant.node} was given twice, on {other.host} and on {applicant.host}")
        self.present[applicant.node] = applicant

    def assign(self) -> list[range]:
        """Each node's ranks."""
        shares = [range(0)]
        for node in range(self.nodes):
            shares.append(range(shares[-1].stop, shares[-1].stop + self.present[node].ranks))
        return shares[1:]

    def name(self, node: int) -> str:
        return self._name(self.present[node])

    def _name(self, applicant: Application) -> str:
        return f"{self._noun} {applicant.node} ({applicant.host})"


def _some(numbers: Sequence[int], most: int = 8) -> str:
    shown = ", ".join(map(str, numbers[:most]))
    return shown if len(numbers) <= most else f"{shown} and {len(numbers) - most} more"
