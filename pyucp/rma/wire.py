"""The frames by which a target carries out one-sided operations for a peer (`rma.h`). None can report an error."""

import enum

from pyucp.base.header import Header
from pyucp.proto.am_id import AmId

# Data follows. A large put is many of these, each with its own address and its own completion.
# One with no data asks whether the byte at its address may be written.
PUT = Header(AmId.PUT, "PUT", address="Q", link_id="Q", memory_type="I")

# Names no request: the initiator only counts them.
COMPLETION = Header(AmId.CMPL, "CMPL", link_id="Q")

GET_REQUEST = Header(AmId.GET_REQ, "GET_REQ", address="Q", length="Q", link_id="Q", request_id="Q", memory_type="I")
GET_REPLY = Header(AmId.GET_REP, "GET_REP", request_id="Q", offset="Q")

# The operand follows; for CSWAP, the value to compare with and then the one to store. With request id 0 the
# answer is a completion. Otherwise it is a reply, and the old value follows that.
ATOMIC_REQUEST = Header(AmId.ATOMIC_REQ, "ATOMIC_REQ", address="Q", link_id="Q", request_id="Q", size="B", opcode="B")
ATOMIC_REPLY = Header(AmId.ATOMIC_REP, "ATOMIC_REP", request_id="Q")

ATOMIC_SIZES = (4, 8)


class AtomicOp(enum.IntEnum):
    """The numbers on the wire, which are not those of `ucp_atomic_op_t`."""

    ADD = 0
    AND = 1
    OR = 2
    XOR = 3
    SWAP = 4
    CSWAP = 5


OPCODES = {op.name.lower(): op for op in AtomicOp}
