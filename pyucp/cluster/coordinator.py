"""The meeting point of a job: one port, on node 0, for its launchers (`supervisor.py`) and ranks (`exchange.py`)."""

import contextlib
import socket
import threading
from collections.abc import Callable

from pyucp import Rejected, UcpError
from pyucp.cluster import network
from pyucp.cluster.messages import Conversation
from pyucp.cluster.supervisor import Supervisor
from pyucp.transports.cm import HostPort
from pyucp.transports.tcp.challenge import WrongKey

ACCEPT_RETRY = 0.1


class Coordinator:
    """Serves each connection in a thread. Only a holder of the key can affect the job, even by a mistake."""

    def __init__(
        self,
        listener: tuple[socket.socket, HostPort],
        key: bytes | None,
        supervisor: Supervisor,
        notify: Callable[[str], object],
    ) -> None:
        self._listener, self.address = listener
        self.supervisor = supervisor
        self._key = key
        self._notify = notify
        self._turned_away: set[str] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._accept, name="coordinator", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # on Linux, closing alone does not end an accept
        self._listener.close()
        self.supervisor.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                threading.Thread(target=self._greet, args=(self._listener.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError):  # closed, or out of descriptors or threads until strangers time out
                self._closed.wait(ACCEPT_RETRY)

    def _greet(self, connection: socket.socket) -> None:
        # A broken connection needs no report here: a stranger's is of no account, and a member's end will be seen.
        with connection, contextlib.suppress(OSError, Rejected):
            _, caller = network.ends(connection)
            try:
                conversation = Conversation.open(connection, self._key, dialling=False)
            except WrongKey as error:
                if caller.host not in self._turned_away:
                    self._turned_away.add(caller.host)
                    self._notify(f"turned away {caller.host}: {error}")
                return
            try:
                self._serve(conversation)
            except UcpError as error:
                conversation.say("refused", reason=str(error))

    def _serve(self, conversation: Conversation) -> None:
        message = conversation.expect("join", "apply")
        if message["kind"] == "apply":
            self.supervisor.serve(conversation, message)
        elif self.supervisor.exchange is None:
            raise Rejected("that port serves another job")
        else:
            self.supervisor.exchange.serve(conversation, message)
