"""Remote memory access (RMA) is put, get and atomics on memory that a peer has mapped with `mem_map`.

The side that posts an operation is the initiator, and the owner of the memory is the target. The target packs an rkey
for its region, and its user sends that to the initiator by any means. Selection looks at which lanes the rkey opens,
and carries each operation out in one of two ways.

An *offloaded* operation is done by a lane, and needs no progress by the target. On shared memory it is a copy or an
atomic instruction on a mapping, and is over when the call returns. On an RDMA device it is a write or a read.

An *emulated* operation travels as frames, which the target's worker carries out. It is the last resort, as on tcp.

    initiator                                    target
    put      -- PUT(address, data) ----------->  checks the range, and copies
             <- CMPL --------------------------
    get      -- GET_REQ(address, length) ----->  checks the range
             <- GET_REP(offset, data), ... ----
    atomic   -- ATOMIC_REQ(address, operand) ->  checks the range, and applies the operation
             <- ATOMIC_REP(old value) or CMPL -

A put, or an atomic that fetches nothing, completes when its buffer may be used again. Only a flush shows that it has
reached the target's memory. A get or a fetching atomic completes when its data has come. Operations may overtake one
another unless a fence stands between them. An access outside the mapped memory fails the whole link, because the
request may have completed already, and no frame can report an error.

Reading order:

1. `operations.py` has the rkey and the initiator's requests.
2. `wire.py`, `emulation.py` and `target.py` have the frames of emulation, and its two sides.
3. `offload.py` has the protocols that use a lane's own put, get and atomics.
4. `fence.py` tracks the operations that the target may not have applied yet, for fences and flushes.
5. `direct.py` runs an offloaded protocol on a mapping without making a transfer, which is faster.
"""
