"""The context: the settings and devices that its workers share (`ucp_init`)."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Self

from pyucp.base.errors import InvalidParam
from pyucp.config.reading import read_settings, warn_unknown
from pyucp.core.collection import CollectionGuard
from pyucp.core.exit import hook_multiprocessing_exit
from pyucp.core.forks import ContextLock, ForkAwareDriver, ForkAwareSharedDriver, register_worker
from pyucp.core.memory import Memory
from pyucp.core.protocols import PROTOCOLS, checked_plug_ins
from pyucp.core.shutdown import CLOSE_TIMEOUT, close_workers, leave_with_block
from pyucp.core.threads import LockedWorker
from pyucp.core.worker import Worker
from pyucp.drivers.selector_driver import SelectorDriver
from pyucp.dt.buffers import Buffer
from pyucp.memory.regions import RegionTable
from pyucp.proto.protocol import SomeProtocol
from pyucp.transports.registry import choose_devices, load_transports


class Context:
    """`config` has settings without their prefix, such as `{"TLS": "tcp"}`. They override variables and files.

    `protocols` are classes that its workers use beside the built-in ones, with each peer that has them too.
    """

    def __init__(
        self, config: Mapping[str, str] | None = None, *, protocols: Iterable[type[SomeProtocol]] = ()
    ) -> None:
        self._plug_ins = checked_plug_ins(protocols)
        self._settings = read_settings(config)
        warn_unknown(self._settings, "protos", [protocol.name for protocol in (*self._plug_ins, *PROTOCOLS)])
        self._devices = choose_devices(self._settings, load_transports(self._settings))
        self._drivers: list[SelectorDriver] = []
        self._workers: list[Worker] = []
        self._regions = RegionTable()
        self._lock = ContextLock()
        self._closed = False

    def create_worker(
        self,
        *,
        name: str | None = None,
        thread_mode: str = "single",
        on_exception: Callable[[Exception], object] | None = None,
    ) -> Worker:
        """A new worker. `name` is what messages and traces call it.

        With `thread_mode="multi"` any threads may use it at once. `on_exception` gets what its callbacks raise;
        by default that is logged.
        """
        if thread_mode not in ("single", "multi"):
            raise InvalidParam(f"thread_mode is 'single' or 'multi', not {thread_mode!r}")
        if on_exception is not None and not callable(on_exception):
            raise TypeError(f"on_exception must be callable, not {type(on_exception).__name__}")
        with self._lock.rlock:
            self._check_open()
            shared, spin_time = thread_mode == "multi", self._settings.spin_time
            if shared:
                driver: SelectorDriver = ForkAwareSharedDriver(self._drivers, spin_time, self._lock.rlock)
            else:
                driver = ForkAwareDriver(self._drivers, spin_time)
            if on_exception is not None:
                driver.on_exception = on_exception
            worker = (LockedWorker if shared else Worker)(
                name=name,
                settings=self._settings,
                driver=driver,
                devices=self._devices,
                regions=self._regions,
                plug_ins=self._plug_ins,
                on_close=self._forget,
            )
            worker._collection_guard = CollectionGuard(worker._engine, driver.known)
            self._workers.append(worker)
            register_worker(worker)
        hook_multiprocessing_exit()
        return worker

    def mem_map(self, buffer_or_length: Buffer | int, *, access: str = "rw") -> Memory:
        """Open a contiguous buffer to the peers of every worker, or allocate one of that length, filled with zeros.

        `access` says what peers may do: "r" get, "w" put and atomics that fetch nothing, "rw" all.
        """
        with self._lock.rlock:
            self._check_open()
            return Memory(self._regions, buffer_or_length, access, devices=self._devices, lock=self._lock)

    def close(self, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Close every worker, as `Worker.close` does, and together, so that none waits for another."""
        with self._closing():
            close_workers(self._workers, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._closing():
            leave_with_block(self._workers, exception)

    def __repr__(self) -> str:
        state = "closed" if self._closed else f"{len(self._workers)} workers"
        return f"<Context on {', '.join(str(device) for _, device in self._devices)}: {state}>"

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidParam("the context is closed")

    def _forget(self, worker: Worker) -> None:
        if worker in self._workers:
            self._workers.remove(worker)

    @contextlib.contextmanager
    def _closing(self) -> Iterator[None]:
        """Surround the closing of the workers, and then close the context itself if they are all gone."""
        with self._lock.rlock:
            try:
                yield
            finally:
                if not self._workers:  # Workers remain if the close was refused, as it is inside a callback.
                    self._closed = True
                    self._regions.clear()
