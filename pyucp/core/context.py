"""The context: the settings and devices that its workers share (`ucp_init`)."""

from collections.abc import Mapping
from types import TracebackType
from typing import Self

from pyucp.base.config import read_settings, warn_unknown
from pyucp.base.errors import InvalidParam, Unsupported
from pyucp.base.selector_driver import SelectorDriver
from pyucp.core.protocols import PROTOCOLS
from pyucp.core.shutdown import CLOSE_TIMEOUT, close_workers, leave_with_block
from pyucp.core.worker import Worker
from pyucp.transports.registry import choose_devices, load_transports


class Context:
    """`config` has settings without their prefix, such as `{"TLS": "tcp"}`. They override variables and files."""

    def __init__(self, config: Mapping[str, str] | None = None) -> None:
        self._settings = read_settings(config)
        warn_unknown(self._settings, "protos", [protocol.name for protocol in PROTOCOLS])
        self._devices = choose_devices(self._settings, load_transports(self._settings))
        self._drivers: list[SelectorDriver] = []
        self._workers: list[Worker] = []
        self._closed = False

    def create_worker(self, *, name: str | None = None, thread_mode: str = "single") -> Worker:
        """A new worker. `name` is what messages and traces call it."""
        if self._closed:
            raise InvalidParam("the context is closed")
        if thread_mode not in ("single", "multi"):
            raise InvalidParam(f"thread_mode is 'single' or 'multi', not {thread_mode!r}")
        if thread_mode == "multi":
            raise Unsupported("a worker serves one thread at a time; give each thread its own")
        worker = Worker(
            name=name,
            settings=self._settings,
            driver=SelectorDriver(self._drivers, self._settings.spin_time),
            devices=self._devices,
            on_close=self._workers.remove,
        )
        self._workers.append(worker)
        return worker

    def close(self, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Close every worker, as `Worker.close` does, and together, so that none waits for another."""
        close_workers(self._workers, timeout)
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            leave_with_block(self._workers, exception)
        finally:
            self._closed = True

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{len(self._workers)} workers"
        return f"<Context on {', '.join(str(device) for _, device in self._devices)}: {state}>"
