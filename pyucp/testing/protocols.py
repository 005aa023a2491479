"""This module has `check_protocol`, which tries a plug-in protocol in the simulator.

A *case* is one operation of the protocol on one set of devices. A *trial* is one simulation of a case, with a sender
and a receiver. A *check* is a function that runs trials to try one rule. Its docstring states that rule, and a failure
quotes the docstring. The sizes come from the protocol's own offers to selection.
"""

import contextlib
import functools
import itertools
import struct
import tracemalloc
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from random import Random
from typing import Any, Final

import attrs

from pyucp.am.message import ActiveMessage
from pyucp.base.errors import UcpError, Unsupported
from pyucp.core.protocols import checked_plug_ins
from pyucp.proto.am_id import AmId
from pyucp.proto.flow.budget import ENTRY_SIZE
from pyucp.proto.plug_in_header import PLUG_IN, PlugInHeader, headers_by_code
from pyucp.proto.protocol import Operation, SomeProtocol
from pyucp.proto.request import Request
from pyucp.testing.conformance.rig import ConformanceError, require
from pyucp.testing.simulator.simulation import Simulation, checked_count
from pyucp.transports.base import Handler, Origin
from pyucp.transports.simulated.devices import SimulatedDevice

_OPERATIONS: Final = (Operation.TAG_SEND, Operation.TAG_SEND_SYNC, Operation.AM_SEND, Operation.STREAM_SEND)
_NETWORKS: Final = (
    [SimulatedDevice("small", segment_size=512)],
    [SimulatedDevice("large", segment_size=65536, put=True, get=True)],
    [SimulatedDevice("rail0", segment_size=8192), SimulatedDevice("rail1", segment_size=8192)],
    [SimulatedDevice("matching", segment_size=8192, tag_list_size=2)],
)
_TAG: Final = 0x0123_4567_89AB_CDEF  # It fills all 64 bits, so that a header which keeps fewer is found out.
_MOST_STEPS: Final = 1_000_000
_MOST_CRASHES: Final = 12  # A side is crashed at each of a message's first so many frames.
# A damaged header claims this many bytes, and its handler may allocate half of that.
_CLAIMED: Final = 64 << 20


def check_protocol(
    protocol: type[SomeProtocol],
    config: Mapping[str, str] | None = None,
    *,
    devices: Sequence[SimulatedDevice] | None = None,
    seeds: int = 3,
    max_size: int = 65536,
) -> None:
    """Try a plug-in protocol at its size limits and under faults, and raise `ConformanceError` if it breaks a rule.

    `config` has any settings that the protocol needs in order to be selected. `devices` replaces the several sets that
    are tried by default. Messages are sent under a calm network and `seeds` others, and have at most `max_size` bytes.
    """
    headers = headers_by_code(checked_plug_ins([protocol]))
    seeds, max_size = checked_count("seeds", seeds), checked_count("max_size", max_size)
    operations = [operation for operation in _OPERATIONS if operation in protocol.operations]
    if not operations:
        raise Unsupported(f"check_protocol tries {', '.join(_OPERATIONS)}, and {protocol.name} serves none of those")
    for operation in operations:
        cases = [
            _Case(
                protocol,
                headers,
                operation,
                {"MAX_EAGER_RAILS": "2", **(config or {})},
                network,
                [None, *range(seeds)],
                max_size,
            )
            for network in (_NETWORKS if devices is None else [devices])
        ]
        # The caller's own mistakes in `config` or `devices` are raised here, so that the protocol is not blamed.
        Simulation(config=config, devices=cases[0].devices, protocols=[protocol]).close()
        for case in cases:
            case.run(_check_declarations)
        if not any(case.chosen for case in cases):
            raise ConformanceError(
                f"{protocol.name} is never selected for a {operation} of up to {max_size} bytes: {cases[-1].why_not}."
                " Give its Candidate a threshold, or pass the config, devices or max_size under which it wins"
            )
        for case, check in itertools.product(cases, _CHECKS):
            if case.chosen:
                case.run(check)


