"""This module stands in for the layers above a transport, and holds it to the rules that apply to every call.

A `Node` plays the receiver of one interface, and a `Sender` the owner of one channel. When the transport breaks a rule
in a call up to either, the violation is noted and not raised, since the transport might swallow an exception. The
check's next wait raises it.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any, Final

import attrs

from pyucp.base.errors import ProtocolError, UcpError
from pyucp.base.status import INPROGRESS, NO_RESOURCE, OK, Status
from pyucp.drivers.driver import Driver
from pyucp.transports.base import (
    AM_ID_COUNT,
    MAX_HEADER_SIZE,
    Capability,
    Channel,
    Device,
    DeviceKind,
    Handler,
    Origin,
    Payload,
    Placement,
    Transport,
)

Frame = tuple[int, bytes]  # A frame is its id and its contents.

# The suite watches for this many seconds for something that must not happen.
_LINGER: Final = 0.03


class ConformanceError(AssertionError):
    """A transport or a protocol broke its contract. The message names the device, the check and the rule."""


class NotApplicable(Exception):
    """The device does not claim what a check is about."""


def require(condition: object, complaint: str) -> None:
    """Fail the check with this complaint unless the condition holds."""
    if not condition:
        raise ConformanceError(complaint)


def random_bytes(length: int, salt: int = 0) -> bytes:
    """Make bytes with no pattern, which are the same for the same arguments."""
    return Random(f"{length} {salt}").randbytes(length)


@attrs.frozen
class _Goal:
    """This presents a condition as the goal of a driver's wait."""

    condition: Callable[[], object]
    what: str

    @property
    def done(self) -> bool:
        return bool(self.condition())

    def explain(self) -> str:
        return self.what


class _Calls(threading.local):
    """This holds the name of the call to the transport that each thread is in, if it is in one."""

    current: str | None = None


class Rig:
    """A rig holds the interfaces of one check, each with a driver of its own, and the violations seen so far."""

    def __init__(self, transport: Transport, device: Device, make_driver: Callable[[], Driver], timeout: float) -> None:
        self.transport = transport
        self.device = device
        self.timeout = timeout
        # The watchdog in `suite` takes a call to have blocked if no wait has begun or ended for a long time.
        self.last_wait = time.monotonic()
        self.violations: list[str] = []
        self.nodes: list[Node] = []
        self.drivers: list[Driver] = []
        self._make_driver = make_driver
        self._calls = _Calls()

    @property
    def reaches_only_itself(self) -> bool:
        return self.device.kind is DeviceKind.SELF

    @property
    def is_one_sided(self) -> bool:
        """Say whether the device only puts or gets, as cma does, beside a transport that carries the frames."""
        capabilities = self.device.capabilities
        return Capability.AM_BCOPY not in capabilities and bool(
            capabilities & (Capability.PUT_ZCOPY | Capability.GET_ZCOPY)
        )

    def open(self) -> Node:
        """Open another interface. A device that reaches only itself gets the same one each time."""
        if not (self.nodes and self.reaches_only_itself):
            driver = self._make_driver()
            driver.on_exception = lambda error: self.violations.append(f"deferred work raised {error!r}")
            self.drivers.append(driver)
            self.nodes.append(Node(self, driver))
        return self.nodes[-1]

    def dial(self, source: Node, target: Node) -> Sender:
        """Make a channel from one node to another, in whichever way the device connects. It may still be connecting."""
        sender = Sender(source)
        if Capability.CONNECT_TO_IFACE in self.device.capabilities:
            with self.calling("connect"):
                sender.channel = source.interface.connect(*target.addresses, sender)
        else:
            twin = Sender(target)
            # The target's half of the pair may fail when the check closes or breaks the source's half.
            twin.may_fail = True
            for side in sender, twin:
                side.create_channel()
            sender.connect_to(twin)
            twin.connect_to(sender)
        return sender

    def connect(self, source: Node, target: Node) -> Sender:
        """Make a channel, and wait until it is connected."""
        sender = self.dial(source, target)
        self.wait(lambda: sender.channel.connected, "the channel to connect")
        return sender

    def pair(self) -> tuple[Sender, Node]:
        """Open two nodes and connect them. Give the first one's channel, and the second node."""
        source, target = self.open(), self.open()
        return self.connect(source, target), target

    @contextlib.contextmanager
    def calling(self, name: str) -> Iterator[None]:
        """Mark a call down to the transport, during which the transport must not call up."""
        outer, self._calls.current = self._calls.current, name
        try:
            yield
        finally:
            self._calls.current = outer

    def note_call_up(self, name: str, node: Node) -> None:
        """Check that the transport may call up now: not from inside a call to it, and not after a close."""
        if self._calls.current is not None:
            self.violations.append(f"{name} was called from inside {self._calls.current}; call up only from the driver")
        if node.closed:
            self.violations.append(f"{name} was called after its interface was closed")

    def wait(self, condition: Callable[[], object], what: str, only: Node | None = None) -> None:
        """Run every driver, or `only` one, until the condition holds."""
        clock = (self.drivers[0] if only is None else only.driver).now
        started = clock()
        self._run(lambda: self.violations or condition(), what, self.timeout, only)
        self.raise_violations()
        require(condition(), f"waited {self.timeout:g} s in vain for {what}")
        # A driver looks once more when its time runs out, and so finds what should have woken it.
        require(
            clock() - started < self.timeout, f"nothing woke the driver in {self.timeout:g} s of waiting for {what}"
        )

    def linger(self, only: Node | None = None) -> None:
        """Run the drivers for a short while, so that a thing that must not happen has the time to show."""
        self._run(lambda: self.violations, "nothing", _LINGER, only)
        self.raise_violations()

    def _run(self, condition: Callable[[], object], what: str, timeout: float, only: Node | None) -> None:
        """Run the drivers until the condition holds or time is up, and show the watchdog that the check is alive."""
        self.last_wait = time.monotonic()
        first, *others = self.drivers if only is None else [only.driver]
        # A simulated driver raises `TimeoutError` when nothing more can happen.
        with contextlib.suppress(TimeoutError):
            first.run_until(_Goal(condition, what), timeout, others)
        self.last_wait = time.monotonic()

    def raise_violations(self) -> None:
        if self.violations:
            raise ConformanceError(self.violations[0])

    def close(self) -> None:
        """Close every interface and then every driver, even if some of them raise."""
        with contextlib.ExitStack() as stack:
            for driver in self.drivers:
                stack.callback(driver.close)
            for node in self.nodes:
                stack.callback(node.close)


