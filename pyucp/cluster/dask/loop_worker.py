"""The worker of one event loop. It is made for the first pipe or listener, and closed after the last."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import ClassVar, Final, Protocol

import pyucp

AM_ID: Final = 0

_CONFIG: Final = {"TLS": "tcp"}  # the one transport of an endpoint made by socket address


class User(Protocol):
    def drop(self) -> None:
        """The loop is ending: let go of everything now."""


class LoopWorker:
    _of_loop: ClassVar[dict[asyncio.AbstractEventLoop, LoopWorker]] = {}

    @classmethod
    def current(cls) -> LoopWorker:
        """It stays open until the loop's next turn, and from then on for as long as it has users."""
        loop = asyncio.get_running_loop()
        if loop not in cls._of_loop:
            cls._of_loop[loop] = cls(loop)
        return cls._of_loop[loop]

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._context = pyucp.Context(_CONFIG)
        self.worker = self._context.create_worker(name="dask")
        self.receivers: dict[pyucp.Endpoint, Callable[[pyucp.ActiveMessage], object]] = {}
        self.worker.set_am_handler(AM_ID, self._on_message)
        self._thread = threading.get_ident()
        self._users: set[User] = set()
        self._unused = asyncio.Event()
        # A task, since being cancelled is the only way to hear that the loop is ending.
        self._progress_task = loop.create_task(self._run(), name="pyucp worker")
        self._progress_task.add_done_callback(lambda _: self._close())

    def hold(self, user: User) -> None:
        self._users.add(user)

    def release(self, user: User) -> None:
        self._users.discard(user)
        if not self._users:
            self._unused.set()

    def call(self, function: Callable[[], object]) -> None:
        """Now in the loop's own thread, and soon from any other."""
        if threading.get_ident() == self._thread:
            function()
        else:
            self.call_soon(function)

    def call_soon(self, function: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(function)

    async def _run(self) -> None:
        async with self.worker.running():
            while self._users:
                self._unused.clear()
                await self._unused.wait()
        self._close()

    def _close(self) -> None:
        if self._of_loop.get(self.loop) is self:
            del self._of_loop[self.loop]
            for user in list(self._users):
                user.drop()
            with contextlib.suppress(TimeoutError):  # a wait would block the loop, and each pipe has had its own
                self._context.close(timeout=0)

    def _on_message(self, message: pyucp.ActiveMessage) -> None:
        if (receive := self.receivers.get(message.reply_ep)) is None:
            message.decline()
        else:
            receive(message)
