"""The coordinator's service to ranks: it collects each one's worker address, and gives every rank all of them.

UCP leaves this exchange to its user. No message between ranks passes through here.
"""

import contextlib
import secrets
import threading

from pyucp import Rejected
from pyucp.cluster import messages
from pyucp.cluster.messages import Conversation, Message
from pyucp.cluster.roster import Roster


class Exchange:
    """Each rank is served by a thread of its own. `changed` guards everything, and is notified of every change."""

    def __init__(self, roster: Roster, changed: threading.Condition, *, timed: bool) -> None:
        self.roster = roster
        self.job = secrets.token_hex(8)
        self.explanations: dict[int, str] = {}
        self._changed = changed
        self._timed = timed
        self._inside: dict[int, Conversation] = {}
        self._stopped: str | None = None

    def serve(self, conversation: Conversation, join: Message) -> None:
        """From a rank's `join` to its `leave`."""
        rank, addresses = self._admit(join)
        conversation.connection.settimeout(None)
        try:
            conversation.say("welcome", addresses=addresses, timed=self._timed)
            with self._changed:
                self._inside[rank] = conversation
            orderly = self._await_leaving(conversation, rank)
        except BaseException:
            with self._changed:
                self._inside.pop(rank, None)
                self.roster.vanish(rank)
            raise
        with self._changed:
            del self._inside[rank]
            self.roster.leave(rank, orderly=orderly)
        conversation.say("noted")

    def ask_all(self) -> None:
        """Ask each rank that is in a World what it waits for."""
        for conversation in self._inside.values():
            with contextlib.suppress(OSError):
                conversation.say("explain")

    @property
    def all_explained(self) -> bool:
        return self._inside.keys() <= self.explanations.keys()

    def stop(self, reason: str) -> None:
        """Turn away the ranks that wait in `join`."""
        self._stopped = reason

    def _admit(self, join: Message) -> tuple[int, list[str]]:
        if messages.field(join, "job", str) != self.job:
            raise Rejected("that port serves another job")
        rank, address = messages.field(join, "rank", int), messages.parse_address(join.get("address"))
        size = self.roster.size
        with self._changed:
            addresses = self.roster.join(rank, address)
            if len(addresses) == size:
                self._changed.notify_all()
            self._changed.wait_for(lambda: len(addresses) == size or self._stopped)
        if len(addresses) < size:
            raise Rejected(self._stopped or "")
        return rank, [addresses[peer].hex() for peer in range(size)]

    def _await_leaving(self, conversation: Conversation, rank: int) -> bool:
        while (message := conversation.expect("leave", "explained"))["kind"] == "explained":
            with self._changed:
                self.explanations[rank] = messages.words(message, "text")
                self._changed.notify_all()
        return messages.field(message, "orderly", bool)
