"""The context: the settings, devices and mapped memory that its workers share (`ucp_context_h`)."""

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
from pyucp.core.shutdown import CLOSE_TIMEOUT, close_at_end_of_block, close_workers
from pyucp.core.threads import LockedWorker
from pyucp.core.worker import Worker
from pyucp.drivers.selector_driver import SelectorDriver
from pyucp.dt.buffers import Buffer
from pyucp.memory.regions import RegionTable
from pyucp.proto.protocol import SomeProtocol
from pyucp.transports.registry import choose_devices, load_transports


class Context:
    """The first object that a program makes. It reads the settings and finds the devices (`ucp_init`).

    `config` has settings without their prefix, such as `{"TLS": "tcp"}`, and these override the environment's variables
    and the files. `protocols` are classes that the workers use beside the built-in ones, with each peer that has them
    too.
    """

    def __init__(
        self, config: Mapping[str, str] | None = None, *, protocols: Iterable[type[SomeProtocol]] = ()
    ) -> None:
        self._plug_ins = checked_plug_ins(protocols)
        self._settings = read_settings(config)
        warn_unknown(self._settings, "protos", [protocol.name for protocol in (*self._plug_ins, *PROTOCOLS)])
        self._devices = choose_devices(self._settings, load_transports(self._settings))
        self._drivers: list[SelectorDriver] = []  # The drivers share this list, so that a wait on one runs the others.
        self._workers: list[Worker] = []  # A worker leaves this list when it closes.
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
        """Make a worker (`ucp_worker_create`). `name` is what errors, logs and traces call it.

        With `thread_mode="multi"` any threads may use the worker at once. `on_exception` is given what the worker's
        callbacks raise; by default that is logged.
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
        """Open memory to the peers of every worker (`ucp_mem_map`).

        Give a contiguous buffer, or a length to allocate that many zeros. `access` says what peers may do: "r" allows
        get, "w" allows put and atomics that fetch nothing, and "rw" allows all.
        """
        with self._lock.rlock:
            self._check_open()
            return Memory(self._regions, buffer_or_length, access, devices=self._devices, lock=self._lock)

    def close(self, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Close every worker as `Worker.close` does, and unmap all memory.

        The workers make progress together while they close, so that none waits in vain for another.
        """
        with self._closing():
            close_workers(self._workers, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._closing():
            close_at_end_of_block(self._workers, exception)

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
