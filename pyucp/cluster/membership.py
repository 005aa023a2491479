"""A rank's connection to the coordinator, from joining to leaving."""

import contextlib
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

import pyucp
from pyucp.cluster import messages
from pyucp.cluster.messages import ANSWER_TIMEOUT, Conversation
from pyucp.cluster.ticket import Ticket

_LONGEST_EXPLANATION = messages.MAX_MESSAGE // 16  # JSON may need twelve bytes for a character
_ATTEMPTS = 10


class Membership:
    """Returns once every rank has joined. `explain()` says what this one waits for, should the job time out."""

    def __init__(self, ticket: Ticket, address: bytes, explain: Callable[[], str] = str) -> None:
        self._listener: threading.Thread | None = None
        failure = f"rank {ticket.rank} could not join the job at {ticket.coordinator}"
        try:
            connection = socket.create_connection(ticket.coordinator, ANSWER_TIMEOUT)
        except OSError as error:
            raise pyucp.Unreachable(f"{failure}: {error}; is its `pyucp run` still running?") from None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            try:
                self._conversation = Conversation.open(connection, ticket.key, dialling=True)
                self.addresses, timed = self._exchange(ticket, address)
            except pyucp.UcpError as error:
                raise type(error)(f"{failure}: {error}") from None
            except OSError as error:
                raise pyucp.ConnectionReset(f"{failure}: {error}") from None
            on_failure.pop_all()
        if timed:  # a thread, not a signal: Windows has none to spare, and the script may not return to Python soon
            arguments = (explain, threading.get_ident())
            self._listener = threading.Thread(target=self._listen, args=arguments, name="pyucp timeout", daemon=True)
            self._listener.start()

    def leave(self, *, orderly: bool) -> None:
        # If the coordinator has gone, the job is being stopped and there is nobody to tell.
        with contextlib.closing(self._conversation), contextlib.suppress(OSError, pyucp.UcpError):
            self._conversation.say("leave", orderly=orderly)
            if self._listener is not None:
                self._listener.join(ANSWER_TIMEOUT)
            else:
                self._conversation.connection.settimeout(ANSWER_TIMEOUT)
                self._conversation.expect("noted")

    def _exchange(self, ticket: Ticket, address: bytes) -> tuple[list[bytes], bool]:
        self._conversation.say("join", job=ticket.job, rank=ticket.rank, address=address.hex())
        self._conversation.connection.settimeout(None)
        welcome = self._conversation.expect("welcome", limit=ticket.size * messages.MAX_MESSAGE)
        addresses = [messages.parse_address(text) for text in messages.field(welcome, "addresses", list)]
        if len(addresses) != ticket.size:
            raise pyucp.ProtocolError(f"the job has {len(addresses)} ranks, but PYUCP_SIZE is {ticket.size}")
        return addresses, messages.field(welcome, "timed", bool)

    def _listen(self, explain: Callable[[], str], thread: int) -> None:
        with contextlib.suppress(OSError, pyucp.UcpError):
            while self._conversation.expect("explain", "noted")["kind"] == "explain":
                text = "\n".join(filter(None, [_whereabouts(thread), _snapshot(explain)]))
                self._conversation.say("explained", text=text[:_LONGEST_EXPLANATION])


def _snapshot(explain: Callable[[], str]) -> str:
    """`explain` only reads, but a rank that is still making progress may change what it reads."""
    for _ in range(_ATTEMPTS):
        with contextlib.suppress(Exception):
            return explain()
    return "its requests change too fast to be listed"


def _whereabouts(thread: int) -> str | None:
    """The innermost line of the user's own that the thread is running."""
    frame = sys._current_frames().get(thread)
    libraries = (str(Path(pyucp.__file__).parent), str(Path(threading.__file__).parent), "<frozen")
    for entry in reversed(traceback.extract_stack(frame) if frame else []):
        if not entry.filename.startswith(libraries):
            return f"at {entry.filename}:{entry.lineno}: {entry.line}"
    return None
