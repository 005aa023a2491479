"""Waiting for several requests at once."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from pyucp.base.errors import InvalidParam
from pyucp.proto.request import Request, check_timeout

R = TypeVar("R", bound=Request[Any])

_MOST_EXPLAINED = 5


class _Several:
    """A goal made of requests, which may belong to different workers."""

    def __init__(self, requests: Sequence[Request[Any]]) -> None:
        self.requests = requests
        try:
            self.engines = list({request._engine: None for request in requests})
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


class AllEnded(_Several):
    """Done when every request is, however it ended."""

    _ended = 0  # so many, from the first, are known to be done

    @property
    def done(self) -> bool:
        requests, index = self.requests, self._ended
        count = len(requests)
        while index < count and requests[index].done:
            index += 1
        self._ended = index
        return index == count


class _AllOrFailure(AllEnded):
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
            if any(request.done and request.status < 0 for request in self.requests):
                return True
            self._failures_seen = failures
        return False


class _Any(_Several):
    @property
    def done(self) -> bool:
        return any(request.done for request in self.requests)


def wait_all(requests: Iterable[Request[Any]], timeout: float | None = None) -> list[Any]:
    """Progress the workers of all the requests, and give their results in order.

    As soon as one has failed this raises its error, and the unfinished ones stay pending.
    """
    requests = list(requests)
    _AllOrFailure(requests).wait(timeout)
    return [request.result() for request in requests if request.done]


def wait_any(requests: Iterable[R], timeout: float | None = None) -> R:
    """Progress the workers of all the requests until one is done, well or badly, and give the first such."""
    requests = list(requests)
    if not requests:
        raise InvalidParam("wait_any needs at least one request")
    _Any(requests).wait(timeout)
    return next(request for request in requests if request.done)
