"""Real libucp as a backend of `TagMatchingMachine`: a sender and a receiver, each in its own process."""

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
_SEGMENTS: Final = (8192, 65536)  # what libucp's tcp sends in one frame, by copy and without
_HEADERS: Final = (8, 24)  # of a whole message; of a sync message or a first fragment


class LibucpBackend:
    """`install` and `env` are those of `LibucpPeer`. To start its processes takes long, so see `reused`."""

    sizes = (
        *(0, 1, 64, 30_000, _RNDV_THRESH - 1, _RNDV_THRESH, _RNDV_THRESH + 1),
        *(segment - header + over for segment in _SEGMENTS for header in _HEADERS for over in (0, 1)),
    )

    def __init__(self, install: Install | None = None, env: Mapping[str, str | None] | None = None) -> None:
        env = {"UCX_RNDV_THRESH": str(_RNDV_THRESH), **(env or {})}
        self._operations: dict[Operation, tuple[LibucpPeer, bytearray | None]] = {}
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
        """Gives a factory that keeps its processes from one program to the next, unless one leaves work behind."""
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
        self._sender.wait(self._endpoint.flush(), self._nudge)
        self._receiver.progress()  # its answer follows the news of all that it has completed

    def done(self, request: Operation, wait: bool) -> bool:
        peer, _ = self._operations[request]
        if wait:
            with contextlib.suppress(TimeoutError):
                peer.wait(request, self._nudge, check=peer is self._sender)
        return request.done

    def result(self, request: Operation) -> tuple[int, int, bool]:
        _, buffer = self._operations[request]
        if request.status not in (Status.OK, Status.MESSAGE_TRUNCATED):
            raise error_for(request.status, f"libucp's {request.command} failed")
        assert buffer is not None
        assert request.sender_tag is not None
        if request.status == Status.OK:
            buffer[: len(request.data)] = request.data
        return request.sender_tag, request.length, request.status != Status.OK

    def close(self) -> None:
        reusable = False
        try:
            reusable = self._keep and self._is_empty()
        finally:
            self._operations.clear()
            if not reusable:
                self._kill()

    def _nudge(self) -> int:
        """Asleep on its descriptor, libucp 1.13 often misses the end of a connect, and would never wake."""
        return self._sender.progress() + self._receiver.progress()

    def _track(self, operation: Operation, peer: LibucpPeer, buffer: bytearray | None) -> Operation:
        self._operations[operation] = peer, buffer
        return operation

    def _is_empty(self) -> bool:
        self.flush()
        ended = all(operation.done for operation in self._operations)
        return ended and not self._handles and self._receiver.tag_probe(0, 0) is None

    def _kill(self) -> None:
        self._closed = True
        self._sender.kill()
        self._receiver.kill()
