"""A paused tcp connection holds its peer back, and loses nothing."""

import os
import struct

import pytest

from pyucp.base.status import NO_RESOURCE
from pyucp.config.reading import read_settings
from pyucp.drivers.selector_driver import SelectorDriver
from pyucp.transports.base import AM_ID_COUNT
from pyucp.transports.tcp import TcpTransport
from tests.support import progress_until, run_idle

NUMBER = struct.Struct("<I")


class Side:
    """One tcp interface with a driver of its own. It pauses every origin at its first frame."""

    def __init__(self):
        self.driver = SelectorDriver([], 0)
        self.progress = self.driver.progress
        self.uuid = 0
        self.handlers = [self._on_frame] * AM_ID_COUNT
        self.events = []
        self.origin = None
        transport = TcpTransport(read_settings())
        device = next(device for device in transport.devices() if not device.exposed)
        self.interface = transport.open(device, self.driver, self)

    def _on_frame(self, frame, origin):
        self.events.append(NUMBER.unpack_from(frame)[0])
        if self.origin is None:
            self.origin = origin
            origin.pause()
            origin.pause()

    def place(self, am_id, head, length, origin):
        return None

    def on_origin_lost(self, origin, error):
        self.events.append("lost")

    def on_room(self):
        pass

    def fail(self, error):
        pass

    def explain(self):
        return f"{len(self.events)} events"

    def connect(self, other):
        return self.interface.connect(other.interface.device_address, other.interface.address, self)


@pytest.fixture(params=["by interface", "paired"])
def paused(request):
    """A sender, a receiver that has paused it after frame 0, and the sender's channel."""
    sender, receiver = Side(), Side()
    if request.param == "paired":
        channel, back = sender.interface.create_channel(sender), receiver.interface.create_channel(receiver)
        channel.connect_to(receiver.interface.device_address, back.address)
        back.connect_to(sender.interface.device_address, channel.address)
    else:
        channel = sender.connect(receiver)
    progress_until(lambda: send(channel, 0), sender, receiver)
    progress_until(lambda: receiver.events, sender, receiver)
    yield sender, receiver, channel
    for side in sender, receiver:
        side.interface.close()
        side.driver.close()


def send(channel, number, size=0):
    return channel.am_send(2, NUMBER.pack(number), bytes(size), None) is not NO_RESOURCE


def test_the_sender_is_held_back_and_all_arrives_after_resume(paused):
    sender, receiver, channel = paused
    sent = 1
    while send(channel, sent, 8000):
        sent += 1
    run_idle(sender, receiver)
    assert receiver.events == [0]
    assert receiver.driver.arm()
    receiver.origin.resume()
    receiver.origin.resume()
    progress_until(lambda: len(receiver.events) == sent, sender, receiver)
    assert receiver.events == list(range(sent))


def test_a_peer_that_closes_meanwhile_is_read_to_its_end(paused):
    sender, receiver, channel = paused
    assert send(channel, 1)
    sender.interface.close()
    progress_until(lambda: "lost" in receiver.events, receiver)
    assert receiver.events == [0, 1, "lost"]
    receiver.origin.pause()
    receiver.origin.resume()


def test_a_new_channel_to_the_paused_peer_connects_and_flushes(paused):
    sender, receiver, channel = paused
    sender.origin = "never paused"
    assert send(channel, 1)
    back, flushed = receiver.connect(sender), []
    progress_until(lambda: send(back, 7), sender, receiver)
    progress_until(lambda: back.flush(lambda: flushed.append(True)) is not NO_RESOURCE, sender, receiver)
    progress_until(lambda: flushed, sender, receiver)
    assert (sender.events, receiver.events) == ([7], [0])


@pytest.mark.parametrize("paused", ["by interface"], indirect=True)
def test_a_channel_whose_handshake_a_pause_interrupts_takes_another_socket(paused):
    sender, receiver, _ = paused
    receiver.origin.resume()
    back = receiver.connect(sender)
    receiver.origin.pause()
    progress_until(lambda: back.connected, sender, receiver)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_keep_a_paused_socket(paused):
    sock = paused[1].origin._socket
    if not (child := os.fork()):
        os._exit(sock.fileno() >= 0)
    assert os.waitpid(child, 0)[1] == 0
    assert sock.fileno() >= 0
