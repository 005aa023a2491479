"""The conformance suite passes the transports that keep the contract, and names the rule that others break."""

import threading

import pytest

from pyucp import InvalidParam, Status
from pyucp.testing import ConformanceError, SimulatedDevice, Simulation, check_transport
from pyucp.testing.conformance import frames, lifecycle, memory, suite
from pyucp.transports import MAX_HEADER_SIZE
from pyucp.transports.loopback import SelfTransport
from pyucp.transports.simulated.regions import Regions
from pyucp.transports.simulated.tag_list import SimulatedTagList
from pyucp.transports.tcp import TcpTransport
from pyucp.transports.tcp.channel import TcpChannel
from pyucp.transports.tcp.connection import Connection
from pyucp.transports.tcp.writer import FrameWriter
from tests.testing.fifo_transport import SLOTS, FifoChannel, FifoInterface, FifoTransport


def not_passed(report):
    return {name.split(": ")[1] for name, verdict in report.items() if verdict != "passed"}


def check_simulated(seed=0, unkind=False, **description):
    simulation = Simulation(seed, devices=[SimulatedDevice("tested", **description), SimulatedDevice()], unkind=unkind)
    return check_transport(simulation._transport, {"NET_DEVICES": "tested"}, make_driver=simulation._create_driver)


@pytest.mark.parametrize("config", [{}, {"TCP_TX_SEG_SIZE": "256", "TCP_RX_SEG_SIZE": "1m"}], ids=["default", "odd"])
def test_tcp_conforms(config):
    report = check_transport(TcpTransport, {"NET_DEVICES": "lo", **config})
    assert not not_passed(report) & {"lost_peer", "absent_peer", "placement", "borrowed_buffers", "sleeping_and_waking"}


def test_self_conforms():
    report = check_transport(SelfTransport)
    assert report["self/memory: protocol_error"] == "passed"
    assert report["self/memory: lost_peer"] == "not applicable: it has no peers"


