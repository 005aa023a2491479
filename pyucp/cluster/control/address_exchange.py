"""The coordinator's service to ranks: it collects each one's worker address, and gives every rank all of them.

UCP leaves this exchange to its user. No message between ranks passes through here.
"""

import contextlib
import secrets
import threading

from pyucp import Rejected
from pyucp.cluster.control import protocol
from pyucp.cluster.control.protocol import ControlConnection, Message
from pyucp.cluster.control.rank_table import RankTable


class AddressExchange:
    """Each rank is served by a thread of its own. `changed` guards everything, and is notified of every change."""

    def __init__(self, rank_table: RankTable, changed: threading.Condition, *, timed: bool) -> None:
        self.rank_table = rank_table
        self.job = secrets.token_hex(8)
        self.explanations: dict[int, str] = {}
        self._changed = changed
        self._timed = timed
        self._inside: dict[int, ControlConnection] = {}
        self._stopped: str | None = None

    def serve(self, control: ControlConnection, join: Message) -> None:
        """From a rank's `join` to its `leave`."""
        rank, addresses = self._admit(join)
        control.connection.settimeout(None)
        try:
            control.send("welcome", addresses=addresses, timed=self._timed)
            with self._changed:
                self._inside[rank] = control
            orderly = self._await_leaving(control, rank)
        except BaseException:
            with self._changed:
                self._inside.pop(rank, None)
                self.rank_table.disconnect(rank)
            raise
        with self._changed:
            del self._inside[rank]
            self.rank_table.leave(rank, orderly=orderly)
        control.send("noted")

    def ask_all(self) -> None:
        """Ask each rank that is in a World what it waits for."""
        for control in self._inside.values():
            with contextlib.suppress(OSError):
                control.send("explain")

    @property
    def all_explained(self) -> bool:
        return self._inside.keys() <= self.explanations.keys()

    def stop(self, reason: str) -> None:
        """Turn away the ranks that wait in `join`."""
        self._stopped = reason

    def _admit(self, join: Message) -> tuple[int, list[str]]:
        if protocol.field(join, "job", str) != self.job:
            raise Rejected("that port serves another job")
        rank, address = protocol.field(join, "rank", int), protocol.parse_address(join.get("address"))
        size = self.rank_table.size
        with self._changed:
            addresses = self.rank_table.join(rank, address)
            if len(addresses) == size:
                self._changed.notify_all()
            self._changed.wait_for(lambda: len(addresses) == size or self._stopped)
        if len(addresses) < size:
            raise Rejected(self._stopped or "")
        return rank, [addresses[peer].hex() for peer in range(size)]

    def _await_leaving(self, control: ControlConnection, rank: int) -> bool:
        while (message := control.expect("leave", "explained"))["kind"] == "explained":
            with self._changed:
                self.explanations[rank] = protocol.printable_text(message, "text")
                self._changed.notify_all()
        return protocol.field(message, "orderly", bool)
