"""A request that a layer above pyucp ends itself."""

from collections.abc import Callable
from typing import TypeVar

from pyucp.base.errors import Canceled, UcpError
from pyucp.core.worker import Worker
from pyucp.proto.request import Request

T = TypeVar("T")


class Promise(Request[T]):
    """For an operation made of several requests, such as a barrier: end it from their callbacks.

    `explain()` gives the text for timeouts. `on_cancel()` says whether the operation could be given up.
    Only the first ending counts. If the worker closes before one, that is `Canceled`.
    """

    __slots__ = ("_explain", "_on_cancel")

    def __init__(
        self, worker: Worker, explain: Callable[[], str] | None = None, on_cancel: Callable[[], bool] | None = None
    ) -> None:
        worker._check_open()
        super().__init__(worker._engine)
        self._explain = explain
        self._on_cancel = on_cancel
        self._engine.unattached[self] = None

    def set_result(self, value: T) -> None:
        self._end(value, None)

    def set_error(self, error: UcpError) -> None:
        if not isinstance(error, UcpError):
            raise TypeError(f"a request fails with a UcpError, not {type(error).__name__}")
        if not self.done:
            vars(error).pop("_known", None)  # the layer above has taken it from a request, but the program has not
        self._end(None, error)

    def cancel(self) -> bool:
        if self.done or self._on_cancel is None or not self._on_cancel():
            return False
        self.set_error(Canceled("the operation was canceled"))
        return True

    def explain(self) -> str:
        return super().explain() if self._explain is None or self.done else self._explain()

    def _end(self, value: T | None, error: UcpError | None) -> None:
        if not self.done:
            del self._engine.unattached[self]
            self._finish(value, error)
            self._engine.driver.settle()
