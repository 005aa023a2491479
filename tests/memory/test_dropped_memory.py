"""Memory that is never unmapped is given back once the program can no longer reach it, and no sooner."""

import array
import ctypes
import gc
import mmap
import weakref
from pathlib import Path

import numpy as np
import pytest

import pyucp
from tests.limits.steps import assert_linear, count_steps
from tests.support import TIMEOUT, descriptors


class Ends:
    def __init__(self, context):
        self.context = context
        self.owner, self.peer = context.create_worker(), context.create_worker()
        self.endpoint = self.peer.connect(self.owner.address)
        self.endpoint.flush().wait(TIMEOUT)

    def key_to(self, memory):
        return memory.address, self.endpoint.unpack_rkey(memory.pack_rkey())

    def put(self, key):
        self.endpoint.put(b"!", *key).wait(TIMEOUT)
        self.endpoint.flush().wait(TIMEOUT)


@pytest.fixture(params=["tcp", "posix,tcp"])
def ends(request, make_context):
    return Ends(make_context(TLS=request.param))


def test_dropped_memory_gives_back_its_descriptors(ends):
    gc.collect()
    before = descriptors()
    for _ in range(50):
        ends.context.mem_map(4096).view[0] = 1
    assert descriptors() == before


def test_memory_that_is_unmapped_and_kept_holds_no_descriptor(ends):
    gc.collect()
    before = descriptors()
    memory = ends.context.mem_map(4096)
    memory.unmap()
    assert descriptors() == before


@pytest.mark.parametrize("keep", [lambda view: view[:8], lambda view: np.frombuffer(view, np.uint8)[:8]])
def test_a_view_keeps_allocated_memory_open_to_peers_and_its_end_closes_it(ends, keep):
    memory = ends.context.mem_map(4096)
    key, kept = ends.key_to(memory), keep(memory.view)
    del memory
    gc.collect()
    ends.put(key)
    assert bytes(kept[:1]) == b"!"
    del kept
    with pytest.raises(pyucp.UcpError):
        ends.put(key)


def same(buffer):
    return buffer


@pytest.mark.parametrize(
    ("make", "to_map", "to_keep"),
    [
        (lambda: bytearray(8), same, same),
        (lambda: bytearray(8), same, memoryview),
        (lambda: memoryview(bytearray(8)), same, lambda view: view[:4]),
        (lambda: array.array("B", bytes(8)), same, same),
        (lambda: np.zeros(8, np.uint8), same, same),
        (lambda: np.zeros(8, np.uint8), lambda whole: whole[:4], lambda whole: whole[:2]),
        (lambda: np.zeros(2, "M8[s]"), same, lambda whole: whole.view(np.uint8)),
        (lambda: mmap.mmap(-1, 8), same, same),
        (lambda: mmap.mmap(-1, 8), np.frombuffer, memoryview),
        (lambda: (ctypes.c_char * 8)(), same, same),
        (lambda: bytearray(8), (ctypes.c_char * 8).from_buffer, same),
    ],
)
def test_a_buffer_stays_mapped_while_the_program_holds_it_in_any_form(ends, make, to_map, to_keep):
    buffer = make()
    key, kept = ends.key_to(ends.context.mem_map(to_map(buffer))), to_keep(buffer)
    del buffer
    gc.collect()
    ends.context.mem_map(8)
    ends.put(key)
    assert bytes(kept[:1]) == b"!"


def test_a_view_from_the_memory_keeps_a_buffer_mapped(ends):
    memory = ends.context.mem_map(bytearray(8))
    key, view = ends.key_to(memory), memory.view
    del memory
    ends.context.mem_map(8)
    ends.put(key)
    assert view[:1] == b"!"


@pytest.mark.parametrize("make", [lambda: np.zeros(8), lambda: array.array("B", bytes(8))])
def test_a_buffer_is_freed_once_it_and_its_memory_are_both_dropped(ends, make):
    buffer = make()
    memory, freed = ends.context.mem_map(buffer), weakref.ref(buffer)
    del buffer, memory
    assert freed() is None


def test_buffers_that_outlive_their_memory_do_not_pile_up(ends):
    held = [np.zeros(8) for _ in range(20)]
    for buffer in held:
        ends.context.mem_map(buffer)
    references = []
    for _ in range(200):
        buffer = np.zeros(8)
        ends.context.mem_map(buffer[2:])
        references.append(weakref.ref(buffer))
    assert sum(reference() is not None for reference in references) <= len(held)


