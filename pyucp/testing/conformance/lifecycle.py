"""These are the checks of addresses, connecting, closing and failing.

The docstring of each check is the rule that its failure quotes.

A transport with no connections, such as a FIFO in shared memory, gives all the frames of an interface one origin. Such
a transport cannot know who has gone, so it need report no loss. For a bad frame it drops the frame, and not the sender.
"""

import gc
from typing import Final

from pyucp.base.errors import ProtocolError, Unsupported
from pyucp.base.status import NO_RESOURCE
from pyucp.testing.conformance.frames import flood, numbered, overwrite
from pyucp.testing.conformance.rig import ConformanceError, Node, NotApplicable, Rig, Sender, random_bytes, require
from pyucp.transports.base import MAX_HEADER_SIZE, Capability, Interface

_FAREWELL: Final = (7, b"farewell")
_LONGEST_ADDRESS: Final = 255  # A worker address has one byte for the length of each part.


def description(rig: Rig) -> None:
    """A device states its transport, active messages, and limits and costs that selection can use."""
    device = rig.device
    require(device.transport == rig.transport.name, f"device.transport is not its Transport's name: {device.transport}")
    if not rig.is_one_sided:
        require(Capability.ACTIVE_MESSAGES in device.capabilities, "device.capabilities lacks ACTIVE_MESSAGES")
        require(device.max_bcopy > MAX_HEADER_SIZE, f"device.max_bcopy is {device.max_bcopy}: no room after a header")
    require(0 <= device.max_short <= device.max_bcopy, "device.max_short must be from 0 to max_bcopy")
    require(not device.max_zcopy or device.max_zcopy > MAX_HEADER_SIZE, "device.max_zcopy has no room after a header")
    require(device.bandwidth > 0, f"device.bandwidth is {device.bandwidth}")
    for field in "overhead", "zcopy_overhead", "latency", "unexpected_copies":
        require(getattr(device, field) >= 0, f"device.{field} is {getattr(device, field)}")
    interface = rig.open().interface
    require(isinstance(interface, Interface), f"open gave {interface!r}, which is no Interface")
    require(interface.device == device, "interface.device is not the device that was opened")


def addresses(rig: Rig) -> None:
    """Addresses are short bytes that tell interfaces apart. why_unreachable answers for any bytes, and never raises."""
    one, other = rig.open(), rig.open()
    for part in other.addresses:
        require(isinstance(part, bytes) and len(part) <= _LONGEST_ADDRESS, f"{part!r} is not up to 255 bytes")
    # Two interfaces may have the same addresses if those lead to a whole process, as a one-sided device's may, or if
    # the device connects channel to channel, so that the channels have the addresses.
    alike = one is other or rig.is_one_sided
    alike |= Capability.CONNECT_TO_IFACE not in rig.device.capabilities
    require(alike or one.addresses != other.addresses, "two interfaces have the same addresses")
    ask = one.interface.why_unreachable
    require(ask(*other.addresses) is None, f"its own kind is unreachable: {ask(*other.addresses)}")
    device, address = other.addresses
    junk = [random_bytes(length) for length in (0, 1, 2, 7, 16, _LONGEST_ADDRESS)]
    for pair in [*((bad, address) for bad in [*junk, device[:-1]]), *((device, bad) for bad in [*junk, address[:-1]])]:
        reason = ask(*pair)  # Nothing is ever sent to these made-up addresses.
        require(reason is None or (isinstance(reason, str) and reason), f"why_unreachable{pair} gave {reason!r}")
    require(not address or ask(device, b"") is not None, "an empty interface address is said to be reachable")


def connecting(rig: Rig) -> None:
    """A channel that is not connected at once calls on_room when it is."""
    sender = rig.dial(rig.open(), rig.open())
    if not sender.channel.connected:
        rig.wait(lambda: sender.rooms, "on_room, which says that the channel has connected")
        require(sender.channel.connected, "on_room was called, and channel.connected is still False")


def channel_to_channel(rig: Rig) -> None:
    """A created channel refuses sends until connect_to has paired it, and a malformed address is a ProtocolError."""
    one, other = Sender(rig.open()), Sender(rig.open())
    try:
        one.create_channel()
    except Unsupported:
        require(Capability.CONNECT_TO_IFACE in rig.device.capabilities, "it can neither connect nor create_channel")
        raise NotApplicable("it connects only to interfaces") from None
    other.create_channel()
    for side in one, other:
        require(not side.channel.connected, "a channel is connected before connect_to")
        require(side.attempt("am_send", 1, b"early", b"").status is NO_RESOURCE, "a send was taken before connect_to")
    for malformed in b"", other.channel.address[:-1]:
        try:
            one.channel.connect_to(other.node.interface.device_address, malformed)
        except ProtocolError:
            continue
        raise ConformanceError(f"connect_to took the malformed address {malformed!r}")
    one.connect_to(other)
    other.connect_to(one)
    for side in one, other:
        side.attempt("am_send", 1, b"before on_room", b"")
    for sender, receiver in (one, other.node), (other, one.node):
        receiver.frames.clear()
        for frame in (frames := numbered(10, 32)):
            sender.send(frame)
        receiver.expect(frames)


def farewell(rig: Rig) -> None:
    """The frames that a channel has taken go out after close, then its farewell, room or not. It calls up no more."""
    source, target = rig.open(), rig.open()
    for full in False, True:
        sender = rig.connect(source, target)
        target.frames.clear()
        frames = flood(sender) if full else []
        sender.close(_FAREWELL)
        target.expect([*frames, _FAREWELL])
    rig.linger()
    target.expect([*frames, _FAREWELL])


