"""Each asyncio event loop has one worker, which is made for the first pipe or listener and closed after the last."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import ClassVar, Final, Protocol

import pyucp
from pyucp.config.reading import read_settings

AM_ID: Final = 0

_CONFIG: Final = {"TLS": "tcp"}  # An endpoint that is made by socket address uses no transport but tcp.
# Dask counts what a worker keeps against its own memory limit, and the pipes read ahead too. So the budget is smaller.
_DEFAULT_BUDGET: Final = {"MAX_UNEXPECTED": "64M"}


class User(Protocol):
    """A user is a pipe or a listener, which keeps the worker open."""

    def drop(self) -> None:
        """Let go of everything at once, because the event loop is ending."""


class LoopWorker:
    """This object owns an event loop's context and worker, and passes each active message to its pipe."""

    _of_loop: ClassVar[dict[asyncio.AbstractEventLoop, LoopWorker]] = {}

    @classmethod
    def current(cls) -> LoopWorker:
        """Return the running event loop's worker, and make one if there is none.

        A new one stays open until the loop's next turn, and from then on for as long as it has users.
        """
        loop = asyncio.get_running_loop()
        if loop not in cls._of_loop:
            cls._of_loop[loop] = cls(loop)
        return cls._of_loop[loop]

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        budget = _DEFAULT_BUDGET if read_settings(_CONFIG).is_default("max_unexpected") else {}
        self._context = pyucp.Context(_CONFIG | budget)
        self.worker = self._context.create_worker(name="dask")
        # Each pipe's handler is kept under its endpoint.
        self.receivers: dict[pyucp.Endpoint, Callable[[pyucp.ActiveMessage], object]] = {}
        self.worker.set_am_handler(AM_ID, self._on_message)
        self._thread = threading.get_ident()
        self._users: set[User] = set()
        self._unused = asyncio.Event()
        # A task holds the worker, because being cancelled is the only way to hear that the event loop is ending.
        self._progress_task = loop.create_task(self._run(), name="pyucp worker")
        self._progress_task.add_done_callback(lambda _: self._close())

    def hold(self, user: User) -> None:
        """Keep the worker open until `user` is released."""
        self._users.add(user)

    def release(self, user: User) -> None:
        self._users.discard(user)
        if not self._users:
            self._unused.set()

    def call(self, function: Callable[[], object]) -> None:
        """Call `function` in the event loop's thread: at once if this is that thread, and otherwise soon."""
        if threading.get_ident() == self._thread:
            function()
        else:
            self.call_soon(function)

    def call_soon(self, function: Callable[[], object]) -> None:
        # The call raises RuntimeError if the event loop has closed.
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(function)

    async def _run(self) -> None:
        """Have the event loop drive the worker for as long as it has users."""
        async with self.worker.running():
            while self._users:
                self._unused.clear()
                await self._unused.wait()
        self._close()

    def _close(self) -> None:
        """Drop the remaining users and close the context. A second call does nothing."""
        if self._of_loop.get(self.loop) is self:
            del self._of_loop[self.loop]
            for user in list(self._users):
                user.drop()
            # A wait would block the event loop, and each pipe has already had its time to deliver.
            with contextlib.suppress(TimeoutError):
                self._context.close(timeout=0)

    def _on_message(self, message: pyucp.ActiveMessage) -> None:
        if (receive := self.receivers.get(message.reply_ep)) is None:
            message.decline()
        else:
            receive(message)
