"""The frames by which a target carries out one-sided operations for a peer (`rma.h`). None can report an error."""

import enum

from pyucp.base.header import Header
from pyucp.proto.am_id import AmId

# PUT carries data after its header. A large put is many such frames, each with its own address and its own CMPL.
# A PUT with no data asks whether the byte at its address may be written.
PUT = Header(AmId.PUT, "PUT", address="Q", link_id="Q", memory_type="I")

# CMPL confirms one PUT, or one atomic that fetches nothing. It names no request, so the initiator counts them in order.
COMPLETION = Header(AmId.CMPL, "CMPL", link_id="Q")

# GET_REQ asks for a range of memory. It is answered by GET_REP frames, each with data after its header.
GET_REQUEST = Header(AmId.GET_REQ, "GET_REQ", address="Q", length="Q", link_id="Q", request_id="Q", memory_type="I")
GET_REPLY = Header(AmId.GET_REP, "GET_REP", request_id="Q", offset="Q")

# ATOMIC_REQ carries the operand after its header. For CSWAP it carries the value to compare with, and then the value to
# store. If the request id is 0 the answer is a CMPL. Otherwise it is an ATOMIC_REP, which carries the old value.
ATOMIC_REQUEST = Header(AmId.ATOMIC_REQ, "ATOMIC_REQ", address="Q", link_id="Q", request_id="Q", size="B", opcode="B")
ATOMIC_REPLY = Header(AmId.ATOMIC_REP, "ATOMIC_REP", request_id="Q")

ATOMIC_SIZES = (4, 8)


class AtomicOp(enum.IntEnum):
    """The opcodes of atomics on the wire, which differ from the numbers of `ucp_atomic_op_t`."""

    ADD = 0
    AND = 1
    OR = 2
    XOR = 3
    SWAP = 4
    CSWAP = 5


OPCODES = {op.name.lower(): op for op in AtomicOp}
