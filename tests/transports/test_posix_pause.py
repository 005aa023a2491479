"""A paused origin leaves the FIFO unread. That loses nothing, costs no CPU, and ends when the writer goes."""

import time

import pytest

from pyucp.base.status import NO_RESOURCE
from pyucp.config.reading import read_settings
from pyucp.drivers.selector_driver import SelectorDriver
from pyucp.testing.conformance.frames import flood, numbered
from pyucp.testing.conformance.rig import Rig
from pyucp.transports.posix import PosixTransport
from tests.support import TIMEOUT
from tests.transports.shared_memory import needs

pytestmark = needs("posix")

STALL = 0.05


@pytest.fixture
def rig():
    transport, siblings = PosixTransport(read_settings({"FIFO_STALL_TIMEOUT": f"{STALL}s"})), []
    rig = Rig(transport, transport.devices()[0], lambda: SelectorDriver(siblings, 0), TIMEOUT)
    yield rig
    rig.close()


def pause_at_first_frame(rig):
    """Gives a sender whose channel is full, its reader, and the frames, of which the reader has handled one."""
    sender, reader = rig.pair()

    def pause(frame):
        reader.on_frame = None
        reader.origins[-1].pause()

    reader.on_frame = pause
    frames = flood(sender)
    reader.expect(frames[:1])
    return sender, reader, frames


def send(sender, frames):
    for am_id, contents in frames:
        assert sender.attempt("am_send", am_id, b"", contents).status is not NO_RESOURCE


def test_both_ends_sleep_through_a_pause_and_resume_delivers_the_rest(rig):
    sender, reader, frames = pause_at_first_frame(rig)
    rig.wait(lambda: not sender.refused, "the room that the first frame has left")
    frames += flood(sender)
    rounds, deadline = reader.driver.round, time.monotonic() + 4 * STALL
    while time.monotonic() < deadline:
        rig.linger()
    assert reader.driver.round - rounds < 100
    assert (len(reader.frames), sender.refused, sender.error, reader.lost) == (1, True, None, [])
    for _ in range(2):
        reader.origins[0].resume()
    reader.expect(frames)
    rig.wait(lambda: not sender.refused, "room")


def test_a_paused_worker_still_sends(rig):
    sender, reader, _ = pause_at_first_frame(rig)
    send(rig.connect(reader, sender.node), numbered(3, 8))
    sender.node.expect(numbered(3, 8))


def test_the_fifo_is_read_again_when_the_last_paused_origin_resumes(rig):
    first, reader = rig.pair()
    frames = numbered(3, 8)
    send(first, frames[:1])
    send(rig.connect(rig.open(), reader), frames[1:2])
    reader.expect(frames[:2])
    for origin in reader.origins:
        origin.pause()
    send(first, frames[2:])
    reader.origins[0].resume()
    rig.linger()
    assert reader.frames == frames[:2]
    reader.origins[1].resume()
    reader.expect(frames)


def test_a_paused_writer_that_closes_is_read_to_its_end_and_ends_the_pause(rig):
    sender, reader, frames = pause_at_first_frame(rig)
    sender.node.close()
    rig.wait(lambda: reader.lost, "the loss")
    assert reader.frames == frames
    reader.lost[0].pause()
    send(rig.connect(rig.open(), reader), numbered(2, 8))
    reader.expect(frames + numbered(2, 8))


def test_the_end_of_another_writer_is_heard_and_gives_the_paused_one_no_room(rig):
    sender, reader, frames = pause_at_first_frame(rig)
    rig.wait(lambda: not sender.refused, "the room that the first frame has left")
    frames += flood(sender)
    other = rig.connect(rig.open(), reader)
    rig.linger()
    other.node.close()
    rig.wait(lambda: reader.lost, "the loss")
    rig.linger()
    assert sender.refused
    reader.origins[0].resume()
    reader.expect(frames)
    rig.wait(lambda: not sender.refused, "room")


def test_pause_and_resume_are_harmless_on_a_closed_interface(rig):
    sender, reader, frames = pause_at_first_frame(rig)
    sender.may_fail = True
    reader.close()
    reader.origins[0].resume()
    reader.origins[0].pause()
    rig.linger()
    assert reader.frames == frames[:1]