class Node:
    """A node is one open interface, and the receiver to which that interface hands its frames."""

    uuid = 0  # A transport asks its receiver for the worker's uuid, and a node has no worker.

    def __init__(self, rig: Rig, driver: Driver) -> None:
        self.rig = rig
        self.driver = driver
        self.closed = False
        self.frames: list[Frame] = []
        # Each entry is the origin of the frame at the same index in `frames`.
        self.origins: list[Origin] = []
        self.lost: list[Origin] = []
        self.on_frame: Callable[[Frame], object] | None = None
        # The handlers answer a frame that has these contents with `ProtocolError`.
        self.rejects: bytes | None = None
        self.rejected: list[Origin] = []
        # With `places`, the node names a buffer for each payload that `place` is asked about. With `takes_back` too, it
        # names none, as when a receive has been given up, and the transport must drop the payload.
        self.places = False
        self.takes_back = False
        # These are the starts of frames that `place` has been shown.
        self.heads: list[bytes] = []
        self.handlers: Sequence[Handler] = [functools.partial(self._handle, am_id) for am_id in range(AM_ID_COUNT)]
        with rig.calling("open"):
            self.interface = rig.transport.open(rig.device, driver, self)

    @property
    def addresses(self) -> tuple[bytes, bytes]:
        return self.interface.device_address, self.interface.address

    def expect(self, frames: Sequence[Frame], only: Node | None = None) -> None:
        """Wait for these frames, and fail unless they are exactly what has come, in order."""

        def complete_or_wrong() -> bool:
            count = len(self.frames)
            return count >= len(frames) or (count > 0 and self.frames[-1] != frames[count - 1])

        try:
            self.rig.wait(complete_or_wrong, f"{len(frames)} frames", only)
        except ConformanceError as error:
            raise ConformanceError(f"{error} ({len(self.frames)} had come)") from None
        compare(self.frames, frames)

    def place(self, am_id: int, head: memoryview, length: int, origin: Origin) -> Placement | None:
        """Tell the transport where a frame's payload is to land, or give None to have the frame delivered whole."""
        self.rig.note_call_up("place", self)
        if not min(length, MAX_HEADER_SIZE) <= len(head) <= length:
            self.rig.violations.append(f"place was shown {len(head)} bytes of {length}; the least is MAX_HEADER_SIZE")
        if not self.places or length < MAX_HEADER_SIZE:
            return None
        self.heads.append(bytes(head))
        # The header's size is made to vary with the frame's length, so that the transport cannot assume one.
        header = bytes(head[: 1 + length % MAX_HEADER_SIZE])
        buffer = bytearray(length - len(header))

        def on_landed() -> None:
            self._handle(am_id, memoryview(header + buffer), origin)

        return Placement(len(header), None if self.takes_back else memoryview(buffer), on_landed)

    def on_origin_lost(self, origin: Origin, error: UcpError) -> None:
        """Record that a connection was lost, which may be reported only once."""
        self.rig.note_call_up("on_origin_lost", self)
        if not isinstance(error, UcpError):
            self.rig.violations.append(f"on_origin_lost was given {error!r}, which is no UcpError")
        if self.has_lost(origin):
            self.rig.violations.append("on_origin_lost was called twice for one origin")
        self.lost.append(origin)

    def has_lost(self, origin: Origin) -> bool:
        return any(origin is other for other in self.lost)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            with self.rig.calling("Interface.close"):
                self.interface.close()

    def _handle(self, am_id: int, frame: memoryview, origin: Origin) -> None:
        """Record a frame that the transport has delivered. This is the handler for every id."""
        self.rig.note_call_up("a handler", self)
        if not isinstance(frame, memoryview):
            self.rig.violations.append(f"a handler was given a {type(frame).__name__}, not a memoryview")
        if self.has_lost(origin):
            self.rig.violations.append("a frame came from an origin that had been reported lost")
        if (contents := bytes(frame)) == self.rejects:
            self.rejected.append(origin)
            raise ProtocolError("the conformance suite rejects this frame on purpose")
        self.frames.append((am_id, contents))
        self.origins.append(origin)
        if self.on_frame is not None:
            self.on_frame((am_id, contents))


