"""`Simulation`: ordinary workers, running the code that ships, on a network that is all in one's hands."""

import itertools
import math
import numbers
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from random import Random
from types import TracebackType
from typing import TYPE_CHECKING, Final, Self

import attrs

from pyucp.base.errors import InvalidParam
from pyucp.config.reading import read_settings, warn_unknown
from pyucp.config.settings import Settings
from pyucp.core.memory import Memory
from pyucp.core.protocols import PROTOCOLS
from pyucp.core.shutdown import CLOSE_TIMEOUT, close_workers
from pyucp.core.worker import Worker
from pyucp.drivers.driver import Callback, Timer
from pyucp.dt.buffers import Buffer
from pyucp.memory.regions import RegionTable
from pyucp.proto.flow.budget import DEFAULT_LIMIT
from pyucp.proto.request import check_timeout
from pyucp.testing.simulator.choices import choices_from
from pyucp.testing.simulator.device_memory import SimulatedMemory
from pyucp.testing.simulator.faults import FaultStruck, Trigger, Triggers, frame_name, frames_named
from pyucp.testing.simulator.recorder import Recorder
from pyucp.testing.simulator.runner import Runner, SimulatedDriver
from pyucp.tracing.trace import Event
from pyucp.transports.base import Transport
from pyucp.transports.loopback import SelfTransport
from pyucp.transports.registry import choose_devices
from pyucp.transports.simulated.choices import Question, Schedule
from pyucp.transports.simulated.devices import SEGMENT_SIZES, TRANSPORT_NAME, SimulatedDevice, checked_devices
from pyucp.transports.simulated.network import Host, Network
from pyucp.transports.simulated.scheduler import Scheduler
from pyucp.transports.simulated.transport import SimulatedTransport

if TYPE_CHECKING:
    from hypothesis.strategies import DataObject

Side = Worker | Iterable[Worker]

_IDENTITIES: Final = 256
_PAGE: Final = 4096
_LONGEST_NAME: Final = 255
_MOST_EXPLAINED: Final = 16
_TRACING: Final = ("TRACE", "TRACE_PAYLOAD")


@attrs.frozen
class SimulationStep:
    """One thing that happened: `what` is a frame's name, such as "RNDV_RTS", or words such as "room"."""

    time: float
    worker: str | None  # to whom; None for the simulation's own timer
    what: str
    events: tuple[Event, ...] = attrs.field(repr=False)