def test_mapping_missing_and_unmapping_many_regions_is_linear(make_context):
    def cost(count):
        context, whole = make_context(TLS="self"), memoryview(bytearray(16 * count))
        endpoint = (worker := context.create_worker()).connect(worker.address)
        endpoint.ready().wait(TIMEOUT)

        def work():
            memories = [context.mem_map(whole[16 * index :][:8]) for index in range(count)]
            rkey = endpoint.unpack_rkey(memories[0].pack_rkey())
            for memory in memories:
                assert len(rkey.view(memory.address, 8)) == 8
                with pytest.raises(pyucp.InvalidParam, match="no mapped region"):
                    rkey.view(memory.address + 9, 1)
            for memory in reversed(memories):
                memory.unmap()

        return count_steps(work)

    assert_linear(cost)


def test_a_dropped_remote_key_gives_back_its_mapping_and_leaves_views_and_other_keys_good(make_context):
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:pyucp")

    ends = Ends(make_context(TLS="posix"))
    memories = [ends.context.mem_map(4096) for _ in range(20)]
    gc.collect()
    before = descriptors(), mappings()
    for memory in memories:
        ends.put(ends.key_to(memory))
    assert (descriptors(), mappings()) == before

    (address, dropped), kept = ends.key_to(memories[0]), ends.key_to(memories[0])
    view = dropped.view(address, 1)
    del dropped
    view[0] = 0
    ends.put(kept)
    assert view == b"!"


def mapped_file(path):
    path.write_bytes(bytes(8))
    return np.memmap(path)


KINDS = {
    "array": lambda path: np.zeros(8, np.uint8),
    "mmap": lambda path: mmap.mmap(-1, 8),
    "ctypes": lambda path: (ctypes.c_char * 8)(),
    "part of ctypes": lambda path: (ctypes.c_char * 8 * 2)()[1],
    "ctypes over mmap": lambda path: (ctypes.c_char * 8).from_buffer(mmap.mmap(-1, 8)),
    "memmap": mapped_file,
    "part of memmap": lambda path: mapped_file(path)[1:],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_buffer_with_several_dropped_mappings_is_open_until_it_is_dropped_and_then_collected(ends, kind, tmp_path):
    with ends.context.mem_map(bytearray(1)) as first:
        ends.put(ends.key_to(first))  # The first frames over shared memory open descriptors of their own.
    gc.collect()
    before, buffer = descriptors(), KINDS[kind](tmp_path / "file")
    keys = [ends.key_to(ends.context.mem_map(each)) for each in (buffer, np.frombuffer(buffer, "u1")[1:], buffer)]
    gc.collect()
    for key in keys:
        ends.put(key)
    assert bytes(buffer)[:2] == b"!!"
    freed = weakref.ref(buffer)
    del buffer
    gc.collect()
    assert (freed(), descriptors()) == (None, before)


def test_mapping_one_buffer_again_and_again_makes_no_more_regions_and_every_key_stays_good(ends):
    buffer, keys = bytearray(8), []
    for _ in range(20):
        memory = ends.context.mem_map(buffer)
        keys.append(ends.key_to(memory))
    assert len(ends.context._regions._regions) == 2
    del memory
    with ends.context.mem_map(buffer) as last:
        pass
    with pytest.raises(pyucp.InvalidParam, match="unmapped"):
        last.pack_rkey()
    for key in keys:
        ends.put(key)
    del buffer
    gc.collect()
    assert not ends.context._regions._regions


def test_dropping_many_mappings_of_one_buffer_is_linear(make_context):
    def cost(count):
        context, whole = make_context(TLS="self"), np.zeros(count)
        return count_steps(lambda: [context.mem_map(whole[index:][:1]).length for index in range(count)])

    assert_linear(cost)


STALE_ACCESSES = {
    "put": lambda endpoint, key: endpoint.put(b"stale", *key),
    "long put": lambda endpoint, key: endpoint.put(b"!" * 2**20, *key),
    "get": lambda endpoint, key: endpoint.get(bytearray(8), *key),
    "atomic": lambda endpoint, key: endpoint.atomic("add", 1, *key, fetch=False),
    "cswap": lambda endpoint, key: endpoint.atomic("cswap", 1, *key, compare=0),
}


@pytest.mark.parametrize("access", STALE_ACCESSES)
@pytest.mark.parametrize("own_worker", [False, True])
def test_the_key_of_an_unmapped_region_does_not_open_a_later_one_at_its_address(ends, access, own_worker):
    buffer = np.zeros(2**20, np.uint8)
    endpoint = ends.owner.connect(ends.owner.address) if own_worker else ends.endpoint
    with ends.context.mem_map(buffer) as earlier:
        key = earlier.address, endpoint.unpack_rkey(earlier.pack_rkey())
    with ends.context.mem_map(buffer), pytest.raises(pyucp.UcpError):
        pyucp.wait_all([STALE_ACCESSES[access](endpoint, key), endpoint.flush()], TIMEOUT)
    assert not buffer.any()
