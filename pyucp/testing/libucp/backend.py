"""This module presents real libucp as a backend of `TagMatchingMachine`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Final

from pyucp.base.errors import error_for
from pyucp.base.status import Status
from pyucp.testing.libucp.handles import TagMessage
from pyucp.testing.libucp.installs import Install
from pyucp.testing.libucp.operation import Operation
from pyucp.testing.libucp.peer import LibucpPeer

_RNDV_THRESH: Final = 160 * 1024
# libucp's tcp sends frames of up to these sizes, by copy and by zero-copy.
_SEGMENTS: Final = (8192, 65536)
# These are the sizes of the header of a whole message, and of a sync message or a first fragment.
_HEADERS: Final = (8, 24)


class LibucpBackend:
    """This backend is a libucp sender and a libucp receiver, each in a process of its own.

    `install` and `env` are those of `LibucpPeer`. Starting the processes is slow, so use `reused` for many programs.
    """

    sizes = (
        *(0, 1, 64, 30_000, _RNDV_THRESH - 1, _RNDV_THRESH, _RNDV_THRESH + 1),
        *(segment - header + over for segment in _SEGMENTS for header in _HEADERS for over in (0, 1)),
    )

    def __init__(self, install: Install | None = None, env: Mapping[str, str | None] | None = None) -> None:
        env = {"UCX_RNDV_THRESH": str(_RNDV_THRESH), **(env or {})}
        # Each operation is kept with the peer that runs it and, for a receive, the buffer that `result` fills.
        self._operations: dict[Operation, tuple[LibucpPeer, bytearray | None]] = {}
        # This counts the messages that a probe has removed and that have yet to be received.
        self._handles = 0
        self._keep = False
        self._closed = False
        with contextlib.ExitStack() as stack:
            self._sender = stack.enter_context(LibucpPeer(install, env, features=("tag", "wakeup")))
            self._receiver = stack.enter_context(LibucpPeer(install, env, features=("tag", "wakeup")))
            self._endpoint = self._sender.connect(self._receiver.address)
            stack.pop_all()

    @classmethod
    @contextlib.contextmanager
    def reused(
        cls, install: Install | None = None, env: Mapping[str, str | None] | None = None
    ) -> Iterator[Callable[[], "LibucpBackend"]]:
        """Give a factory that keeps its processes from one program to the next, unless one leaves work behind."""
        current: LibucpBackend | None = None

        def make() -> LibucpBackend:
            nonlocal current
            if current is None or current._closed:
                current = cls(install, env)
                current._keep = True
            return current

        try:
            yield make
        finally:
            if current is not None:
                current._kill()

    def send(self, data: bytes, tag: int, sync: bool) -> Operation:
        return self._track(self._endpoint.tag_send(data, tag, sync=sync), self._sender, None)

    def recv(self, buffer: bytearray, tag: int, mask: int) -> Operation:
        return self._track(self._receiver.tag_recv(len(buffer), tag, mask), self._receiver, buffer)

    def probe(self, tag: int, mask: int, remove: bool) -> tuple[int, int, TagMessage] | None:
        message = self._receiver.tag_probe(tag, mask, remove=remove)
        if message is None:
            return None
        self._handles += remove
        return message.sender_tag, message.length, message

    def recv_message(self, handle: TagMessage, buffer: bytearray) -> Operation:
        self._handles -= 1
        return self._track(handle.recv(len(buffer)), self._receiver, buffer)

    def cancel(self, request: Operation) -> bool:
        return request.cancel()

    def flush(self) -> None:
        self._sender.wait(self._endpoint.flush(), self._progress_both)
        # The child replies after it has reported all that it completed, so those operations are `done` on return.
        self._receiver.progress()

    def done(self, request: Operation, wait: bool) -> bool:
        peer, _ = self._operations[request]
        if wait:
            with contextlib.suppress(TimeoutError):
                peer.wait(request, self._progress_both, check=peer is self._sender)
        return request.done

    def result(self, request: Operation) -> tuple[int, int, bool]:
        """Describe a receive, and copy the data that the child reported into the checker's buffer."""
        _, buffer = self._operations[request]
        if request.status not in (Status.OK, Status.MESSAGE_TRUNCATED):
            raise error_for(request.status, f"libucp's {request.command} failed")
        assert buffer is not None
        assert request.sender_tag is not None
        if request.status == Status.OK:
            buffer[: len(request.data)] = request.data
        return request.sender_tag, request.length, request.status != Status.OK

    def close(self) -> None:
        """End both processes, unless `reused` keeps them and the program has left nothing behind."""
        reusable = False
        try:
            reusable = self._keep and self._is_empty()
        finally:
            self._operations.clear()
            if not reusable:
                self._kill()

    def _progress_both(self) -> int:
        """Have both children make progress.

        When it sleeps on its descriptor, libucp 1.13 often misses the end of a connect, and would never wake by itself.
        """
        return self._sender.progress() + self._receiver.progress()

    def _track(self, operation: Operation, peer: LibucpPeer, buffer: bytearray | None) -> Operation:
        self._operations[operation] = peer, buffer
        return operation

    def _is_empty(self) -> bool:
        """Say whether no request or message is left that the next program could meet."""
        self.flush()
        ended = all(operation.done for operation in self._operations)
        return ended and not self._handles and self._receiver.tag_probe(0, 0) is None

    def _kill(self) -> None:
        self._closed = True
        self._sender.kill()
        self._receiver.kill()
