"""What is in flight between a channel and its target. To the target's receiver, it is the origin.

    channel --forward: connect, frames, puts, gets, flushes, hang-up--> target interface
    channel <--back: accept, completions, room, the news of a loss-----

Each track keeps its order. A connection stays on its path until neither end has anything more to hear.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from pyucp.base.errors import ConnectionReset, InvalidParam, ProtocolError, UcpError, Unreachable, interruption
from pyucp.transports.base import MAX_HEADER_SIZE, Channel, Completion, Payload, Placement
from pyucp.transports.simulated.choices import Question
from pyucp.transports.simulated.scheduler import Label, Track
from pyucp.transports.tag_list import TagEntry

if TYPE_CHECKING:
    from pyucp.transports.simulated.channel import SimulatedChannel
    from pyucp.transports.simulated.interface import SimulatedInterface

_LATENCIES: Final = (1, 2, 3, 5, 9, 33)
"""What a trip may take, in multiples of the device's latency."""

_LANDED_FIRST: Final = 4
"""A placed payload lands in two pieces, the first of up to this many quarters, less one."""


class Transfer:
    """One frame, put, get or flush."""

    __slots__ = ("address", "am_id", "awaits_ack", "completion", "header", "key", "payload", "shown", "tag", "view")

    address: int
    key: bytes

    def __init__(self, am_id: int, header: bytes, payload: Payload, completion: Completion | None) -> None:
        self.am_id = am_id
        self.header = header
        self.payload = payload  # the sender's own memory, for as long as it is borrowed
        self.completion = completion
        self.view: memoryview | None = None  # where a get's bytes go
        self.tag: int | None = None  # for the target's device to match
        self.awaits_ack = False
        self.shown = False  # to the network's watcher

    def give_back(self) -> None:
        self.payload = bytes(self.payload)
        self.view = None


