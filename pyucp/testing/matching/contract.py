"""This module says what a tag-matching backend must provide, and checks that one does.

A backend is a user's code, and may be wrong in two ways. A wrong match is what the checker looks for. A missing method,
an exception or an answer of the wrong type is a mistake of another kind, and is reported here as `BackendError`.
"""

import reprlib
from collections.abc import Sequence
from typing import Any, Final, Protocol

from pyucp.testing.steps import Step

# These message lengths are tried on a backend that lists none of its own.
DEFAULT_SIZES: Final = (0, 1, 8, 64, 65, 1024, 8192, 8193, 70_000)


class MatchingBackend(Protocol):
    """A backend is one sender and one receiver, whose tag matching is to be checked.

    Requests and handles are the backend's own objects. The checker only hands them back.

    Three more members are optional:

    - `start(seed)` is called first, with a number that Hypothesis chose for the backend's own random choices.
    - `sizes`, read after `start`, lists the message lengths to try: put those in at which the backend changes protocol.
    - `close()` is called last, also after a failure.
    """

    def send(self, data: bytes, tag: int, sync: bool) -> Any:
        """Start a send, and give its request. It must not wait for a receive."""

    def recv(self, buffer: bytearray, tag: int, mask: int) -> Any:
        """Post a receive, and give its request."""

    def probe(self, tag: int, mask: int, remove: bool) -> tuple[int, int, Any] | None:
        """Give (sender's tag, length, handle) of a matching unexpected message, or None.

        The handle is used only with `remove`.
        """

    def recv_message(self, handle: Any, buffer: bytearray) -> Any:
        """Receive a message that a probe has removed, and give the request."""

    def cancel(self, request: Any) -> bool:
        """Cancel a receive, and say whether that took effect."""

    def flush(self) -> None:
        """Return once every message sent so far has been matched or queued. Its data may still be on the way."""

    def done(self, request: Any, wait: bool) -> bool:
        """Say whether a send or a receive has ended. With `wait` it is expected to, so allow it a bounded time."""

    def result(self, request: Any) -> tuple[int, int, bool]:
        """Give (sender's tag, the message's length, whether it was truncated) of a receive that took a message."""


METHODS: Final = tuple(name for name in vars(MatchingBackend) if not name.startswith("_"))


class BackendError(Exception):
    """A backend lacks a method, or one of its methods raised or gave the wrong kind of answer.

    `program` has the steps that led there. A wrong match is a `MatchingError` instead.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.program: list[Step] = []


class GuardedBackend:
    """This wrapper calls a backend, checks the type of each answer, and names the method that is at fault."""

    def __init__(self, backend: MatchingBackend) -> None:
        self.name = type(backend).__name__
        self._backend = backend
        if missing := [name for name in METHODS if not callable(getattr(backend, name, None))]:
            raise BackendError(f"{self.name} is not a MatchingBackend: it has no method {', '.join(missing)}")

    def call(self, method: str, *arguments: object) -> Any:
        """Call a method, and turn whatever it raises into a `BackendError`."""
        try:
            return getattr(self._backend, method)(*arguments)
        except Exception as error:
            raise BackendError(f"{self.name}.{method} raised {type(error).__name__}: {error}") from error

    def has(self, method: str) -> bool:
        """Say whether the backend has one of the optional methods."""
        return hasattr(self._backend, method)

    def call_if_present(self, method: str, *arguments: object) -> None:
        if self.has(method):
            self.call(method, *arguments)

    def request(self, method: str, *arguments: object) -> object:
        """Call a method that must give a request."""
        request = self.call(method, *arguments)
        if request is None:
            raise self._wrong_answer(method, request, "a request")
        return request

    def ask(self, method: str, *arguments: object) -> bool:
        """Call a method that must give a bool."""
        answer = self.call(method, *arguments)
        if not isinstance(answer, bool):
            raise self._wrong_answer(method, answer, "True or False")
        return answer

    def probe(self, tag: int, mask: int, remove: bool) -> tuple[int, int, object] | None:
        """Call `probe`, which must give None or (sender's tag, length, handle)."""
        match answer := self.call("probe", tag, mask, remove):
            case None:
                return None
            case (int(sender_tag), int(length), handle):
                return sender_tag, length, handle
        raise self._wrong_answer("probe", answer, "None or (sender_tag, length, handle)")

    def result(self, request: object) -> tuple[int, int, bool]:
        """Call `result`, which must give (sender's tag, length, truncated)."""
        match answer := self.call("result", request):
            case (int(sender_tag), int(length), bool(truncated)):
                return sender_tag, length, truncated
        raise self._wrong_answer("result", answer, "(sender_tag, length, truncated)")

    def sizes(self) -> list[int]:
        """Give the message lengths to try, in rising order."""
        sizes = getattr(self._backend, "sizes", DEFAULT_SIZES)
        if not (isinstance(sizes, Sequence) and sizes and all(isinstance(size, int) and size >= 0 for size in sizes)):
            raise BackendError(f"{self.name}.sizes is {reprlib.repr(sizes)}; it must list one or more lengths from 0")
        return sorted(set(sizes))

    def _wrong_answer(self, method: str, answer: object, wanted: str) -> BackendError:
        return BackendError(f"{self.name}.{method} returned {reprlib.repr(answer)}; it must return {wanted}")
