"""The meeting point of a job: it collects each rank's worker address, and gives every rank all of them.

UCP leaves this exchange to its user. No message between ranks passes through here.
"""

import contextlib
import hmac
import secrets
import socket
import threading

from pyucp import Rejected, UcpError
from pyucp.cluster import messages
from pyucp.cluster.bootstrap import COORDINATOR_TIMEOUT, Ticket
from pyucp.cluster.messages import Conversation
from pyucp.cluster.roster import Roster

LOOPBACK = "127.0.0.1"
ACCEPT_RETRY = 0.1


class Coordinator:
    """Serves each connection in a thread. `changed` guards the roster, and is notified when it changes."""

    def __init__(self, size: int) -> None:
        self.roster = Roster(size)
        self.changed = threading.Condition()
        self._job = secrets.token_hex(16)
        self._closed = threading.Event()
        self._listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self._port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, name="coordinator", daemon=True).start()

    def ticket(self, rank: int) -> Ticket:
        return Ticket(rank, self.roster.size, LOOPBACK, self._port, self._job)

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # on Linux, closing alone does not end an accept
        self._listener.close()
        with self.changed:
            self.changed.notify_all()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError:  # closed, or out of descriptors until some stranger's connection times out
                self._closed.wait(ACCEPT_RETRY)
            else:
                threading.Thread(target=self._serve, args=(Conversation(connection),), daemon=True).start()

    def _serve(self, conversation: Conversation) -> None:
        # A broken connection needs no report: a stranger's is of no account, and a rank's exit will be seen.
        with contextlib.closing(conversation), contextlib.suppress(OSError):
            try:
                self._see_off(conversation, self._admit(conversation))
            except UcpError as error:
                conversation.say("refused", reason=str(error))

    def _admit(self, conversation: Conversation) -> int:
        conversation.connection.settimeout(COORDINATOR_TIMEOUT)
        message = conversation.expect("join")
        job = messages.field(message, "job", str)
        if not (job.isascii() and hmac.compare_digest(job, self._job)):
            raise Rejected(f"{messages.JOB_VARIABLE} is not this job's token")
        rank = messages.field(message, "rank", int)
        address = messages.parse_address(message.get("address"))
        conversation.connection.settimeout(None)

        size = self.roster.size
        with self.changed:
            addresses = self.roster.join(rank, address)
            self.changed.notify_all()
            self.changed.wait_for(lambda: len(addresses) == size or self._closed.is_set())
        if len(addresses) < size:
            raise Rejected("the job was stopped before every rank had joined")
        conversation.say("welcome", addresses=[addresses[peer].hex() for peer in range(size)])
        return rank

    def _see_off(self, conversation: Conversation, rank: int) -> None:
        orderly = messages.field(conversation.expect("leave"), "orderly", bool)
        with self.changed:
            self.roster.leave(rank, orderly=orderly)
        conversation.say("noted")
