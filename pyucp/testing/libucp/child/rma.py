"""These are the commands for mapped memory, remote keys, put, get and atomics."""

import ctypes
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from . import abi
from .worker import Buffer, Call, Refused, Reply, Worker, choose, command

MAP_ALLOCATE = 2
ATOMIC_OPS = {"add": 0, "swap": 1, "cswap": 2, "and": 3, "or": 4, "xor": 5}


class Region(NamedTuple):
    """A region is memory that has been mapped with `ucp_mem_map`."""

    handle: c_void_p
    address: int
    length: int
    owner: Buffer | None  # This keeps the memory alive, and is None if libucp allocated it.

    def locate(self, offset: int, length: int) -> int:
        """Give the address of a range, and refuse one that is not inside the region."""
        if not 0 <= offset <= offset + length <= self.length:
            raise Refused(f"{length} bytes at offset {offset} are outside a region of {self.length}")
        return self.address + offset


@command
def mem_map(worker: Worker, call: Call, length: int, allocate: bool) -> Reply:
    """Map and zero a region, and reply with its address."""
    owner = None if allocate else Buffer(length)
    params = abi.MemMapParams(address=owner and owner.address, length=length, flags=MAP_ALLOCATE * allocate)
    handle, attr = c_void_p(), abi.MemAttr(address=None)
    worker.check("ucp_mem_map", worker.context, byref(params), byref(handle))
    worker.check("ucp_mem_query", handle, byref(attr))
    address = owner.address if owner else attr.address or 0
    ctypes.memset(address, 0, length)
    worker.regions[call.key] = Region(handle, address, length, owner)
    return {"address": address}, b""


@command
def mem_unmap(worker: Worker, _: Call, memory: int) -> None:
    region = worker.regions.take(memory)
    worker.check("ucp_mem_unmap", worker.context, region.handle)


@command
def mem_read(worker: Worker, _: Call, memory: int, offset: int, length: int) -> Reply:
    return {}, ctypes.string_at(worker.regions[memory].locate(offset, length), length)


@command
def mem_write(worker: Worker, call: Call, memory: int, offset: int) -> None:
    length = len(call.payload)
    ctypes.memmove(worker.regions[memory].locate(offset, length), abi.address_of(call.payload), length)


@command
def rkey_pack(worker: Worker, _: Call, memory: int) -> Reply:
    buffer, length = c_void_p(), c_size_t()
    worker.check("ucp_rkey_pack", worker.context, worker.regions[memory].handle, byref(buffer), byref(length))
    packed = ctypes.string_at(buffer, length.value)
    worker.ucp.ucp_rkey_buffer_release(buffer)
    return {}, packed


@command
def rkey_unpack(worker: Worker, call: Call, endpoint: int) -> None:
    rkey = c_void_p()
    worker.check("ucp_ep_rkey_unpack", worker.endpoints[endpoint], abi.address_of(call.payload), byref(rkey))
    worker.rkeys[call.key] = rkey


@command
def put(worker: Worker, call: Call, endpoint: int, address: int, rkey: int) -> None:
    buffer = Buffer(len(call.payload), call.payload)
    arguments = worker.endpoints[endpoint], buffer.address, buffer.count, address, worker.rkeys[rkey]
    worker.submit(call.key, "ucp_put_nbx", *arguments, keep=buffer)


@command
def get(worker: Worker, call: Call, endpoint: int, length: int, address: int, rkey: int) -> None:
    buffer = Buffer(length)
    arguments = worker.endpoints[endpoint], buffer.address, buffer.count, address, worker.rkeys[rkey]
    worker.submit(call.key, "ucp_get_nbx", *arguments, outcome=buffer.received)


@command
def atomic(
    worker: Worker,
    call: Call,
    endpoint: int,
    op: str,
    value: int,
    address: int,
    rkey: int,
    size: int,
    compare: int | None,
    fetch: bool,
) -> None:
    """Start an atomic operation, whose event carries the old value if `fetch` is set."""
    opcode = choose("op", op, ATOMIC_OPS)
    word = c_uint32 if choose("size", size, {4: 32, 8: 64}) == 32 else c_uint64
    if (op == "cswap") != (compare is not None):
        raise Refused("cswap needs compare, and no other operation takes it")
    # For cswap, the operand is the value to compare with, and the reply buffer brings the new one.
    operand, old = word(value if compare is None else compare), word(value)
    worker.submit(
        call.key,
        "ucp_atomic_op_nbx",
        worker.endpoints[endpoint],
        opcode,
        byref(operand),
        1,
        address,
        worker.rkeys[rkey],
        keep=operand,
        outcome=lambda fields: ({**fields, "value": old.value if fetch else None}, b""),
        datatype=abi.contiguous(size),
        **({"reply_buffer": ctypes.addressof(old)} if fetch or op in ("swap", "cswap") else {}),
    )