@attrs.define
class _Case:
    """One operation on one set of devices. `_check_declarations` fills in what selection says of the protocol."""

    protocol: type[SomeProtocol]
    headers: Mapping[int, PlugInHeader]
    operation: Operation
    config: dict[str, str]
    devices: Sequence[SimulatedDevice]
    seeds: Sequence[int | None]  # None stands for the calm network.
    max_size: int
    offered: list[int] = attrs.Factory(list)  # These sizes are at the ends of the ranges that the protocol offers.
    chosen: list[int] = attrs.Factory(list)  # These are at the ends of the ranges in which it wins.
    why_not: str = ""
    doing: str = ""  # This describes the present trial, for a failure to quote.

    def run(self, check: Callable[["_Case"], None]) -> None:
        """Run a check, and turn whatever it raises into an error that says which rule was being tried, and how."""
        try:
            check(self)
        except Exception as error:
            cause = str(error) if isinstance(error, ConformanceError) else f"{type(error).__name__}: {error}"
            devices = " and ".join(device.name for device in self.devices)
            raise ConformanceError(
                f"{self.protocol.name} breaks this rule: {check.__doc__}\n{cause}\n"
                f"This was a {self.operation} on {devices}, {self.doing}."
            ) from error

    @contextlib.contextmanager
    def trial(self, doing: str, seed: int | None = None, **config: str) -> Iterator["_Trial"]:
        """Give a sender and a receiver in a new simulation, which is released as it stands at the end."""
        self.doing = f"{doing}, {'on a calm network' if seed is None else f'under seed {seed}'}"
        simulation = Simulation(
            seed,
            self.config | config,
            schedule={} if seed is None else None,
            devices=self.devices,
            protocols=[self.protocol],
            keep_events=False,
            max_steps=_MOST_STEPS,
        )
        try:
            yield _Trial(simulation, self.operation)
        finally:
            simulation._abandon()


@attrs.define
class _Message:
    """One message of a trial. `receive` is None for an active message that has yet to reach its handler."""

    data: bytes
    send: Request[None]
    buffer: bytearray = attrs.Factory(bytearray)
    receive: Request[Any] | None = None
    length: int | None = None  # This is the length that the receiver was told, once it has the whole message.

    def __str__(self) -> str:
        return f"a message of {len(self.data)} bytes"


class _Trial:
    """A sender and a receiver, which exchange messages in the same way whatever the operation."""

    def __init__(self, simulation: Simulation, operation: Operation) -> None:
        self.simulation = simulation
        self.sender = simulation.create_worker(name="sender")
        self.receiver = simulation.create_worker(name="receiver")
        self.endpoint = self.sender.connect(self.receiver.address)
        self.messages: list[_Message] = []
        self.frames: list[bytes] = []  # The two workers have been given these frames of the plug-in's.
        self.damage: Callable[[bytes], bytes] = bytes  # Each of those frames passes through this first.
        self._operation = operation
        self._unposted: deque[_Message] = deque()
        # An active message's handler keeps it in `_kept` until `receive` has put its `_Message` in `_wanted`.
        self._kept: deque[ActiveMessage] = deque()
        self._wanted: deque[_Message] = deque()
        self.receiver.set_am_handler(0, self._on_active_message)
        if operation is Operation.STREAM_SEND:
            self._way_back = self.receiver.connect(self.sender.address)
        for handlers in self.sender._engine.handlers, self.receiver._engine.handlers:
            handlers[AmId.PLUG_IN] = functools.partial(self._lend_frame, handlers[AmId.PLUG_IN])

    def send(self, data: bytes) -> None:
        """Post a send, and overwrite its buffer as soon as it has ended, as a program may."""
        buffer = bytearray(data)
        if self._operation is Operation.AM_SEND:
            send = self.endpoint.am_send(0, b"", buffer)
        elif self._operation is Operation.STREAM_SEND:
            send = self.endpoint.stream_send(buffer)
        else:
            send = self.endpoint.tag_send(buffer, _TAG, sync=self._operation is Operation.TAG_SEND_SYNC)
        send.add_done_callback(lambda _: _overwrite(buffer))
        self.messages.append(_Message(data, send))
        self._unposted.append(self.messages[-1])

    def receive(self) -> None:
        """Post a receive for each message that has none. A tagged one has room for any, so a wrong order shows."""
        longest = max(len(message.data) for message in self.messages)
        while self._unposted:
            message = self._unposted.popleft()
            if self._operation is Operation.AM_SEND:
                self._wanted.append(message)
            elif self._operation is Operation.STREAM_SEND:
                message.buffer = bytearray(len(message.data))
                message.receive = self._way_back.stream_recv(message.buffer, waitall=True)
            else:
                message.buffer = bytearray(longest)
                message.receive = self.receiver.tag_recv(message.buffer, _TAG)
        self._on_active_message(None)

    def finish(self) -> None:
        """Receive every message, and require that each has been sent and has arrived as it was."""
        self.receive()
        self.simulation.run()
        for message in self.messages:
            if message.send.done:
                message.send.result()
            arrived = self.arrived(message)
            if arrived is None and self.endpoint._link.error is not None:
                raise self.endpoint._link.error
            require(arrived is not None, f"{message} never arrived:\n{self.simulation.explain()}")
            self.compare(message, arrived or b"")
            require(message.send.done, f"{message} arrived, but its send never ended: {message.send.explain()}")

    def arrived(self, message: _Message) -> bytes | None:
        """Give the bytes that were received in a message's place, or None so far. Raise if its receive has failed."""
        if message.receive is None:
            return None if message.length is None else bytes(message.buffer)
        if not message.receive.done:
            return None
        result = message.receive.result()
        return bytes(message.buffer[: result if isinstance(result, int) else result.length])

    def compare(self, message: _Message, arrived: bytes) -> None:
        if arrived == message.data:
            return
        if any(arrived == other.data for other in self.messages):
            raise ConformanceError(f"another message, of {len(arrived)} bytes, was received in place of {message}")
        require(len(arrived) == len(message.data), f"{message} arrived with {len(arrived)}")
        first = next(index for index, byte in enumerate(arrived) if byte != message.data[index])
        raise ConformanceError(
            f"{message} arrived with wrong data from byte {first}. If its encoding is right, then a buffer was read"
            " after its send had ended, or a view of a frame was kept after its handler had returned"
        )

    def _on_active_message(self, active: ActiveMessage | None) -> None:
        """Keep an active message, and take the data of as many as are wanted."""
        if active is not None:
            self._kept.append(active)
        while self._kept and self._wanted:
            active, message = self._kept.popleft(), self._wanted.popleft()
            if active.data is None:
                message.buffer = bytearray(active.length)
                message.receive = active.recv(message.buffer)
            else:
                message.buffer, message.length = bytearray(active.data), active.length

    def _lend_frame(self, handler: Handler, frame: memoryview, origin: Origin) -> None:
        """Give the handler a copy of a frame, and then overwrite the copy, as a real transport reuses its buffer."""
        self.frames.append(bytes(frame))
        lent = bytearray(self.damage(self.frames[-1]))
        handler(memoryview(lent), origin)
        _overwrite(lent)


