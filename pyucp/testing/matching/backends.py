"""This module presents pyucp itself as a backend of `TagMatchingMachine`: simulated, and over real transports.

Both backends lower the rendezvous threshold, so that programs reach a rendezvous with messages of a modest size.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

from pyucp.base.errors import MessageTruncated
from pyucp.core.context import Context
from pyucp.core.message import Message
from pyucp.core.shutdown import close_workers
from pyucp.core.worker import Worker
from pyucp.proto.request import Request
from pyucp.tag.receive import TagInfo
from pyucp.testing.boundaries import boundary_sizes
from pyucp.testing.simulator.simulation import Simulation
from pyucp.transports.simulated.devices import SimulatedDevice


class _WorkerBackend:
    """This base class implements `MatchingBackend` by sending from one worker to another, or to itself."""

    sizes: Sequence[int]
    _timeout: float | None

    def _connect(self, sender: Worker, receiver: Worker) -> None:
        self._receiver = receiver
        self._endpoint = sender.connect(receiver.address)

    def send(self, data: bytes, tag: int, sync: bool) -> Request[None]:
        return self._endpoint.tag_send(data, tag, sync=sync)

    def recv(self, buffer: bytearray, tag: int, mask: int) -> Request[TagInfo]:
        return self._receiver.tag_recv(buffer, tag, mask)

    def probe(self, tag: int, mask: int, remove: bool) -> tuple[int, int, Message] | None:
        message = self._receiver.tag_probe(tag, mask, remove=remove)
        return None if message is None else (message.sender_tag, message.length, message)

    def recv_message(self, handle: Message, buffer: bytearray) -> Request[TagInfo]:
        return handle.recv(buffer)

    def cancel(self, request: Request[TagInfo]) -> bool:
        return request.cancel()

    def flush(self) -> None:
        self._endpoint.flush().wait(self._timeout)

    def done(self, request: Request[Any], wait: bool) -> bool:
        """Say whether a request has ended. Truncation is an end like any other. The checker judges a timeout."""
        if wait:
            with contextlib.suppress(MessageTruncated, TimeoutError):
                request.wait(self._timeout)
        return request.done

    def result(self, request: Request[TagInfo]) -> tuple[int, int, bool]:
        """Describe a receive. pyucp reports truncation as an error, which has the tag and the length."""
        try:
            info = request.result()
        except MessageTruncated as error:
            return cast(int, error.sender_tag), error.length, True
        return info.sender_tag, info.length, False

    def _read_sizes(self) -> None:
        """Set `sizes` to the lengths at which the endpoint changes protocol."""
        # The wait is skipped if the lanes are already known, so that sends before the connection is up are tested too.
        if not self._endpoint.transports:
            self._endpoint.ready().wait(self._timeout)
        self.sizes = boundary_sizes(self._endpoint)


class SimulatedBackend(_WorkerBackend):
    """This backend is two workers of a `Simulation` that has these arguments, and a new seed for each program."""

    _timeout = None

    def __init__(
        self,
        config: Mapping[str, str] | None = None,
        *,
        devices: Sequence[SimulatedDevice] = (SimulatedDevice(),),
        unkind: bool = False,
    ) -> None:
        self._config = {"RNDV_THRESH": "10k", **(config or {})}
        self._devices = devices
        self._unkind = unkind

    def start(self, seed: int) -> None:
        self._simulation = Simulation(seed=seed, config=self._config, devices=self._devices, unkind=self._unkind)
        self._connect(self._simulation.create_worker(name="sender"), self._simulation.create_worker(name="receiver"))
        self._read_sizes()

    def done(self, request: Request[Any], wait: bool) -> bool:
        """Say whether a request has ended. To wait is to run the simulation until nothing can move."""
        if wait and not request.done:
            self._simulation.run()
        return super().done(request, wait and request.done)

    def close(self) -> None:
        self._simulation.close()


class PyucpBackend(_WorkerBackend):
    """This backend is two real workers over one transport, such as "tcp". Over "self", one worker sends to itself."""

    def __init__(self, transport: str = "tcp", config: Mapping[str, str] | None = None, *, timeout: float = 30) -> None:
        self._timeout = timeout
        self._names = ("worker",) if transport == "self" else ("sender", "receiver")
        self._workers: list[Worker] = []
        self._context = Context({"TLS": transport, "RNDV_THRESH": "160k", **(config or {})})

    def start(self, seed: int) -> None:
        self._workers += (self._context.create_worker(name=name) for name in self._names)
        self._connect(self._workers[0], self._workers[-1])
        self._read_sizes()

    def close(self) -> None:
        # After a failed program there are leftovers, and a warning for each of Hypothesis's attempts is only noise.
        close_workers(self._workers, self._timeout, quiet=True)
        self._context.close()
