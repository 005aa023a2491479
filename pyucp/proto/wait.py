"""Waiting for several requests at once."""

from collections.abc import Iterable, Sequence
from itertools import filterfalse
from operator import attrgetter
from typing import Any, TypeVar

from pyucp.base.errors import InvalidParam, UcpError
from pyucp.proto.engine import Engine
from pyucp.proto.request import Request, check_timeout

R = TypeVar("R", bound=Request[Any])

_MOST_EXPLAINED = 5
_is_done, _engine_of = attrgetter("done"), attrgetter("_engine")


class _Several:
    """A goal made of requests, which may belong to different workers."""

    def __init__(self, requests: Sequence[Request[Any]]) -> None:
        self.requests = requests
        try:
            self.engines: list[Engine] = list(dict.fromkeys(map(_engine_of, requests)))
        except AttributeError:
            stranger = next(item for item in requests if not isinstance(item, Request))
            raise TypeError(f"only requests can be waited for, not {type(stranger).__name__}") from None

    @property
    def done(self) -> bool:
        raise NotImplementedError

    def explain(self) -> str:
        pending = [request for request in self.requests if not request.done]
        lines = [f"{len(pending)} of {len(self.requests)} requests"]
        lines += [request.explain() for request in pending[:_MOST_EXPLAINED]]
        if len(pending) > _MOST_EXPLAINED:
            lines.append(f"and {len(pending) - _MOST_EXPLAINED} more")
        return "\n  ".join(lines)

    def run(self, timeout: float | None) -> bool:
        if timeout is not None:
            check_timeout(timeout)
        if self.done:
            return True
        first, *others = (engine.driver for engine in self.engines)
        return first.run_until(self, timeout, others)

    def wait(self, timeout: float | None) -> None:
        if not self.run(timeout):
            raise TimeoutError(f"after {timeout:g} s, still pending: {self.explain()}")


class _All(_Several):
    """Done when every request is, however it ended."""

    def __init__(self, requests: Sequence[Request[Any]]) -> None:
        super().__init__(requests)
        self._awaited: Request[Any] | None = None  # those before it are done
        self._later_pending = filterfalse(_is_done, requests)

    @property
    def done(self) -> bool:
        if self._awaited is not None and not self._awaited.done:
            return False
        for self._awaited in self._later_pending:  # noqa: B020
            return False
        return all(map(_is_done, self.requests))  # two threads that ask at once may step over one


class AllEnded(_All):
    """For requests of the stack's own. The caller deals with how they end, so their errors are not reported."""

    def __init__(self, requests: Sequence[Request[Any]]) -> None:
        super().__init__(requests)
        for request in requests:
            request._hand_over()


class _AllOrFailure(_All):
    """Done at the first failure too: the others may be waiting for what has failed."""

    _failures_seen = 0

    @property
    def done(self) -> bool:
        if super().done:
            return True
        failures = 0
        for engine in self.engines:
            failures += engine.failures
        if failures != self._failures_seen:
            if any(request.done and request._error is not None for request in self.requests):
                return True
            self._failures_seen = failures
        return False


class _Any(_Several):
    @property
    def done(self) -> bool:
        return any(map(_is_done, self.requests))


def wait_all(requests: Iterable[Request[Any]], timeout: float | None = None) -> list[Any]:
    """Progress the workers of all the requests, and give their results in order.

    As soon as one has failed this raises its error, and the unfinished ones stay pending.
    """
    requests = list(requests)
    _AllOrFailure(requests).wait(timeout)
    try:
        return [request.result() for request in requests if request.done]
    except UcpError:
        for request in requests:
            if request._error is not None:
                request._hand_over()  # only one error can be raised, and it stands for the others
        raise


def wait_any(requests: Iterable[R], timeout: float | None = None) -> R:
    """Progress the workers of all the requests until one is done, well or badly, and give the first such."""
    requests = list(requests)
    if not requests:
        raise InvalidParam("wait_any needs at least one request")
    _Any(requests).wait(timeout)
    first = next(request for request in requests if request.done)
    if first._error is not None:
        first._hand_over()
    return first
