"""Put, get and atomics against real libucp, with each side as the target."""

import itertools

import pytest

import pyucp
from tests.am.routes import needs_posix
from tests.interop.peers import FRAGMENTED, LARGEST, LOST, TIMEOUT, Pair, noise
from tests.interop.routes import SWEEP, every_route, wired
from tests.rma.model import ATOMIC_OPS, atomic_result

ATOMICS = list(itertools.product(ATOMIC_OPS, [4, 8], [True, False], [True, False]))  # op, size, fetch, cswap hits
OPERAND = 0xF0F0_1234_8765_FF00


@pytest.fixture
def tls():
    """pyucp's transports, and libucp's."""
    return "tcp", "tcp"


@pytest.fixture
def context(start_peer, tls):
    """It closes before the libucp peers do."""
    with pyucp.Context({"TLS": tls[0]}) as context:
        yield context


@pytest.fixture
def pair(context, start_peer, tls):
    return Pair(context.create_worker(), start_peer(TLS=tls[1]))


def their_key(pair, theirs, memory):
    pair.wait(theirs.flush())  # libucp 1.22 crashes on RMA over a client or server endpoint that is not yet connected
    return theirs.unpack_rkey(memory.pack_rkey())


def check_our_puts_and_gets(ours, memory, sizes):
    rkey = ours.unpack_rkey(memory.pack_rkey())
    for size in sizes:
        memory.write(b"\xee" * (size + 2))
        ours.put(noise(size), memory.address + 1, rkey)
        ours.flush().wait(TIMEOUT)
        assert memory.read(0, size + 2) == b"\xee" + noise(size) + b"\xee"
        memory.write(noise(size, 1), 2)
        ours.get(buffer := bytearray(size), memory.address + 2, rkey).wait(TIMEOUT)
        assert buffer == noise(size, 1)


def check_their_puts_and_gets(pair, theirs, memory, sizes):
    rkey = their_key(pair, theirs, memory)
    for size in sizes:
        memory.view[: size + 2] = b"\xee" * (size + 2)
        theirs.put(noise(size), memory.address + 1, rkey)
        pair.wait(theirs.flush())
        assert bytes(memory.view[: size + 2]) == b"\xee" + noise(size) + b"\xee"
        memory.view[2 : size + 2] = noise(size, 1)
        assert pair.wait(theirs.get(size, memory.address + 2, rkey)).data == noise(size, 1)


def atomic_cases():
    """For each atomic: its arguments, the memory before and after, and its result."""
    for op, size, fetch, hits in ATOMICS:
        if hits or op == "cswap":
            before, value = noise(3 * size, len(op)), OPERAND % 256**size
            old = int.from_bytes(before[size:-size], "little")
            compare = old ^ (not hits) if op == "cswap" else None
            new = atomic_result(op, old, value, compare, size).to_bytes(size, "little")
            options = {"size": size, "compare": compare, "fetch": fetch}
            yield op, value, options, before, before[:size] + new + before[-size:], old if fetch else None


def check_our_atomics(ours, memory):
    rkey = ours.unpack_rkey(memory.pack_rkey())
    for op, value, options, before, after, result in atomic_cases():
        memory.write(before)
        atomic = ours.atomic(op, value, memory.address + options["size"], rkey, **options)
        assert pyucp.wait_all([atomic, ours.flush()], TIMEOUT)[0] == result
        assert memory.read(0, len(after)) == after


def check_their_atomics(pair, theirs, memory, mapped=False):
    rkey = their_key(pair, theirs, memory)
    for op, value, options, before, after, result in atomic_cases():
        if mapped and options["fetch"] and op in ("and", "or", "xor") and pair.peer.install.release < (1, 22):
            continue  # 1.13 takes the wrong operand for these in shared memory, its own too
        memory.view[: len(before)] = before
        assert pair.wait(theirs.atomic(op, value, memory.address + options["size"], rkey, **options)).value == result
        pair.wait(pair.peer.flush())
        assert memory.view[: len(after)] == after


@every_route
def test_rules_58_59_and_62_we_put_get_and_update_the_memory_of_libucp(pair, route):
    ours, theirs = wired(pair, route)
    memory = pair.peer.mem_map(LARGEST + 2)
    check_our_puts_and_gets(ours, memory, SWEEP)
    check_our_atomics(ours, memory)
    assert (pair.errors, theirs.errors) == ([], [])


@every_route
def test_rules_58_59_and_62_libucp_puts_gets_and_updates_our_memory(context, pair, route):
    _, theirs = wired(pair, route)
    memory = context.mem_map(LARGEST + 2)
    check_their_puts_and_gets(pair, theirs, memory, SWEEP)
    check_their_atomics(pair, theirs, memory)
    assert (pair.errors, theirs.errors) == ([], [])


