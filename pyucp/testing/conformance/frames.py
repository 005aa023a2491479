"""These are the checks of sending and receiving. The docstring of each check is the rule that its failure quotes."""

import functools
import threading
import time
from collections import deque
from typing import Final

from pyucp.base.status import NO_RESOURCE
from pyucp.drivers.selector_driver import SelectorDriver
from pyucp.testing.conformance.rig import Frame, NotApplicable, Rig, Sender, compare, random_bytes, require, split
from pyucp.transports.base import AM_ID_COUNT, MAX_HEADER_SIZE, Capability

_FLOOD_FRAMES: Final = 4096
_FLOOD_BYTES: Final = 16 << 20
_MOST_IDLE_ROUNDS: Final = 50
_TIME_TO_SLEEP: Final = 0.05  # A receiver is given this many seconds to fall asleep.


def numbered(count: int, size: int, am_id: int = 1) -> list[Frame]:
    """Make frames of one size that all differ, since each starts with its number."""
    body = random_bytes(size - 4, am_id)
    return [(am_id, number.to_bytes(4, "little") + body) for number in range(count)]


def flood(sender: Sender) -> list[Frame]:
    """Send, with no progress, until the channel refuses or has taken a great deal. Give the frames that it took."""
    size = min(sender.rig.device.max_bcopy, 8192)
    frames = numbered(min(_FLOOD_FRAMES, _FLOOD_BYTES // size), size)
    for count, (am_id, contents) in enumerate(frames):
        if sender.attempt("am_send", am_id, *split(contents)).status is NO_RESOURCE:
            return frames[:count]
    return frames


def overwrite(buffer: bytearray) -> None:
    """Zero a buffer, so that a transport that reads it too late sends wrong bytes."""
    buffer[:] = bytes(len(buffer))


def ordering(rig: Rig) -> None:
    """A channel delivers each frame once, whole, in order, and to the handler of its id."""
    sender, target = rig.pair()
    limit = min(rig.device.max_bcopy, 20_000)
    frames = [
        (number % AM_ID_COUNT, random_bytes(1 + number**3 % (limit if number % 3 else 40), number))
        for number in range(200)
    ]
    for number, frame in enumerate(frames):
        sender.send(frame, quiet=number % 5 == 0)
    target.expect(frames)
    sender.finish()
    require(len(set(map(id, target.origins))) == 1, "the frames of one channel came with several origins")


def limits(rig: Rig) -> None:
    """Frames as long as max_short, max_bcopy, max_zcopy and max_long arrive whole."""
    sender, target = rig.pair()
    device = rig.device
    frames: list[tuple[int, bytes]] = []
    longest = min(device.max_long, target.interface.frame_limit(target.interface.address) or device.max_long)
    copied = ("am_send", device.max_short), ("am_send", device.max_bcopy)
    lent = ("am_zcopy", device.max_zcopy), ("am_zcopy" if device.max_zcopy else "am_send", longest)
    for method, limit in *copied, *lent:
        for length in (limit - 1, limit) if limit else ():
            for header_size in 0, MAX_HEADER_SIZE:
                frames.append((2, contents := random_bytes(length, len(frames))))
                sender.submit(method, 2, contents[:header_size], memoryview(contents)[header_size:])
    target.expect(frames)
    sender.finish()


def empty_frames(rig: Rig) -> None:
    """A frame may have no header, no payload, or neither."""
    sender, target = rig.pair()
    parts = [(b"", b""), (b"header", b""), (b"", b"payload"), (b"", b""), (b"", b"")]
    for header, payload in parts:
        sender.submit("am_send", 0, header, memoryview(payload))
    target.expect([(0, header + payload) for header, payload in parts])
    sender.finish()


def copied_buffers(rig: Rig) -> None:
    """am_send copies: the payload may change as soon as the call returns."""
    sender, target = rig.pair()
    frames = numbered(40, min(rig.device.max_bcopy, 20_000))
    for am_id, contents in frames:
        buffer = bytearray(contents)
        sender.submit("am_send", am_id, b"", memoryview(buffer))
        overwrite(buffer)
    target.expect(frames)


def borrowed_buffers(rig: Rig) -> None:
    """am_zcopy reads the payload only until it answers OK or calls the completion."""
    if not rig.device.max_zcopy:
        raise NotApplicable("max_zcopy is 0")
    sender, target = rig.pair()
    size = max(8, min(rig.device.max_zcopy, 1 << 16))
    frames = numbered(100, size)
    for am_id, contents in frames:
        buffer = bytearray(contents[4:])
        sender.submit("am_zcopy", am_id, contents[:4], memoryview(buffer), then=functools.partial(overwrite, buffer))
    target.expect(frames)
    sender.finish()


def back_pressure(rig: Rig) -> None:
    """A refused frame is not sent, and every later one is refused until on_room, which may send."""
    sender, target = rig.pair()
    frames = flood(sender)
    if sender.refused:
        for _ in range(2):
            # This empty frame would fit where the large one did not, and must be refused all the same.
            sender.attempt("am_send", 3, b"", b"")
            sender.attempt("flush")
            rig.raise_violations()
            # This may make room. Unless the sender is told of it, the second turn must be refused too.
            target.driver.progress()
            if not sender.refused:
                break
    rest = numbered(len(frames) + 20, min(rig.device.max_bcopy, 8192), am_id=4)
    waiting = deque(rest)

    def send_rest() -> None:
        while waiting and sender.attempt("am_send", 4, *split(waiting[0][1])).status is not NO_RESOURCE:
            waiting.popleft()

    sender.when_room = send_rest
    send_rest()
    rig.wait(lambda: not waiting, "on_room, after NO_RESOURCE")
    target.expect(frames + rest)
    sender.finish()


def sending_from_a_handler(rig: Rig) -> None:
    """A handler may send, and both sides may connect at once."""
    one, other = rig.open(), rig.open()
    asker, answerer = rig.dial(one, other), rig.dial(other, one)
    rig.wait(lambda: asker.channel.connected and answerer.channel.connected, "two channels that cross to connect")
    owed: deque[bytes] = deque()

    def answer(frame: Frame | None = None) -> None:
        if frame is not None and frame[0] == 1:
            owed.append(frame[1])
        while owed and answerer.attempt("am_send", 2, owed[0], b"", quiet=True).status is not NO_RESOURCE:
            owed.popleft()

    other.on_frame = answerer.when_room = answer
    questions = numbered(50, 16)
    for question in questions:
        asker.send(question)
    rig.wait(lambda: sum(am_id == 2 for am_id, _ in one.frames) >= len(questions), "the answers that a handler sent")
    compare([frame for frame in one.frames if frame[0] == 2], [(2, contents) for _, contents in questions])


def several_channels(rig: Rig) -> None:
    """Channels to one interface each keep their own order, and have names of their own."""
    target, one, other = rig.open(), rig.open(), rig.open()
    # The channels are not waited for, so the first sends may find them still connecting.
    senders = [rig.dial(source, target) for source in (one, one, other)]
    streams = [numbered(60, min(rig.device.max_bcopy, 3000), am_id) for am_id in range(len(senders))]
    for frames in zip(*streams, strict=True):
        for sender, frame in zip(senders, frames, strict=True):
            sender.send(frame)
    rig.wait(lambda: len(target.frames) >= sum(map(len, streams)), "the frames of three channels")
    for am_id, stream in enumerate(streams):
        compare([frame for frame in target.frames if frame[0] == am_id], stream)
    names = [sender.channel.name for sender in senders]
    require(len(set(names)) == len(names), f"three channels have the names {names}")
    origins = {am_id: origin for (am_id, _), origin in zip(target.frames, target.origins, strict=True)}
    for am_id, origin in origins.items():
        require(isinstance(origin.name, str) and isinstance(origin.peer, str), "an origin's name and peer are str")
        if len(set(map(id, origins.values()))) == len(senders):
            require(origin.name == names[am_id], f"the origin of channel {names[am_id]!r} is named {origin.name!r}")


def unawaited_frames(rig: Rig) -> None:
    """A frame with no completion is not held back: its sender may never make progress again."""
    sender, target = rig.pair()
    rig.linger()
    frames = numbered(3, 16)
    for frame in frames:
        sender.send(frame, quiet=True)
    target.expect(frames, only=target)


def placement(rig: Rig) -> None:
    """A placed payload lands in its view, or with none is dropped. In its turn, on_landed replaces the handler."""
    sender, target = rig.pair()
    target.places = True
    method, limit = ("am_zcopy", rig.device.max_zcopy) if rig.device.max_zcopy else ("am_send", rig.device.max_bcopy)
    frames = [
        (5, random_bytes(max(limit - number, 1) if number % 3 else min(limit, 9), number)) for number in range(60)
    ]
    for am_id, contents in frames:
        sender.submit(method, am_id, *split(contents))
    target.expect(frames)
    if not target.heads:
        raise NotApplicable("it never asked where to place a payload")
    for head in target.heads:
        require(any(contents.startswith(head) for _, contents in frames), "place was shown bytes that start no frame")

    target.takes_back, target.frames = True, []
    for am_id, contents in frames:
        sender.submit(method, am_id, *split(contents))
    sender.send((6, b"last"))
    rig.wait(lambda: len(target.frames) > len(frames), "the frames around those whose buffer was taken back")
    compare([(am_id, contents[:1]) for am_id, contents in target.frames], [(i, c[:1]) for i, c in [*frames, (6, b"l")]])


def flush(rig: Rig) -> None:
    """A flush ends when the peer has handled all that was sent before, and no sooner."""
    sender, target = rig.pair()
    sender.submit("flush")  # A flush must also end when nothing has been sent.
    sender.finish()
    frames = numbered(30, min(rig.device.max_bcopy, 1000))

    def on_flushed(sent: int) -> None:
        if len(target.frames) < sent:
            rig.violations.append(f"a flush ended when the peer had handled {len(target.frames)} frames of {sent}")

    for sent, frame in enumerate(frames, 1):
        sender.send(frame, quiet=sent % 2 == 0)
        if sent in (1, 2, 15, 30):
            # The second flush has nothing new before it, but must wait as long as the first.
            for _ in range(2):
                sender.submit("flush", then=functools.partial(on_flushed, sent))
    rig.linger(only=sender.node)
    sender.finish()
    target.expect(frames)


def sleeping_and_waking(rig: Rig) -> None:
    """With EVENT_RECV, an idle interface lets its driver sleep, and a frame wakes it."""
    if Capability.EVENT_RECV not in rig.device.capabilities:
        raise NotApplicable("it lacks EVENT_RECV")
    sender, target = rig.pair()
    frames = numbered(2, 16)
    sender.send(frames[0])
    target.expect(frames[:1])
    rig.linger()
    for node in rig.nodes:
        busy = sum(node.driver.progress() > 0 for _ in range(2 * _MOST_IDLE_ROUNDS))
        require(busy <= _MOST_IDLE_ROUNDS, "an idle interface has work in every round, so its driver never sleeps")

    def send() -> None:
        refused = sender.attempt("am_send", *frames[1], b"", quiet=True).status is NO_RESOURCE
        sender.when_room = send if refused else None

    if rig.reaches_only_itself or not isinstance(target.driver, SelectorDriver):
        sender.node.driver.call_at(sender.node.driver.now() + _TIME_TO_SLEEP, send)
        target.expect(frames)
        return

    def send_later() -> None:
        """Send from another thread, since a wait that also ran the sender would be awake when the frame came."""
        time.sleep(_TIME_TO_SLEEP)
        try:
            send()
            rig.wait(lambda: not sender.refused, "on_room, after NO_RESOURCE", only=sender.node)
        except Exception as error:
            rig.violations.append(f"sending to a sleeping interface raised {error!r}")

    thread = threading.Thread(target=send_later, daemon=True)
    thread.start()
    try:
        target.expect(frames, only=target)
    finally:
        thread.join()


CHECKS: Final = (
    empty_frames,
    ordering,
    limits,
    copied_buffers,
    borrowed_buffers,
    back_pressure,
    sending_from_a_handler,
    several_channels,
    unawaited_frames,
    placement,
    flush,
    sleeping_and_waking,
)