def compare(received: Sequence[Frame], sent: Sequence[Frame]) -> None:
    """Fail unless the two lists of frames are equal, and say how the first wrong frame differs."""
    for index, (got, wanted) in enumerate(zip(received, sent, strict=False)):
        if got == wanted:
            continue
        if got in sent:
            raise ConformanceError(f"frame {sent.index(got)} came in the place of frame {index}")
        if (got[0], len(got[1])) == (wanted[0], len(wanted[1])):
            raise ConformanceError(f"frame {index} came with other bytes than were sent")
        raise ConformanceError(
            f"frame {index} was sent with id {wanted[0]} and {len(wanted[1])} bytes,"
            f" and came with id {got[0]} and {len(got[1])}"
        )
    require(len(received) == len(sent), f"{len(sent)} frames were sent, and {len(received)} came")


@attrs.define(eq=False)
class Call:
    """A call is one send, flush, put or get. `status` is what it answered, and `then` is called when it has ended."""

    name: str
    then: Callable[[], object] | None
    status: Status | None = None
    ended: bool = False

    def end(self) -> None:
        self.ended = True
        if self.then is not None:
            self.then()


class Sender:
    """A sender is one channel, and the owner to which that channel reports room and failure."""

    channel: Channel

    def __init__(self, node: Node) -> None:
        self.node = node
        self.rig = node.rig
        # This is true from an answer of NO_RESOURCE until the next call of `on_room`. `rooms` counts those calls.
        self.refused = False
        self.rooms = 0
        self.when_room: Callable[[], object] | None = None
        # A check sets this when it gives the channel a reason to fail. Any other failure is a violation.
        self.may_fail = False
        self.error: UcpError | None = None
        self.closed = False
        # These calls answered INPROGRESS, and their completions have yet to be called.
        self.unfinished: set[Call] = set()

    def create_channel(self) -> None:
        with self.rig.calling("create_channel"):
            self.channel = self.node.interface.create_channel(self)

    def connect_to(self, other: Sender) -> None:
        with self.rig.calling("connect_to"):
            self.channel.connect_to(other.node.interface.device_address, other.channel.address)

    def attempt(
        self, name: str, *arguments: Any, then: Callable[[], object] | None = None, quiet: bool = False
    ) -> Call:
        """Call the channel's method `name` once, and check its answer.

        The method is given a completion as its last argument, or None if `quiet`. `then` is called when the call has
        ended, whether at once or through the completion.
        """
        call = Call(name, then)
        with self.rig.calling(name):
            completion = None if quiet else functools.partial(self._complete, call)
            call.status = status = getattr(self.channel, name)(*arguments, completion)
        if not any(status is allowed for allowed in (OK, INPROGRESS, NO_RESOURCE)):
            self.rig.violations.append(
                f"{name} answered {status!r}; a send answers Status.OK, INPROGRESS or NO_RESOURCE"
            )
        elif status is NO_RESOURCE:
            self.refused = True
        elif self.refused:
            self.rig.violations.append(f"{name} was taken after NO_RESOURCE, before on_room had been called")
        elif status is OK:
            call.end()
        elif not quiet:
            self.unfinished.add(call)
        return call

    def submit(self, name: str, *arguments: Any, then: Callable[[], object] | None = None, quiet: bool = False) -> Call:
        """Call as `attempt` does, and again after each wait for room, until the call is taken or the channel fails."""
        deadline = time.monotonic() + self.rig.timeout
        while (call := self.attempt(name, *arguments, then=then, quiet=quiet)).status is NO_RESOURCE:
            self.rig.wait(lambda: not self.refused or self.error, "on_room, after NO_RESOURCE")
            if self.error is not None:
                break
            require(time.monotonic() < deadline, f"on_room keeps being called, and {name} keeps being refused")
        self.rig.raise_violations()
        return call

    def send(self, frame: Frame, *, quiet: bool = False) -> Call:
        return self.submit("am_send", frame[0], *split(frame[1]), quiet=quiet)

    def finish(self) -> None:
        """Wait until every call that answered INPROGRESS has completed."""
        self.rig.wait(lambda: not self.unfinished, "the completions of the calls that answered INPROGRESS")

    def close(self, farewell: Frame | None = None) -> None:
        self.closed = True
        with self.rig.calling("Channel.close"):
            self.channel.close(farewell)

    def on_room(self) -> None:
        """Note that sends may be tried again, and run the check's `when_room` if it has one."""
        self._note_call_up("on_room")
        self.refused = False
        self.rooms += 1
        if self.when_room is not None:
            self.when_room()

    def fail(self, error: UcpError) -> None:
        """Record the channel's failure, which is a violation unless the check has set `may_fail`."""
        self._note_call_up("fail")
        if not isinstance(error, UcpError):
            self.rig.violations.append(f"fail was given {error!r}, which is no UcpError")
        if not self.may_fail:
            self.rig.violations.append(f"a channel failed for no reason that the check gave it: {error}")
        self.error = error

    def _complete(self, call: Call) -> None:
        """End a call. A completion must be called once, and only for a call that answered INPROGRESS."""
        self._note_call_up(f"the completion of {call.name}")
        if call in self.unfinished:
            self.unfinished.remove(call)
            call.end()
        elif call.status is INPROGRESS:
            self.rig.violations.append(f"the completion of {call.name} was called twice")
        elif call.status is not None:
            self.rig.violations.append(f"{call.name} answered {call.status.name}, and yet its completion was called")

    def _note_call_up(self, name: str) -> None:
        """Check that the channel may call its owner now, which it may not once it has closed or failed."""
        self.rig.note_call_up(name, self.node)
        if self.closed or self.error is not None:
            self.rig.violations.append(
                f"{name} was called after its channel had {'closed' if self.closed else 'failed'}"
            )


def split(contents: bytes) -> tuple[bytes, Payload]:
    """Cut a frame's contents into a header and a payload, at a place that its first byte decides.

    Either part may be empty, and the payload is sometimes bytes and sometimes a view, so that a transport meets every
    form.
    """
    size = contents[0] % (MAX_HEADER_SIZE + 1) if contents else 0
    return contents[:size], memoryview(contents)[size:] if size % 2 else contents[size:]
