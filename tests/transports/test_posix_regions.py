"""Regions that posix allocates, as a channel reaches them. The owner makes no progress in any of these."""

import mmap
import os

import pytest

import pyucp
from pyucp.transports.posix import atomics, regions, wire
from pyucp.transports.posix.regions import RemoteRegions
from tests.rma.model import ATOMIC_OPS, atomic_result
from tests.support import Child, connected, hear, pattern, say
from tests.transports.shared_memory import needs

pytestmark = needs("posix")

ADDS = 50_000


@pytest.fixture
def channel(make_context):
    return connected(make_context, "posix")[2]._link.am


def allocate(length):
    allocation = regions.allocate(length, in_pid_namespace=False)
    return allocation.view, allocation.region.address, allocation.region.key, allocation.region.deregister


@pytest.mark.parametrize("length", [0, 1, 4095, 4096, 3 << 20])
def test_put_get_and_map_share_the_owners_memory(channel, length):
    view, address, key, _ = allocate(length)
    assert view == bytes(length)
    assert channel.put(pattern(length), address, key, None) is pyucp.Status.OK
    assert view == pattern(length)
    channel.map(address, length, key)[:] = pattern(length, 1)
    half = memoryview(bytearray(length // 2))
    assert channel.get(half, address + length - len(half), key, None) is pyucp.Status.OK
    assert half == pattern(length, 1)[length - len(half) :]


@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize("operation", ATOMIC_OPS)
def test_an_atomic_changes_its_cell_alone(channel, operation, size):
    view, address, key, _ = allocate(3 * size)
    value = 0xF0F0_1234_8765_FF00 % 256**size
    for hits in True, False:
        view[:] = before = b"\xf7" * 3 * size
        old = int.from_bytes(before[:size], "little")
        compare = old if hits else old - 1
        assert channel.atomic(operation, size, value, compare, address + size, key) == old
        new = atomic_result(operation, old, value, compare, size)
        assert view == before[:size] + new.to_bytes(size, "little") + before[:size]


def add(address, key):
    cell = RemoteRegions().resolve(address, 8, bytes.fromhex(key))
    say("ready")
    hear()
    for _ in range(ADDS):
        atomics.apply(cell, "add", 1)


def test_atomics_from_several_processes_lose_nothing():
    view, address, key, _ = allocate(8)
    with Child(add, address, key.hex()) as one, Child(add, address, key.hex()) as other:
        assert one.hear() == other.hear()
        one.say()
        other.say()
        ours = 0
        while one.process.poll() is None or other.process.poll() is None:
            atomics.apply(view, "add", 1)
            ours += 1
    assert view.cast("Q")[0] == 2 * ADDS + ours


def test_an_access_that_the_key_does_not_cover_changes_nothing(channel):
    view, address, key, _ = allocate(64)
    for start in address - 1, address + 57, 0:
        with pytest.raises(pyucp.InvalidParam, match="outside the remote key's region"):
            channel.put(b"trespass", start, key, None)
    with pytest.raises(pyucp.InvalidParam, match="multiple of 8"):
        channel.atomic("add", 8, 1, 0, address + 4, key)
    segment_id = wire.KEY.unpack_from(key)[0]
    for bad in key[:20], wire.KEY.pack(segment_id, address, 1 << 30) + key[wire.KEY.size :]:
        with pytest.raises(pyucp.InvalidParam, match="key"):
            channel.put(b"trespass", address + 64, bad, None)
    assert view == bytes(64)


@pytest.mark.parametrize("used", [False, True])
def test_a_key_ends_with_its_region(channel, used):
    view, address, key, deregister = allocate(8)
    if used:
        channel.put(bytes(8), address, key, None)
    deregister()
    heir = allocate(8)
    with pytest.raises(pyucp.Unreachable, match="unmapped"):
        channel.put(b"too late", address, key, None)
    assert view == heir[0] == bytes(8)


def test_a_key_cannot_name_a_file_that_is_no_segment(channel, tmp_path):
    (tmp_path / "diary").write_bytes(bytes(mmap.PAGESIZE))
    own_id = wire.KEY.unpack_from(allocate(8)[2])[0]
    with (tmp_path / "diary").open("r+b") as file:
        pid_mask = (1 << wire.PID_BITS) - 1
        segment_id = wire.IN_PROC | file.fileno() << wire.PID_BITS | own_id & pid_mask
        with pytest.raises(pyucp.Unreachable):
            channel.put(b"scribble", 0, wire.KEY.pack(segment_id, 0, 8), None)
        assert file.read(8) == bytes(8)


def test_a_peer_cannot_shrink_a_segment_under_its_owner():
    _, _, key, _ = allocate(mmap.PAGESIZE)
    fd = (wire.KEY.unpack_from(key)[0] & wire.NUMBER) >> wire.PID_BITS
    with pytest.raises(PermissionError):
        os.ftruncate(fd, 0)


@pytest.mark.parametrize("length", [1 << 60, 1 << 70])
def test_too_much_memory_is_an_error_at_once(length):
    with pytest.raises(pyucp.NoMemory, match=str(length)):
        allocate(length)
