"""Waiting for the peer, but not for one that has gone: a posted receive would never notice that."""

import time
from collections.abc import Callable
from typing import Any, Final

from pyucp import Endpoint, Request, UcpError, Worker
from pyucp.cli.perftest.control import POLL_INTERVAL, ControlSocket

PEER_CHECK_INTERVAL: Final = 0.25  # seconds of waiting between checks that the peer is still there


class Waiter:
    def __init__(self, worker: Worker, control: ControlSocket, poll: bool) -> None:
        self.worker = worker
        self.control = control
        self.poll = poll
        self.failure: UcpError | None = None

    def on_error(self, endpoint: Endpoint, error: UcpError) -> None:
        self.failure = error

    def finish(self, request: Request[Any]) -> None:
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
        since = checked = time.monotonic()
        while not condition():
            if not self.worker.progress() and (now := time.monotonic()) - checked > PEER_CHECK_INTERVAL:
                checked = now
                self._check_peer(since)

    def progress_until_control_input(self) -> None:
        """No timeout applies, since a peer that reaches our memory directly gives no sign of life."""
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
