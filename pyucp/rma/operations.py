"""The initiator's requests: what each is, whichever protocol carries it out."""

import operator

from pyucp.base.errors import InvalidParam, ProtocolError, UcpError
from pyucp.dt.generic import Generic
from pyucp.dt.iterator import DataIterator
from pyucp.memory.rkey import PackedKey
from pyucp.proto.inbound import Inbound
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation
from pyucp.proto.transfer import Transfer
from pyucp.rma.wire import ATOMIC_SIZES, AtomicOp

_OPS = {op.name.lower(): op for op in AtomicOp}


class RemoteKey:
    """A peer's packed key, unpacked by `Endpoint.unpack_rkey` and good on that endpoint only."""

    def __init__(self, link: Link, packed: bytes) -> None:
        if not isinstance(packed, bytes | bytearray | memoryview):
            raise TypeError(f"a packed key is bytes, not {type(packed).__name__}; pass what `pack_rkey()` gave")
        try:
            self._key = PackedKey.parse(bytes(packed))
        except ProtocolError as error:
            raise InvalidParam(f"{error}. Pass what the peer's `pack_rkey()` gave, unchanged") from None
        self._link = link

    def __repr__(self) -> str:
        return f"<RemoteKey to memory of {self._link.peer}>"


def _integer(value: int, noun: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{noun} must be an integer, not {type(value).__name__}") from None


def _checked_target(link: Link, address: int, length: int, rkey: RemoteKey) -> tuple[int, PackedKey]:
    if not isinstance(rkey, RemoteKey):
        raise TypeError(f"rkey must be a RemoteKey from `unpack_rkey`, not {type(rkey).__name__}")
    if rkey._link is not link:
        raise InvalidParam("the key was unpacked on another endpoint; unpack it on this one")
    address = _integer(address, "a remote address")
    if address < 0 or address + length > 2**64:
        raise InvalidParam(f"{length} bytes at {address:#x} do not lie in a 64-bit address space")
    return address, rkey._key


def _checked_range(link: Link, address: int, data: DataIterator, rkey: RemoteKey) -> tuple[int, PackedKey]:
    try:
        return _checked_target(link, address, len(data), rkey)
    except (TypeError, InvalidParam):
        if type(data) is Generic:  # it has been asked for its size, and so has started
            data.finish(None)
        raise


class Put(Transfer):
    __slots__ = ("address", "end_announced", "key")

    key: PackedKey

    def __init__(self, link: Link, data: DataIterator, address: int, rkey: RemoteKey) -> None:
        super().__init__(link, Operation.PUT, data)
        self.end_announced = False
        self.address, self.key = _checked_range(link, address, data, rkey)


class Get(Inbound):
    __slots__ = ("address", "key", "ticket")

    key: PackedKey

    def __init__(self, link: Link, destination: DataIterator, address: int, rkey: RemoteKey) -> None:
        super().__init__(link, Operation.GET, destination)
        self.address, self.key = _checked_range(link, address, destination, rkey)
        self.ticket = 0

    def end(self, error: UcpError | None) -> None:
        super().end(error)
        if self.ticket:
            ticket, self.ticket = self.ticket, 0
            self.link.out_of_order.settle(ticket)


class Atomic(Transfer):
    """Its data is its operands. Swaps always fetch on the wire, whether or not the user wants the old value."""

    __slots__ = ("address", "fetch", "key", "op", "size", "ticket")

    key: PackedKey

    def __init__(
        self,
        link: Link,
        op: str,
        value: int,
        compare: int | None,
        size: int,
        fetch: bool,
        address: int,
        rkey: RemoteKey,
    ) -> None:
        if op not in _OPS:
            raise InvalidParam(f"an atomic operation is one of {', '.join(map(repr, _OPS))}, not {op!r}")
        if _integer(size, "size") not in ATOMIC_SIZES:
            raise InvalidParam(f"an atomic operand has 4 or 8 bytes, not {size}")
        self.op, self.size, self.fetch, self.ticket = _OPS[op], int(size), fetch, 0
        if (compare is None) == (self.op is AtomicOp.CSWAP):
            raise InvalidParam("'cswap' needs compare=, and no other operation takes it")
        self.address, self.key = _checked_target(link, address, self.size, rkey)
        if self.address % self.size:
            raise InvalidParam(f"an atomic of {size} bytes needs an address aligned to {size}, not {self.address:#x}")
        values = [value] if compare is None else [compare, value]
        operands = b"".join(
            (_integer(each, "an atomic's value") % (1 << 8 * self.size)).to_bytes(self.size, "little")
            for each in values
        )
        replies = fetch or self.op in (AtomicOp.SWAP, AtomicOp.CSWAP)
        super().__init__(link, Operation.AMO_FETCH if replies else Operation.AMO_POST, memoryview(operands))

    def on_old_value(self, old: int) -> None:
        self._value = old if self.fetch else None
        self.release()

    def _describe(self) -> str:
        return f"atomic {self.op.name.lower()} from {self._engine.name} at {self.address:#x} of {self.link.peer}"