def test_a_target_needs_no_endpoint_of_its_own(context, pair):
    check_our_puts_and_gets(pair.connect_ours(), pair.peer.mem_map(FRAGMENTED + 2, allocate=True), [FRAGMENTED])
    other = Pair(context.create_worker(), pair.peer)
    check_their_puts_and_gets(other, other.connect_theirs(), context.mem_map(bytearray(FRAGMENTED + 2)), [FRAGMENTED])


def test_rule_66_our_fence_keeps_a_put_from_overtaking_a_get(pair):
    ours, memory, buffer = pair.connect_ours(), pair.peer.mem_map(LARGEST), bytearray(LARGEST)
    memory.write(noise(LARGEST))
    rkey = ours.unpack_rkey(memory.pack_rkey())
    ours.get(buffer, memory.address, rkey)
    pair.worker.fence()
    ours.put(b"newer", memory.address + LARGEST - 5, rkey)
    pair.worker.flush().wait(TIMEOUT)
    assert (buffer == noise(LARGEST), memory.read(LARGEST - 5)) == (True, b"newer")


@pytest.mark.parametrize("kind", ["put", "get"])
def test_rule_61_libucp_cannot_reach_past_our_region(context, pair, kind):
    _, theirs = wired(pair, "server", "peer")
    whole = bytearray(noise(64))
    memory = context.mem_map(memoryview(whole)[:32])
    rkey = their_key(pair, theirs, memory)
    trespass = theirs.put(bytes(33), memory.address, rkey) if kind == "put" else theirs.get(33, memory.address, rkey)
    assert pair.until(lambda: theirs.errors)[0] in LOST
    assert (whole, [error.status for error in pair.errors]) == (noise(64), [pyucp.Status.OUT_OF_RANGE])
    if kind == "get":
        assert pair.wait(trespass, check=False).status < 0


@needs_posix
@pytest.mark.parametrize("tls", [("posix,cma", "posix,cma")])
def test_rules_60_and_67_we_reach_what_libucp_has_allocated_while_it_is_idle(pair):
    ours, memory = pair.connect_ours(), pair.peer.mem_map(LARGEST + 2, allocate=True)
    with pair.peer.held():
        check_our_puts_and_gets(ours, memory, SWEEP)
        check_our_atomics(ours, memory)
        ours.unpack_rkey(memory.pack_rkey()).view(memory.address + 9, 5)[:] = b"hello"
    assert memory.read(9, 5) == b"hello"


@needs_posix
@pytest.mark.parametrize("tls", [("posix,cma", "posix,cma")])
def test_rule_60_libucp_reaches_what_we_have_allocated_while_we_are_idle(context, pair):
    theirs, memory = pair.connect_theirs(), context.mem_map(LARGEST + 2)
    pair.wait(theirs.flush())
    idle = Pair(context.create_worker(), pair.peer)  # so that its waits progress another worker than the target
    check_their_puts_and_gets(idle, theirs, memory, SWEEP)
    check_their_atomics(idle, theirs, memory, mapped=True)


@needs_posix
@pytest.mark.parametrize(
    ("tls", "allocate"),
    [
        (("posix", "posix"), False),
        (("posix,cma", "posix,cma"), False),
        (("posix,cma,tcp", "tcp"), True),
        (("tcp", "posix,sysv,cma,tcp"), True),
        (("posix,cma,tcp", "all"), True),
    ],
    ids=str,
)
def test_keys_serve_each_way_whatever_memory_and_transports_each_side_has(context, pair, tls, allocate):
    ours, theirs = wired(pair, "address")
    size, sizes = FRAGMENTED + 2, [1, 100, FRAGMENTED]
    their_memory, our_memory = (
        pair.peer.mem_map(size, allocate=allocate),
        context.mem_map(size if allocate else bytearray(size)),
    )
    check_our_puts_and_gets(ours, their_memory, sizes)
    check_our_atomics(ours, their_memory)
    check_their_puts_and_gets(pair, theirs, our_memory, sizes)
    check_their_atomics(pair, theirs, our_memory, mapped=tls[1] == "all")


@every_route
def test_libucp_may_put_by_the_put_of_tcp_which_is_held_to_mapped_memory_too(start_peer, route):
    peer = start_peer()
    with pyucp.Context({"TLS": "tcp", "TCP_PUT_ENABLE": "y"}) as context:
        whole = bytearray(noise(FRAGMENTED + 3))
        early = context.mem_map(memoryview(whole)[:-1])
        pair = Pair(context.create_worker(), peer)
        ours, theirs = wired(pair, route, "peer")
        for memory in early, context.mem_map(FRAGMENTED + 2):
            check_their_puts_and_gets(pair, theirs, memory, [1, 9000, FRAGMENTED])
        check_our_puts_and_gets(ours, peer.mem_map(FRAGMENTED + 2), [1, FRAGMENTED])
        before = bytes(whole)
        theirs.put(b"xy", early.address + early.length - 1, their_key(pair, theirs, early))
        assert pair.until(lambda: theirs.errors)[0] in LOST
        assert whole == before
