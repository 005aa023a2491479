"""A launcher's connection to the coordinator, from either end. It never blocks its user, and notices silence.

A machine that sleeps or leaves the network closes nothing, so each end says `beat` when it has nothing else to say.
"""

import math
import queue
import threading
from collections.abc import Callable

from pyucp import ConnectionReset, UcpError
from pyucp.cluster.messages import Conversation, Message

BEAT = 0.25
"""Seconds between beats."""

MAX_MESSAGE = 1 << 20
BACKLOG = 64


class Line:
    """Calls `on_message` for each message and then `on_lost(reason)` once, from a thread of its own."""

    def __init__(
        self,
        conversation: Conversation,
        patience: float,
        on_message: Callable[[Message], object],
        on_lost: Callable[[str], object],
    ) -> None:
        conversation.connection.settimeout(None if patience == math.inf else patience)
        self._conversation = conversation
        self._patience = patience
        self._on_message = on_message
        self._on_lost = on_lost
        self._outgoing: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=job, name="line", daemon=True) for job in (self._speak, self._listen)]
        for thread in self._threads:
            thread.start()

    @property
    def crowded(self) -> bool:
        """Whether a sender of much data should wait."""
        return self._outgoing.qsize() > BACKLOG

    def say(self, kind: str, **fields: object) -> None:
        self._outgoing.put({"kind": kind, **fields})

    def close(self) -> None:
        self._outgoing.put(None)
        self._conversation.close()

    def wait_closed(self) -> None:
        for thread in self._threads:
            thread.join()

    def _speak(self) -> None:
        while True:
            try:
                message = self._outgoing.get(timeout=BEAT)
            except queue.Empty:
                message = {"kind": "beat"}
            if message is None:
                return
            try:
                self._conversation.say(**message)
            except OSError:
                return  # the listener will find out, after it has read what came before

    def _listen(self) -> None:
        try:
            while True:
                message = self._conversation.expect(limit=MAX_MESSAGE)
                if message["kind"] != "beat":
                    self._on_message(message)
        except TimeoutError:
            reason = f"nothing came from it for {self._patience:g} s (PYUCP_NODE_TIMEOUT)"
        except (ConnectionReset, ConnectionResetError, ConnectionAbortedError):
            reason = "its process has ended"
        except (OSError, UcpError) as error:
            reason = str(error)
        self.close()
        self._on_lost(reason)