class Connection:
    __slots__ = (
        *("back", "channel", "forward", "name", "network", "path", "paused", "peer"),
        *("receiving", "reported", "severed", "source", "target", "twin"),
    )

    def __init__(self, channel: "SimulatedChannel", target: "SimulatedInterface", twin: tuple[bool, int]) -> None:
        source = channel.interface
        self.name = channel.name
        self.peer = source.description
        self.channel = channel
        self.source = source
        self.target = target
        self.twin = twin  # (paired by address, number): the connection the other way with which this one dies
        self.network = source.network
        self.path = source.host.path_to(target.host)
        self.forward = Track(self.network.scheduler, self.name, target.host.driver)
        self.back = Track(self.network.scheduler, f"{self.name} back", source.host.driver)
        self.receiving = target.gone is None  # the target takes frames, and has not been told of a loss
        self.reported = False  # the news of a loss is on its way to the channel
        self.severed = False
        self.paused = False
        self.path.connections[self] = None
        if self.path.cut:
            self.hold(True)

    def hold(self, held: bool) -> None:
        self.forward.hold(held or self.paused)
        self.back.hold(held)

    def pause(self) -> None:
        """Leave the frames on their track. A sender that has gone is not paused, so that its loss can be reported."""
        self.paused = self.receiving and not self.severed and self.channel.owner is not None
        self.hold(self.back.held)

    def resume(self) -> None:
        self.paused = False
        self.hold(self.back.held)

    def holds_up(self, channel: Channel) -> bool:
        """A channel to the same host may be answered on this connection."""
        return any(
            other.channel is channel and other.target.host is self.source.host for other in self.path.connections
        )

    def send(self, size: int, label: Label, function: Callable[[Any], object], argument: Any = None) -> None:
        if not self.severed:
            self.forward.add(self._arrival(self.source, size), label, self._in_turn(function, argument), argument)

    def _in_turn(self, function: Callable[[Any], object], argument: Any) -> Callable[[Any], object]:
        """Only a tagged frame gets ahead of what the target's device has yet to report."""
        tag_list = self.target.tag_list
        if tag_list is None or (isinstance(argument, Transfer) and argument.tag is not None):
            return function
        return partial(tag_list.after_reports, function)

    def answer(self, size: int, label: Label, function: Callable[[Any], object], argument: Any = None) -> None:
        if not self.severed:
            self.back.add(self._arrival(self.target, size), label, function, argument)

    def _arrival(self, sender: "SimulatedInterface", size: int) -> float:
        device, now = sender.device, self.network.scheduler.now
        start = sender.busy_until if sender.busy_until > now else now
        sender.busy_until = sent = start + device.overhead + size / device.bandwidth
        return sent + device.latency * _LATENCIES[self.network.choose(Question.DELAY, len(_LATENCIES))]

    # What arrives at the target

    def on_connect(self, _: None) -> None:
        if self.receiving:
            self.answer(0, "accept", self.channel.on_accepted)

    def on_frame(self, frame: Transfer) -> None:
        if not self.receiving:
            return
        watcher = self.network.watcher
        if watcher is not None and not frame.shown:
            frame.shown = True
            if watcher(frame.am_id, self.source.host, self.target.host, False):
                return self.forward.put_back(frame.am_id, self._in_turn(self.on_frame, frame), frame)
        if frame.tag is None or self.target.tag_list is None:
            self.hand_up(frame)
        else:
            self.target.tag_list.arrive(self, frame)

    def hand_up(self, frame: Transfer) -> None:
        data = memoryview(frame.header + frame.payload)
        try:
            if len(data) > MAX_HEADER_SIZE and frame.tag is None and self._place(frame, data):
                return
            self.target.receiver.handlers[frame.am_id](data, self)
        except BaseException as exception:
            return self._on_exception(exception)
        data.release()  # it was only lent, so a handler that kept it should find out
        self._handled(frame)

    def report_match(self, frame: Transfer, entry: TagEntry, length: int) -> None:
        try:
            entry.on_matched(frame.am_id, frame.header, length, self)
        except BaseException as exception:
            if not isinstance(exception, Exception):  # Ctrl-C, and nothing else would end the entry's receive
                entry.on_matched(frame.am_id, frame.header, length, self)
            return self._on_exception(exception)
        self._handled(frame)

    def _place(self, frame: Transfer, data: memoryview) -> bool:
        """Perhaps land the payload in two steps, so that anything can happen in the middle of a frame."""
        choice = self.network.choose(Question.PLACEMENT, _LANDED_FIRST + 1)
        if not choice:
            return False
        placement = self.target.receiver.place(frame.am_id, data[:MAX_HEADER_SIZE], len(data), self)
        if placement is None:
            return False
        payload = data[placement.header_size :]
        landed = len(payload) * (choice - 1) // _LANDED_FIRST
        if placement.view is not None:
            placement.view[:landed] = payload[:landed]
        self.forward.put_back("the rest of a frame", self._land, (frame, placement, payload, landed))
        return True

    def _land(self, rest: tuple[Transfer, Placement, memoryview, int]) -> None:
        frame, placement, payload, landed = rest
        if not self.receiving:
            return
        if placement.view is not None:
            placement.view[landed : len(payload)] = payload[landed:]
        try:
            placement.on_landed()
        except BaseException as exception:
            return self._on_exception(exception)
        self._handled(frame)

    def _handled(self, frame: Transfer) -> None:
        if frame.awaits_ack:
            self.answer(0, "completion", self.channel.on_completed, frame)
        if self.network.watcher is not None:
            self.network.watcher(frame.am_id, self.source.host, self.target.host, True)

    def on_put(self, put: Transfer) -> None:
        destination = self._find(put, "put", len(put.payload))
        if destination is not None:
            destination[:] = put.payload
            if put.awaits_ack:
                self.answer(0, "completion", self.channel.on_completed, put)

    def on_get(self, get: Transfer) -> None:
        source = None if get.view is None else self._find(get, "get", len(get.view))
        if source is not None:
            get.payload = bytes(source)
            self.answer(len(source), "the answer to a get", self.channel.on_completed, get)

    def _find(self, transfer: Transfer, operation: str, length: int) -> memoryview | None:
        if not self.receiving:
            return None
        mapped = self.target.network.mapped
        regions = mapped if transfer.key in mapped else self.target.regions
        try:
            return regions.find(transfer.key, transfer.address, length, write=operation == "put")
        except InvalidParam as error:
            if self.source.gone is not None:  # the news came by another rail first, and ended the transfer
                kind, reason = self.source.gone
                self._lose_origin(kind(reason))
                return None
            message = f"{self.target.host.name} refused a {operation} from {self.source.host.name}: {error}"
            self._drop(ProtocolError(message), InvalidParam(message, error.status))
            return None

    def on_flush(self, flush: Transfer) -> None:
        if self.receiving:
            self.answer(0, "completion", self.channel.on_completed, flush)

    # Endings

    def hang_up(self, kind: type[ConnectionReset], reason: str) -> None:
        """The sending end has gone. The target hears so after the frames that are still on their way."""
        if self.paused:
            self.resume()
        if self.receiving:
            self.send(0, "hang-up", self._lose_origin, kind(reason))
        self._retire()

    def _lose_origin(self, error: UcpError) -> None:
        if not self.receiving:
            return
        self.stop_receiving()
        if self.source.gone is not None:
            self.path.report_gone(self.source)
        self.target.receiver.on_origin_lost(self, error)

    def stop_receiving(self) -> None:
        self.receiving = False
        self.forward.truncate()
        self._retire()

    def report_target_gone(self) -> None:
        assert self.target.gone is not None
        kind, reason = self.target.gone
        self._report(kind(reason) if self.channel.connected else Unreachable(f"cannot connect: {reason}"))

    def _report(self, error: UcpError) -> None:
        if not self.reported and self.channel.owner is not None:
            self.reported = True
            self.answer(0, "loss", self._lose_channel, error)

    def _lose_channel(self, error: UcpError) -> None:
        owner = self.channel.owner
        self.channel.detach()
        self._retire()
        if owner is not None:
            owner.fail(error)

    def _on_exception(self, exception: BaseException) -> None:
        """A handler has raised it, so the frame is lost."""
        if isinstance(exception, ProtocolError):
            return self._drop(exception)
        self._drop(interruption(exception))
        raise exception

    def _drop(self, error: UcpError, for_sender: UcpError | None = None) -> None:
        """The target will have no more of this sender. Like a socket, the connection dies both ways."""
        reset = f"{self.target.host.name} dropped the connection: {error}"
        self._report(for_sender or ConnectionReset(reset))
        for other in list(self.path.connections):
            if other is not self and other.source is self.target and other.target is self.source and self._pairs(other):
                other.reported = True
                other.back.add(self.network.scheduler.now, "loss", other._lose_channel, error)
                other.hang_up(ConnectionReset, reset)
        self._lose_origin(error)

    def _pairs(self, other: "Connection") -> bool:
        by_address, _ = self.twin
        return other.twin == ((True, self.channel.serial) if by_address else self.twin)

    def sever(self, for_sender: UcpError, for_target: UcpError) -> None:
        """All in flight is lost, and each end finds out for itself, whether or not the path is cut."""
        if self.severed:
            return
        self.severed = self.reported = True
        self.forward.truncate()
        self.back.truncate()
        self.paused = False
        self.hold(False)
        now = self.network.scheduler.now
        if self.receiving:
            self.forward.add(now, "loss", self._in_turn(self._lose_origin, for_target), for_target)
        if self.channel.owner is not None:
            error = for_sender if self.channel.connected else Unreachable(f"cannot connect: {for_sender}")
            self.back.add(now, "loss", self._lose_channel, error)

    def _retire(self) -> None:
        if not self.receiving and self.channel.owner is None:
            self.path.connections.pop(self, None)
