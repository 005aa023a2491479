"""Waits for a test's requests while watching for a dead peer.

A posted receive belongs to no endpoint, so it would wait for ever for a peer that has gone. Each wait therefore checks
the endpoint's error and the control socket from time to time.
"""

import time
from collections.abc import Callable
from typing import Any, Final

from pyucp import Endpoint, Request, UcpError, Worker
from pyucp.cli.perftest.control import POLL_INTERVAL, ControlSocket

# A wait checks for the peer once in this many seconds.
PEER_CHECK_INTERVAL: Final = 0.25


class Waiter:
    """The ways in which one side waits. With `poll` (-E poll), it never sleeps."""

    def __init__(self, worker: Worker, control: ControlSocket, poll: bool) -> None:
        self.worker = worker
        self.control = control
        self.poll = poll
        self.failure: UcpError | None = None

    def on_error(self, endpoint: Endpoint, error: UcpError) -> None:
        """Keep the endpoint's error, for a wait to raise."""
        self.failure = error

    def finish(self, request: Request[Any]) -> None:
        """Wait for a request to complete, and raise its error if it has one."""
        if not request.done:
            if self.poll:
                self.spin_until(lambda: request.done)
            since = time.monotonic()
            while not request.done:
                try:
                    request.wait(PEER_CHECK_INTERVAL)
                except TimeoutError:
                    self._check_peer(since)
        request.result()

    def spin_until(self, condition: Callable[[], object]) -> None:
        """Make progress, without sleeping, until `condition` holds."""
        since = checked = time.monotonic()
        while not condition():
            if not self.worker.progress() and (now := time.monotonic()) - checked > PEER_CHECK_INTERVAL:
                checked = now
                self._check_peer(since)

    def progress_until_control_input(self) -> None:
        """Make progress until the peer writes to the control socket, as the target of a one-sided stream does.

        No timeout applies, because a peer that accesses this side's memory directly gives no sign of life.
        """
        checked = time.monotonic()
        while self.failure is None:
            if not self.worker.progress() and (now := time.monotonic()) - checked > POLL_INTERVAL:
                checked = now
                if self.control.has_input():
                    return
        raise self.failure

    def _check_peer(self, since: float) -> None:
        if self.failure is not None:
            raise self.failure
        self.control.check_alive(since)