def test_a_transport_with_no_connections_conforms():
    assert not not_passed(check_transport(FifoTransport)) & {"lost_peer", "protocol_error", "back_pressure", "farewell"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("connects_to_interface", [True, False])
def test_simulated_devices_conform(seed, connects_to_interface):
    report = check_simulated(
        seed, seed == 2, put=True, get=True, tag_list_size=2, connects_to_interface=connects_to_interface
    )
    assert not_passed(report) <= {"placement", "absent_peer", "mapping"}  # under some seeds it asks for no place


def test_a_plain_simulated_device_conforms():
    assert not_passed(check_simulated(zero_copy=False, segment_size=128)) >= {"put", "get", "borrowed_buffers"}


def test_a_device_that_lets_a_frame_overtake_its_matches_fails(monkeypatch):
    monkeypatch.setattr(SimulatedTagList, "after_reports", lambda _, function, argument: function(argument))
    monkeypatch.setattr(SimulatedTagList, "_delay", property(lambda _: 1.0, lambda *_: None), raising=False)
    simulation = Simulation(schedule={}, devices=[SimulatedDevice(tag_list_size=2)])
    with pytest.raises(ConformanceError, match="tag_order"):
        check_transport(simulation._transport, make_driver=simulation._create_driver)


class Reorders(FifoChannel):
    def write(self, am_id, frame):
        super().write(am_id, frame)
        if len(frame) > 100:
            self.target.fifo.rotate()


class DropsEmptyFrames(FifoChannel):
    def write(self, am_id, frame):
        if frame:
            super().write(am_id, frame)


class CutsTheLongestFrame(FifoChannel):
    def write(self, am_id, frame):
        super().write(am_id, frame[: self.interface.device.max_bcopy - 1])


class DoesNotCopy(FifoChannel):
    def am_send(self, am_id, header, payload, completion):
        if not self.has_room():
            return Status.NO_RESOURCE
        self.target.post(lambda: self.target.deliver(am_id, header + payload))
        return Status.OK


class DeliversInsideTheSend(FifoChannel):
    def write(self, am_id, frame):
        self.target.deliver(am_id, frame)


class CompletesAfterOk(FifoChannel):
    def am_send(self, am_id, header, payload, completion):
        if (status := super().am_send(am_id, header, payload, completion)) is Status.OK and completion:
            self.when_read(completion)
        return status


class AnswersTrue(FifoChannel):
    def am_send(self, *arguments):
        return super().am_send(*arguments) is Status.OK


class NeverSaysRoom(FifoChannel):
    def on_room(self):
        self.refusing = False


class TakesFramesBeforeOnRoom(FifoChannel):
    def has_room(self):
        return super().has_room() or len(self.target.fifo) < SLOTS


class FlushesAtOnce(FifoChannel):
    def flush(self, completion):
        return Status.OK if self.has_room() else Status.NO_RESOURCE


class HoldsFramesForCompany(FifoChannel):
    def write(self, am_id, frame):
        self.interface.driver.call_soon(lambda: FifoChannel.write(self, am_id, frame))


class SaysFarewellOnlyWithRoom(FifoChannel):
    def close(self, farewell=None):
        super().close(None if self.refusing else farewell)


class CallsUpAfterClose(FifoChannel):
    def close(self, farewell=None):
        if farewell is not None:
            self.write(*farewell)


class LetsProtocolErrorEscape(FifoInterface):
    def deliver(self, am_id, frame):
        self.receiver.handlers[am_id](memoryview(frame), self)


class ReadsAddressesUnchecked(FifoInterface):
    def why_unreachable(self, device_address, interface_address):
        return None if self.transport.interfaces[interface_address] else "no"


class Spins(FifoInterface):
    def read(self):  # it leaves the bell ringing
        while self.fifo:
            self.fifo.popleft()()


class PlacesWithoutTheLastByte(FifoInterface):
    def deliver(self, am_id, frame):
        placement = self.receiver.place(am_id, memoryview(frame)[:MAX_HEADER_SIZE], len(frame), self)
        if placement is None:
            return super().deliver(am_id, frame)
        placement.view[:-1] = frame[placement.header_size : -1]
        placement.on_landed()


BROKEN = [
    (Reorders, frames.ordering, "came in the place of frame"),
    (DropsEmptyFrames, frames.empty_frames, "came in the place of frame 0"),
    (CutsTheLongestFrame, frames.limits, "30000 bytes, and came with id 2 and 29999"),
    (DoesNotCopy, frames.copied_buffers, "came with other bytes"),
    (DeliversInsideTheSend, frames.ordering, "a handler was called from inside am_send"),
    (CompletesAfterOk, frames.ordering, "answered OK, and yet its completion was called"),
    (AnswersTrue, frames.ordering, "am_send answered True"),
    (NeverSaysRoom, frames.back_pressure, "in vain for on_room"),
    (TakesFramesBeforeOnRoom, frames.back_pressure, "taken after NO_RESOURCE, before on_room"),
    (FlushesAtOnce, frames.flush, "a flush ended when the peer had handled 0 frames of 1"),
    (HoldsFramesForCompany, frames.unawaited_frames, r"in vain for 3 frames \(0 had come\)"),
    (PlacesWithoutTheLastByte, frames.placement, "came with other bytes"),
    (Spins, frames.sleeping_and_waking, "its driver never sleeps"),
    (SaysFarewellOnlyWithRoom, lifecycle.farewell, r"in vain for 33 frames \(32 had come\)"),
    (CallsUpAfterClose, lifecycle.farewell, "on_room was called after its channel had closed"),
    (LetsProtocolErrorEscape, lifecycle.protocol_error, "it raised ProtocolError"),
    (ReadsAddressesUnchecked, lifecycle.addresses, "it raised KeyError"),
]


@pytest.fixture
def fails(monkeypatch):
    """Narrows the suite to one of its checks, so that a short timeout on a busy machine cannot fail another first."""

    def expect(check, complaint):
        assert check in suite.CHECKS
        monkeypatch.setattr(suite, "CHECKS", (check,))
        return pytest.raises(
            ConformanceError, match=f"(?s)fails the check '{check.__name__}': .*{complaint}.*The rule: "
        )

    return expect


def fifo_with(part):
    role = "channel_class" if issubclass(part, FifoChannel) else "interface_class"
    return type("Broken", (FifoTransport,), {role: part})


@pytest.mark.parametrize(("part", "check", "complaint"), BROKEN, ids=[part.__name__ for part, _, _ in BROKEN])
def test_a_broken_transport_fails_with_its_reason(fails, part, check, complaint):
    with fails(check, complaint):
        check_transport(fifo_with(part), timeout=0.5 if "in vain" in complaint else 10)


def test_the_whole_suite_stops_at_the_first_breach():
    with pytest.raises(ConformanceError, match="fifo/memory fails the check 'flush'"):
        check_transport(fifo_with(FlushesAtOnce))


def test_an_unreported_loss_fails_a_transport_with_connections(fails, monkeypatch):
    monkeypatch.setattr(TcpChannel, "fail", lambda channel, error: None)
    with fails(lifecycle.lost_peer, "in vain for the channel to a closed interface to fail"):
        check_transport(TcpTransport, timeout=1)


def test_dropping_every_origin_for_one_bad_frame_fails(fails, monkeypatch):
    def drop_all(connection, error):
        for each in list(connection.interface._connections):
            each.fail(error)

    monkeypatch.setattr(Connection, "_reject", drop_all)
    with fails(lifecycle.protocol_error, "a channel failed for no reason"):
        check_transport(TcpTransport)


def test_keeping_a_borrowed_buffer_after_close_fails(fails, monkeypatch):
    monkeypatch.setattr(FrameWriter, "disown", lambda writer: writer._completions.clear())
    monkeypatch.setattr(FrameWriter, "_write", lambda writer: None)  # as if the socket had no room
    with fails(lifecycle.close_gives_buffers_back, "a view of a send buffer outlives"):
        check_transport(TcpTransport)


def test_a_region_that_ignores_its_rights_fails(fails, monkeypatch):
    register = Regions.register
    monkeypatch.setattr(Regions, "register", lambda regions, view, writable: register(regions, view, True))
    with fails(memory.protection, "a put to a region that is not writable moved bytes"):
        check_simulated(put=True)


def test_a_call_that_blocks_is_located(fails):
    released = threading.Event()

    class Blocks(FifoChannel):
        def flush(self, completion):
            released.wait(60)
            raise InterruptedError

    try:
        with fails(frames.flush, "a call has not returned in 2 s.*released.wait"):
            check_transport(fifo_with(Blocks), timeout=0.5)
    finally:
        released.set()


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="pass a Transport subclass"):
        check_transport("tcp")
    with pytest.raises(TypeError, match="the factory gave 3"):
        check_transport(lambda settings: 3)
    with pytest.raises(InvalidParam, match="timeout"):
        check_transport(SelfTransport, timeout=0)