def close_gives_buffers_back(rig: Rig) -> None:
    """After close, a channel holds no view of a borrowed buffer, and what still goes out is what the buffer held."""
    sender, target = rig.pair()
    method, limit = ("am_zcopy", rig.device.max_zcopy) if rig.device.max_zcopy else ("am_send", rig.device.max_bcopy)
    frames, buffers = [], []
    for am_id, contents in numbered(20, min(limit, 1 << 16)):
        buffers.append(bytearray(contents))
        if sender.attempt(method, am_id, b"", memoryview(buffers[-1])).status is NO_RESOURCE:
            break
        frames.append((am_id, contents))
    sender.close()
    for buffer in buffers:
        overwrite(buffer)
    if not all(map(_can_resize, buffers)):
        gc.collect()
        require(all(map(_can_resize, buffers)), "a view of a send buffer outlives Channel.close")
    target.expect(frames)
    rig.linger()


def _can_resize(buffer: bytearray) -> bool:
    """Say whether no view of the buffer is left, since Python refuses to resize a buffer that has one."""
    try:
        buffer.clear()
    except BufferError:
        return False
    return True


def closing_while_connecting(rig: Rig) -> None:
    """A channel may be closed at once. It calls up no more, and the next one to that peer works."""
    source, target = rig.open(), rig.open()
    rig.dial(source, target).close()
    rig.linger()
    rig.connect(source, target).send((1, b"second"))
    target.expect([(1, b"second")])


def closing_an_interface(rig: Rig) -> None:
    """Nothing is called up after an interface has closed, though frames were on their way in and out."""
    one, other = rig.open(), rig.open()
    senders = rig.connect(one, other), rig.connect(other, one)
    for sender in senders:
        sender.may_fail = True
        for am_id, contents in numbered(5, 32):
            sender.attempt("am_send", am_id, contents, b"")
        sender.attempt("flush")
    one.close()
    rig.linger()


def _two_senders(rig: Rig) -> tuple[Node, Sender, Sender]:
    """Make a target that has had one frame from each of two interfaces, and give it with the senders in that order."""
    target = rig.open()
    senders = rig.connect(rig.open(), target), rig.connect(rig.open(), target)
    for count, sender in enumerate(senders, 1):
        sender.send((0, b"hello"))
        target.expect([(0, b"hello")] * count)
    return target, *senders


def _has_connections(target: Node) -> bool:
    """Say whether the transport gave the frames of `_two_senders` different origins."""
    return target.origins[0] is not target.origins[1]


def lost_peer(rig: Rig) -> None:
    """A lost peer is reported once to each channel's owner and once for each origin, and harms nobody else."""
    if rig.reaches_only_itself:
        raise NotApplicable("it has no peers")
    target, doomed, survivor = _two_senders(rig)
    back = rig.connect(target, doomed.node)
    back.may_fail = True
    doomed.node.close()
    back.attempt("am_send", 1, b"anyone there?", b"")  # Some transports notice a lost peer only when they send.
    if _has_connections(target):
        rig.wait(lambda: back.error, "the channel to a closed interface to fail")
        rig.wait(lambda: target.has_lost(target.origins[0]), "on_origin_lost, for a peer that has closed")
    rig.linger()
    if back.error is not None:
        back.close(_FAREWELL)  # A link closes its channels after a failure too.
    survivor.send((2, b"still here"))
    target.expect([(0, b"hello"), (0, b"hello"), (2, b"still here")])


def absent_peer(rig: Rig) -> None:
    """Connecting to an interface that has closed does not raise: the failure goes to the owner, later."""
    if rig.reaches_only_itself or Capability.CONNECT_TO_IFACE not in rig.device.capabilities:
        raise NotApplicable("it connects to no other interface")
    target, gone, _ = _two_senders(rig)
    source = rig.open()
    addresses = gone.node.addresses
    gone.node.close()
    if source.interface.why_unreachable(*addresses) is not None:
        return
    sender = Sender(source)
    sender.may_fail = True
    with rig.calling("connect"):
        sender.channel = source.interface.connect(*addresses, sender)
    sender.attempt("am_send", 1, b"anyone there?", b"")
    if _has_connections(target):
        rig.wait(lambda: sender.error, "the channel to a closed interface to fail")
    rig.linger()


def protocol_error(rig: Rig) -> None:
    """A handler's ProtocolError drops that origin and no other, and does not escape from progress."""
    target, offender, bystander = _two_senders(rig)
    offender.may_fail = True
    target.rejects = b"malformed"
    offender.send((1, target.rejects))
    offender.attempt("am_send", 1, b"behind it", b"")
    rig.wait(lambda: target.rejected, "a frame")
    if _has_connections(target):
        rig.wait(lambda: target.has_lost(target.origins[0]), "on_origin_lost, for an origin that broke the protocol")
        require((1, b"behind it") not in target.frames, "a frame was delivered after one that raised ProtocolError")
        rig.wait(lambda: offender.error, "the channel of the dropped origin to fail")
    bystander.send((2, b"innocent"))
    rig.wait(lambda: (2, b"innocent") in target.frames, "a frame from another sender, after a ProtocolError")
    rig.linger()
    require(len(target.rejected) == 1, "the frame that raised ProtocolError was delivered again")


FIRST_CHECKS: Final = (description, addresses, connecting, channel_to_channel)
LAST_CHECKS: Final = (
    farewell,
    close_gives_buffers_back,
    closing_while_connecting,
    closing_an_interface,
    lost_peer,
    absent_peer,
    protocol_error,
)