class Simulation:
    """A network, a clock and any number of workers. Equal choices give equal runs.

    The choices come from one of `seed` (0 if none is given), Hypothesis's `data`, or the `schedule` of an
    earlier run; the empty schedule is a calm network. `config` and `devices` are what a worker gets unless it
    is given its own. `unkind` makes every send a rendezvous, and lets nothing complete at once. One wait that
    takes more than `max_steps` raises `Deadlock`.
    """

    def __init__(
        self,
        seed: int | None = None,
        config: Mapping[str, str] | None = None,
        *,
        data: "DataObject | None" = None,
        schedule: Schedule | None = None,
        devices: Sequence[SimulatedDevice] = (SimulatedDevice(),),
        unkind: bool = False,
        keep_events: bool = True,
        max_steps: int = 10_000_000,
    ) -> None:
        self._seed, self._choices = choices_from(seed, data, schedule)
        self._scheduler = Scheduler(self._choices)
        self._network = Network(self._scheduler, unkind=unkind)
        self._runner = Runner(self._scheduler, counted("max_steps", max_steps), self.explain, self._how_to_replay)
        self._triggers = Triggers(self._runner)
        self._settings = self._read_settings(config)
        self._recorder = Recorder(self._find_request, keep_events, self._settings.trace)
        self._config = dict(config or {})
        self._segment_size = SEGMENT_SIZES[self._choices.choose(Question.SEGMENT, len(SEGMENT_SIZES))]
        self._devices = checked_devices(devices, self._segment_size)
        self._regions = RegionTable()
        self._mapped: list[Memory] = []  # Memory that is dropped stays mapped, or the collector would make runs differ.
        self._next_address = 1 << 40
        self._hosts: dict[Worker, Host] = {}
        self._open: dict[str, Worker] = {}
        self._names: set[str] = set()
        self._cuts: dict[tuple[Host, Host], None] = {}

    # What there is

    @property
    def seed(self) -> int | None:
        """None if the choices come from `data` or a `schedule`."""
        return self._seed

    @property
    def schedule(self) -> dict[int, int]:
        """The choices so far that were not calm. `Simulation(schedule=...)` makes them again."""
        return self._choices.schedule

    @property
    def now(self) -> float:
        """Virtual seconds since the start."""
        return self._scheduler.now

    @property
    def events(self) -> list[Event]:
        """The trace of every worker, and the faults, in order. Empty with `keep_events=False`."""
        return self._recorder.events

    @property
    def workers(self) -> list[Worker]:
        """Those that have not closed or crashed."""
        return list(self._open.values())

    @property
    def devices(self) -> tuple[SimulatedDevice, ...]:
        """A worker's devices unless it is given its own, with the segment size that was chosen."""
        return self._devices

    @property
    def changed_buffers(self) -> list[str]:
        """One line for each finished send whose buffer was changed in flight. It needs `keep_events`."""
        return self._recorder.changed_buffers

    def create_worker(
        self,
        *,
        name: str | None = None,
        config: Mapping[str, str] | None = None,
        devices: Sequence[SimulatedDevice] | None = None,
    ) -> Worker:
        """A worker on a host of its own. `config` adds to the simulation's; `devices` replaces them."""
        settings = self._settings if config is None else self._read_settings(self._config, config)
        chosen = choose_devices(settings, [SelfTransport(settings), self._transport(settings, devices)])
        driver = self._create_driver(name)
        worker = Worker(
            name=driver.name,
            settings=settings,
            driver=driver,
            devices=chosen,
            regions=self._regions,
            on_event=self._recorder.on_event if self._recorder.listening else None,
            on_close=lambda worker: self._open.pop(worker.name),
        )
        self._hosts[worker] = self._network.hosts[driver]
        self._open[worker.name] = worker
        return worker

    def mem_map(self, buffer_or_length: Buffer | int, *, access: str = "rw") -> Memory:
        """As `Context.mem_map`, for every worker. The address is invented, so that runs repeat.

        It is registered with those of the simulation's `devices` that can put and get.
        """
        devices = choose_devices(self._settings, [SelfTransport(self._settings), self._transport(self._settings)])
        self._mapped.append(Memory(self._regions, buffer_or_length, access, self._invent_address, devices))
        return self._mapped[-1]

    def device_memory(self, contents_or_length: bytes | int) -> SimulatedMemory:
        """A buffer on a simulated accelerator: these bytes, or so many zeros. Its data moves only by staging."""
        if isinstance(contents_or_length, int) and contents_or_length < 0:
            raise InvalidParam(f"cannot allocate {contents_or_length} bytes")
        contents = bytearray(contents_or_length)
        return SimulatedMemory(self._invent_address(memoryview(contents)), contents)

    # Running

    def run(self, duration: float | None = None) -> int:
        """Run until nothing can move, or for `duration` virtual seconds. Gives the number of steps."""
        if duration is not None:
            check_timeout(duration)
        return self._runner.run(None, duration)

    def step(self) -> SimulationStep | None:
        """Let one thing happen. None if nothing can."""
        before = len(self.events)
        stepped = self._runner.step()
        if stepped is None:
            return None
        driver, label = stepped
        worker = None if driver is None else self._network.hosts[driver].name
        what = label if isinstance(label, str) else frame_name(label)
        return SimulationStep(self.now, worker, what, tuple(self.events[before:]))

    def call_later(self, delay: float, action: Callback) -> Timer:
        """Call `action()` after `delay` virtual seconds, unless the result's `cancel()` is called first."""
        if not isinstance(delay, numbers.Real | float):
            raise TypeError(f"a delay is a number of seconds, not {type(delay).__name__}")
        if not 0 <= delay < math.inf:
            raise InvalidParam(f"a delay is a finite number of seconds from 0 up, not {delay}")
        return self._scheduler.call_at(self.now + delay, partial(self._runner.call, _callable(action)), None)

    def explain(self) -> str:
        """Who waits for what, and the faults that stand."""
        busy = [worker for worker in self.workers if worker.pending_requests() or worker.unexpected_messages()]
        lines = [worker.explain() for worker in busy[:_MOST_EXPLAINED]] or ["no worker has anything pending"]
        if len(busy) > _MOST_EXPLAINED:
            lines.append(f"and {len(busy) - _MOST_EXPLAINED} more workers")
        if self._recorder.crashed:
            lines.append(f"crashed: {_some(sorted(self._recorder.crashed))}")
        if self._cuts:
            lines.append(f"partitioned: {_some([f'{a.name} from {b.name}' for a, b in self._cuts])}")
        return "\n".join(lines)

    # Faults

    def crash(self, worker: Worker) -> None:
        """Kill a worker. Its requests end `Canceled`, and its peers get `ConnectionReset` once the news arrives.

        What it had sent may still arrive, or only the first part; but none does if a trigger is the killer.
        """
        host = self._host(worker)
        if worker.name in self._open:
            self._note("crash", host)
            self._recorder.crashed.add(worker.name)
            self._network.crash(host, lose_all=self._triggers.firing)
            for link in worker._engine.links.values():
                link.report_failure_to(None)  # a dead process hears of no error
            worker._release()

    def partition(self, one: Side, other: Side) -> None:
        """Hold back everything between two workers, or two groups. Nobody is told, and nothing is lost."""
        for a, b in self._pairs(one, other):
            if (a, b) not in self._cuts:
                self._cuts[a, b] = None
                self._note("partition", a, b)
                a.path_to(b).set_cut(True)

    def heal(self, one: Side | None = None, other: Side | None = None) -> None:
        """End the partitions between two workers or groups; given one side, all of its; given none, all."""
        if one is None:
            one, other = other, None
        if one is None:
            pairs = list(self._cuts)
        elif other is None:
            hosts = set(self._side(one))
            pairs = [pair for pair in self._cuts if not hosts.isdisjoint(pair)]
        else:
            pairs = [pair for pair in self._pairs(one, other) if pair in self._cuts]
        for a, b in pairs:
            del self._cuts[a, b]
            self._note("heal", a, b)
            a.path_to(b).set_cut(False)

    def declare_lost(self, one: Side, other: Side) -> None:
        """Both sides give each other up, as when a keepalive times out: every connection between them fails.

        While a partition between them lasts, new endpoints fail too.
        """
        for a, b in self._pairs(one, other):
            self._note("lost", a, b)
            a.path_to(b).give_up()

    def before(
        self,
        frame: str,
        action: Callback,
        *,
        nth: int = 1,
        sender: Worker | None = None,
        receiver: Worker | None = None,
    ) -> Trigger:
        """Call `action()` when the `nth` such frame from now is about to arrive.

        `frame` is a name such as "EAGER_ONLY", "RTS" or "RNDV_DATA", or "FRAGMENT" for any piece of a long
        message, or "ANY".
        """
        return self._arm(frame, action, False, nth, sender, receiver)

    def after(
        self,
        frame: str,
        action: Callback,
        *,
        nth: int = 1,
        sender: Worker | None = None,
        receiver: Worker | None = None,
    ) -> Trigger:
        """As `before`, but once the receiver has handled the frame, and before any answer has arrived."""
        return self._arm(frame, action, True, nth, sender, receiver)

    # The end

    def close(self) -> None:
        """Deliver what can be delivered, and close every worker. What is left over is no error."""
        self._runner.refuse_reentry()
        self._choices.stopped = True
        close_workers(self.workers, CLOSE_TIMEOUT, quiet=True)
        self._regions.clear()
        self._recorder.close()
        self._runner.raise_failure()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if exception is None:
            return self.close()
        note = self._how_to_replay()
        if note not in getattr(exception, "__notes__", ()):
            exception.add_note(note)
        self._abandon()

    def __repr__(self) -> str:
        source = "a schedule" if self._seed is None else f"seed {self._seed}"
        return f"<Simulation of {len(self._open)} workers under {source}, at {self.now:g} s>"

    def _abandon(self) -> None:
        """Release the workers as they are, with no more of the program's code run."""
        self._choices.stopped = self._runner.abandoned = True
        for worker in self.workers:
            worker._release()
        self._regions.clear()
        self._recorder.close()

    def _how_to_replay(self) -> str:
        source = f"schedule={self.schedule}" if self._seed is None else f"seed={self._seed}"
        return f"replay with Simulation({source}) and the same other arguments"

    def _read_settings(self, *layers: Mapping[str, str] | None) -> Settings:
        config = {"ADDRESS_DEBUG_INFO": "y"}  # so that messages call a peer by its name
        config["MAX_UNEXPECTED"] = str(DEFAULT_LIMIT)  # A seed must replay alike whatever memory the machine has.
        # Of the environment only these count, since they change nothing about a run.
        config |= {name: os.environ[f"PYUCP_{name}"] for name in _TRACING if f"PYUCP_{name}" in os.environ}
        for layer in (*layers, {"RNDV_THRESH": "0"} if self._network.unkind else None):
            if layer is not None and not isinstance(layer, Mapping):
                raise TypeError(f"config must be a mapping such as {{'RNDV_THRESH': '64'}}, not {type(layer).__name__}")
            for name, value in (layer or {}).items():
                config.pop(name, None)  # a setting has two spellings, and the one that stands last wins
                config[name] = value
        settings = read_settings(config, isolated=True)
        warn_unknown(settings, "tls", [SelfTransport.name, TRANSPORT_NAME])
        warn_unknown(settings, "protos", [protocol.name for protocol in PROTOCOLS])
        return settings

    def _transport(self, settings: Settings, devices: Sequence[SimulatedDevice] | None = None) -> Transport:
        described = self._devices if devices is None else checked_devices(devices, self._segment_size)
        return SimulatedTransport(settings, self._network, described)

    def _create_driver(self, name: str | None = None) -> SimulatedDriver:
        """A new host, on which `_transport` can be opened."""
        if self._choices.stopped:
            raise InvalidParam("the simulation is closed")
        number = len(self._names)
        if name is None:
            name = next(free for n in itertools.count(number) if (free := f"w{n}") not in self._names)
        elif not isinstance(name, str):
            raise TypeError(f"a worker's name must be a str, not {type(name).__name__}")
        elif not name or name in self._names:
            raise InvalidParam(f"each simulated worker needs a name of its own, and cannot have {name!r}")
        elif len(name.encode()) > _LONGEST_NAME:
            raise InvalidParam(f"a simulated worker's name travels in wireup, so has at most {_LONGEST_NAME} bytes")
        self._names.add(name)
        identity = self._choices.choose(Question.IDENTITY, _IDENTITIES)
        driver = SimulatedDriver(self._runner, name, Random(f"worker {number} {identity}"))
        self._network.add_host(name, driver)
        return driver

    def _invent_address(self, view: memoryview) -> int:
        address = self._next_address
        self._next_address += (len(view) // _PAGE + 2) * _PAGE  # with a gap, so that an overrun meets no other
        return address

    def _find_request(self, worker: str, number: int) -> object:
        trace = self._open[worker]._engine.trace
        return trace and trace.subjects[number]

    def _host(self, worker: Worker) -> Host:
        if not isinstance(worker, Worker):
            raise TypeError(f"expected a Worker, not {type(worker).__name__}")
        if worker not in self._hosts:
            raise InvalidParam(f"{worker.name} is not a worker of this simulation")
        return self._hosts[worker]

    def _side(self, side: Side) -> list[Host]:
        return [self._host(worker) for worker in side] if isinstance(side, Iterable) else [self._host(side)]

    def _pairs(self, one: Side, other: Side) -> list[tuple[Host, Host]]:
        pairs: dict[tuple[Host, Host], None] = {}
        for a, b in itertools.product(self._side(one), self._side(other)):
            if a is b:
                raise InvalidParam(f"{a.name} cannot be on both sides")
            pairs[(a, b) if a.number < b.number else (b, a)] = None
        return list(pairs)

    def _note(self, fault: str, host: Host, peer: Host | None = None) -> None:
        self._recorder.on_event(FaultStruck(self.now, host.name, fault, None if peer is None else peer.name))

    def _arm(
        self, frame: str, action: Callback, handled: bool, nth: int, sender: Worker | None, receiver: Worker | None
    ) -> Trigger:
        source, target = (None if worker is None else self._host(worker) for worker in (sender, receiver))
        trigger = Trigger(frames_named(frame), handled, source, target, counted("nth", nth), _callable(action))
        self._triggers.armed.append(trigger)
        self._network.watcher = self._triggers
        return trigger


def counted(name: str, count: int) -> int:
    if not hasattr(count, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(count).__name__}")
    if count < 1:
        raise InvalidParam(f"{name} must be 1 or more, not {count}")
    return operator.index(count)


def _callable(action: Callback) -> Callback:
    if not callable(action):
        raise TypeError(f"an action must be callable, such as `lambda: sim.crash(a)`, not {type(action).__name__}")
    return action


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_EXPLAINED} more" if len(names) > _MOST_EXPLAINED else ""
    return ", ".join(names[:_MOST_EXPLAINED]) + more
