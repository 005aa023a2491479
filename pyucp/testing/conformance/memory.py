"""These are the checks of put, get and mapping. The docstring of each check is the rule that its failure quotes."""

import functools
from typing import Final

from pyucp.base.errors import InvalidParam, UcpError, Unsupported
from pyucp.testing.conformance.frames import overwrite
from pyucp.testing.conformance.rig import ConformanceError, NotApplicable, Rig, random_bytes, require
from pyucp.transports.base import Capability, MemoryAccess

_SIZE: Final = 4096
_MARGIN: Final = 64  # This many bytes on each side of a region show an access that goes outside it.
_RANGES: Final = ((0, _SIZE), (0, 1), (_SIZE - 1, 1), (100, 0), (7, 1001))  # Each is an offset and a length.


def put(rig: Rig) -> None:
    """A put borrows its payload until it ends, and has written exactly its range once a flush ends."""
    if Capability.PUT_ZCOPY not in rig.device.capabilities:
        raise NotApplicable("it lacks PUT_ZCOPY")
    sender, target = rig.pair()
    memory = bytearray(random_bytes(_SIZE + 2 * _MARGIN))
    expected = bytearray(memory)
    region = target.interface.register(memoryview(memory)[_MARGIN:-_MARGIN], writable=True)
    for offset, length in _RANGES:
        buffer = bytearray(random_bytes(length, offset))
        expected[_MARGIN + offset : _MARGIN + offset + length] = buffer
        then = functools.partial(overwrite, buffer)
        sender.submit("put", memoryview(buffer), region.address + offset, region.key, then=then)
        flushed = sender.submit("flush")
        rig.wait(functools.partial(getattr, flushed, "ended"), "the flush after a put")
        require(memory == expected, f"after a put of {length} bytes at offset {offset} and a flush, memory is wrong")
    sender.finish()
    region.deregister()


def get(rig: Rig) -> None:
    """A get has filled its view when it ends, also from a region that is not writable."""
    if Capability.GET_ZCOPY not in rig.device.capabilities:
        raise NotApplicable("it lacks GET_ZCOPY")
    sender, target = rig.pair()
    memory = random_bytes(_SIZE)
    region = target.interface.register(memoryview(bytearray(memory)), writable=False)

    def on_end(buffer: bytearray, offset: int) -> None:
        if buffer != memory[offset : offset + len(buffer)]:
            rig.violations.append(f"a get of {len(buffer)} bytes at offset {offset} ended with the wrong bytes")

    for offset, length in _RANGES:
        buffer = bytearray(length)
        then = functools.partial(on_end, buffer, offset)
        sender.submit("get", memoryview(buffer), region.address + offset, region.key, then=then)
    sender.finish()
    region.deregister()


def protection(rig: Rig) -> None:
    """A range or right that the region lacks changes nothing, and raises a UcpError or fails the channel."""
    capabilities = {"put": Capability.PUT_ZCOPY, "get": Capability.GET_ZCOPY}
    methods = [method for method, capability in capabilities.items() if capability in rig.device.capabilities]
    if not methods:
        raise NotApplicable("it has neither put nor get")
    for method in methods:
        _try_forbidden_access(rig, method, "before the start", offset=-1)
        _try_forbidden_access(rig, method, "past the end", offset=_SIZE - 7)
        _try_forbidden_access(rig, method, "after deregister", live=False)
    if "put" in methods:
        _try_forbidden_access(rig, "put", "to a region that is not writable", writable=False)


def _try_forbidden_access(
    rig: Rig, method: str, how: str, *, offset: int = 0, live: bool = True, writable: bool = True
) -> None:
    """Make a put or a get that the region does not allow, and require that it fails and moves no bytes."""
    sender, target = rig.pair()
    sender.may_fail = True
    before = random_bytes(_SIZE + 2 * _MARGIN)
    memory, buffer = bytearray(before), bytearray(b"trespass")
    try:
        region = target.interface.register(memoryview(memory)[_MARGIN:-_MARGIN], writable=writable)
    except Unsupported:
        if writable or Capability.GET_ZCOPY in rig.device.capabilities:
            raise
        return  # A device with no get has no use for a region that cannot be written, and may refuse one.
    if not live:
        region.deregister()
    try:
        sender.submit(method, memoryview(buffer), region.address + offset, region.key)
    except UcpError as error:
        require(not isinstance(error, Unsupported), f"a {method} {how} raised Unsupported, which asks for a fallback")
        sender.error = error
    # A put to a region that has been deregistered may be dropped without an error, since it may merely be late, as for
    # a receive that has failed. The end of a flush shows that it has been dropped.
    flush = sender.submit("flush") if method == "put" and not live and sender.error is None else None
    rig.wait(
        lambda: sender.error or memory != before or buffer != b"trespass" or (flush and flush.ended),
        f"a {method} {how} to fail its channel",
    )
    require(memory == before and buffer == b"trespass", f"a {method} {how} moved bytes")
    if live:
        region.deregister()


def mapping(rig: Rig) -> None:
    """map gives exactly that range of the peer's own memory, and raises InvalidParam for one outside the region."""
    if MemoryAccess.MAPS not in rig.device.memory:
        raise NotApplicable("it lacks MemoryAccess.MAPS")
    sender, target = rig.pair()
    if MemoryAccess.ALLOCATES in rig.device.memory:
        allocation = rig.transport.allocate(_SIZE)
        memory, region = allocation.view, allocation.region
        require(memory == bytes(_SIZE), f"allocate({_SIZE}) did not give that many zeros")
    else:
        region = target.interface.register(memory := memoryview(bytearray(_SIZE)), writable=True)
    for offset, length in _RANGES:
        view = sender.channel.map(region.address + offset, length, region.key)
        memory[:] = random_bytes(_SIZE, offset)
        require(
            view == memory[offset : offset + length], f"{length} bytes mapped at offset {offset} are not the peer's"
        )
    for offset in -1, _SIZE - 7:
        try:
            sender.channel.map(region.address + offset, 8, region.key)
        except InvalidParam:
            continue
        raise ConformanceError(f"8 bytes were mapped at offset {offset} of a region of {_SIZE}")
    region.deregister()


CHECKS: Final = (put, get, protection, mapping)