def _overwrite(buffer: bytearray) -> None:
    buffer[:] = b"\xee" * len(buffer)


def _contents(size: int, seed: int = 0) -> list[bytes]:
    """Give data that compresses, and data that does not. Both differ for each seed."""
    noise = Random(seed).randbytes(size)
    return [(noise[:7] * size)[:size], noise]


def _ends(ranges: Sequence[tuple[int, int]], max_size: int) -> list[int]:
    """List the two first and the two last sizes of each range, as far as `max_size`."""
    within = [(first, min(last, max_size)) for first, last in ranges]
    return sorted({size for a, b in within for size in (a, a + 1, b - 1, b) if a <= size <= b})


def _check_declarations(case: _Case) -> None:
    """Each header has a handler, and `probe` makes offers that selection can compare and describe."""
    with case.trial("while selecting") as trial:
        for code, header in case.headers.items():
            require(code in trial.receiver._engine.plug_in_handlers, f"install gives {header.name} no handler")
        trial.endpoint.ready().wait()
        trial.endpoint.explain()
        table, name = trial.endpoint._link.tables[case.operation, memoryview], case.protocol.name
        offers = [candidate for candidate in table.candidates if candidate.protocol.name == name]
        case.offered = _ends([(each.first, each.last) for offer in offers for each in offer.cost], case.max_size)
        case.chosen = _ends([(a, b) for a, b, winner in table.ranges() if winner.name == name], case.max_size)
        case.why_not = table.unfit.get(name, "other protocols win" if case.offered else "it offers no such size")


def _check_sizes(case: _Case) -> None:
    """A message of any size that is offered arrives whole, whether or not its receive is waiting."""
    for seed, expected in itertools.product(case.seeds, (True, False)):
        when = "posted first" if expected else "posted last"
        for size in sorted({*case.offered, *case.chosen}):
            # With no other protocol allowed, this one also serves the sizes that it offers and does not win.
            alone = {} if size in case.chosen else {"PROTOS": case.protocol.name}
            with case.trial(f"of {size} bytes, with the receive {when}", seed, **alone) as trial:
                for data in _contents(size):
                    trial.send(data)
                    if not expected:
                        trial.simulation.run()
                    trial.finish()


def _check_order(case: _Case) -> None:
    """Messages are received in the order sent, among those of other protocols, even if the lane runs out of room."""
    if case.operation is Operation.AM_SEND:  # UCP promises no order among active messages.
        return
    sizes = [*case.chosen, 1, max(0, case.chosen[0] - 1), case.chosen[-1] + 1] * 3
    for seed, expected in itertools.product(case.seeds, (True, False)):
        with case.trial(f"in a burst of {len(sizes)} messages", seed) as trial:
            for number, size in enumerate(Random(seed or 0).sample(sizes, len(sizes))):
                trial.send(_contents(size, number)[number % 2])
            if not expected:
                trial.simulation.run()
            trial.finish()


def _check_flow_control(case: _Case) -> None:
    """A sender is held back while its peer has no room, and goes on when the peer takes what it has."""
    size = case.chosen[-1]
    budget = max(1 << 16, 8 * size)
    with case.trial(f"of {size} bytes, many times, to a peer with {budget} bytes", MAX_UNEXPECTED=str(budget)) as trial:
        data = _contents(size)[0]
        for _ in range(3 * budget // (size + ENTRY_SIZE)):
            trial.send(data)
        trial.simulation.run()
        sent = sum(message.send.done for message in trial.messages) * (size + ENTRY_SIZE)
        require(
            sent <= 2 * budget,
            f"sends of {sent} bytes ended before any receive. A protocol that sends data unasked must be `eager`",
        )
        trial.finish()


def _check_crashes(case: _Case) -> None:
    """When a peer dies at any step, every send to it ends, and no wrong data is delivered from it."""
    data = _contents(case.chosen[-1])[1]
    for victim, nth in itertools.product(("sender", "receiver"), range(1, _MOST_CRASHES + 1)):
        with case.trial(f"of {len(data)} bytes, with the {victim} crashed at frame {nth}") as trial:
            simulation = trial.simulation
            trial.endpoint.ready().wait()
            dying = trial.sender if victim == "sender" else trial.receiver
            simulation.before("ANY", functools.partial(simulation.crash, dying), nth=nth)
            trial.send(data)
            trial.receive()
            simulation.run()
            (message,) = trial.messages
            require(message.send.done, f"the send never ended: {message.send.explain()}")
            with contextlib.suppress(UcpError):  # The receive may fail, as long as it says so.
                if (arrived := trial.arrived(message)) is not None:
                    trial.compare(message, arrived)


def _check_damaged_frames(case: _Case) -> None:
    """A peer's bytes are never trusted: a damaged frame raises only `ProtocolError`, and makes no large allocation."""
    for data in _contents(case.chosen[0]) + _contents(case.chosen[-1])[:1]:
        with case.trial(f"of {len(data)} bytes") as trial:
            trial.send(data)
            trial.finish()
        # The calm network repeats itself, so the same frames come again. The first of each kind is damaged.
        for code, frame in {PLUG_IN.parse(frame)[0]: frame for frame in reversed(trial.frames)}.items():
            for how, damaged in _damaged(case.headers[code], frame):
                with case.trial(f"whose {case.headers[code].name} frame {how}") as trial, _allocations_bounded():
                    trial.damage = functools.partial(_replaced, frame, damaged)
                    trial.send(data)
                    trial.receive()
                    trial.simulation.run()


def _replaced(old: bytes, new: bytes, frame: bytes) -> bytes:
    return new if frame == old else frame


def _damaged(header: PlugInHeader, frame: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield frames like this one, each with a description of what is wrong with it."""
    head, rest = frame[: header.size], frame[header.size :]
    yield "ends within its header", head[: max(PLUG_IN.size, header.size - 1)]
    yield "has only its header", head
    yield "lacks its second half", head + rest[: len(rest) // 2]
    yield "has bytes added", frame + bytes(9)
    yield "has noise for data", head + Random(1).randbytes(len(rest))
    fields = header.decode(frame)
    for name, old in fields.items():
        for new in (0, old - 1, old + 1, _CLAIMED) if type(old) is int else ():
            try:
                altered = header.pack(*(fields | {name: new}).values())
            except struct.error:  # The field is too narrow for that value.
                continue
            yield f"has {new} for its {name}", altered + rest


@contextlib.contextmanager
def _allocations_bounded() -> Iterator[None]:
    """Fail if the block ever holds much more memory than there was before it."""
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        yield
        allocated = tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()
    require(allocated < _CLAIMED // 2, f"a worker allocated {allocated} bytes on the peer's word")


_CHECKS: Final = (_check_sizes, _check_order, _check_flow_control, _check_crashes, _check_damaged_frames)
