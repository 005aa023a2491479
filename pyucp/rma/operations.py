"""The rkey, and the initiator's requests for a put, a get and an atomic, whichever protocol carries them out."""

import operator

import attrs

from pyucp.base.errors import InvalidParam, ProtocolError, UcpError, Unreachable
from pyucp.dt.generic import Generic
from pyucp.dt.iterator import DataIterator
from pyucp.memory.regions import AccessRefused, RegionTable
from pyucp.memory.rkey import PackedKey
from pyucp.proto.inbound import Inbound
from pyucp.proto.lane import Locality
from pyucp.proto.link import Link
from pyucp.proto.protocol import Operation
from pyucp.proto.select import Table
from pyucp.proto.transfer import NO_DATA, Transfer
from pyucp.rma.fence import Ordering
from pyucp.rma.wire import ATOMIC_SIZES, OPCODES
from pyucp.transports.base import Channel, MemoryAccess


@attrs.frozen
class _KeyInUse(PackedKey):
    """A parsed rkey that unmaps the peer's memory from this process when it is garbage collected.

    A `RemoteKey` and its unfinished operations all refer to it, so the mapping lasts until the last of them has gone.
    """

    link: Link = attrs.field(kw_only=True, eq=False, repr=False)

    def __del__(self) -> None:
        for lane in self.link.lanes:
            if entry := lane.config.key_in(self):
                lane.channel.unmap(entry)


class RemoteKey:
    """A peer's packed key, unpacked by `Endpoint.unpack_rkey` and good on that endpoint only.

    Where it maps the peer's memory into this process, the mapping lasts until the key and its views are dropped.
    """

    def __init__(self, link: Link, packed: bytes, own_regions: RegionTable) -> None:
        if not isinstance(packed, bytes | bytearray | memoryview):
            raise TypeError(f"a packed key is bytes, not {type(packed).__name__}; pass what `pack_rkey()` gave")
        try:
            key = PackedKey.parse(bytes(packed))
        except ProtocolError as error:
            raise InvalidParam(f"{error}. Pass what the peer's `pack_rkey()` gave, unchanged") from None
        self._key: PackedKey = _KeyInUse(key.keys, key.memory_type, key.serial, link=link) if key.keys else key
        self._link = link
        self._own_regions = own_regions
        self._direct_paths: dict[Operation, tuple[Table, Channel, bytes] | None] = {}  # `direct.py` fills this.

    def view(self, remote_address: int, length: int) -> memoryview:
        """That range of the peer's memory, to read and write as local memory (`ucp_rkey_ptr`).

        Raises `Unreachable` unless the peer is this worker, or has allocated the memory and shares it with us.
        """
        with self._link.engine.driver.lock:
            return self._view(remote_address, length)

    def _view(self, remote_address: int, length: int) -> memoryview:
        """Find the range among this worker's own regions if it is its own peer, and otherwise map it through a lane."""
        link, config = self._link, self._link.config
        if (length := _integer(length, "a length")) < 0:
            raise InvalidParam(f"a view cannot have {length} bytes")
        address, key = _checked_target(link, remote_address, length, self)
        if link.error is not None:
            raise link.error.with_traceback(None)
        if config is None:
            raise Unreachable(f"the endpoint to {link.peer} has no lanes yet; wait for its ready()")
        if config.locality is Locality.SELF:
            try:
                own = self._own_regions.resolve(address, length, "rw", key.serial)
            except AccessRefused as refusal:
                raise InvalidParam(f"the range of {length} bytes at {address:#x} {refusal}") from None
            if isinstance(own, memoryview):
                return own
        for lane in link.lanes:
            if MemoryAccess.MAPS in lane.config.device.memory and (entry := lane.config.key_in(key)):
                return lane.channel.map(address, length, entry)
        raise Unreachable(
            f"that memory of {link.peer} cannot be mapped over {link.route}; only what a peer on this machine has"
            " allocated, by mem_map(length), can be. Use put and get"
        )

    def __repr__(self) -> str:
        return f"<RemoteKey to memory of {self._link.peer}>"


def _integer(value: int, noun: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{noun} must be an integer, not {type(value).__name__}") from None


def _checked_target(link: Link, address: int, length: int, rkey: RemoteKey) -> tuple[int, PackedKey]:
    """Check the user's rkey and remote address, and give the address and the parsed key."""
    if not isinstance(rkey, RemoteKey):
        raise TypeError(f"rkey must be a RemoteKey from `unpack_rkey`, not {type(rkey).__name__}")
    if rkey._link is not link:
        raise InvalidParam("the key was unpacked on another endpoint; unpack it on this one")
    address = _integer(address, "a remote address")
    if address < 0 or address + length > 2**64:
        raise InvalidParam(f"{length} bytes at {address:#x} do not lie in a 64-bit address space")
    return address, rkey._key


def _checked_range(link: Link, address: int, data: DataIterator, rkey: RemoteKey) -> tuple[int, PackedKey]:
    """Check the target of a put or a get, and tell a generic datatype to finish if the target is wrong."""
    try:
        return _checked_target(link, address, len(data), rkey)
    except (TypeError, InvalidParam):
        if type(data) is Generic:  # Asking for its length has started it.
            data.finish(None)
        raise


class Put(Transfer):
    """The request of a put, which writes `data` at `address` in the target's memory."""

    __slots__ = ("address", "key", "last_byte_check_sent")

    key: PackedKey

    def __init__(self, link: Link, data: DataIterator, address: int, rkey: RemoteKey) -> None:
        super().__init__(link, Operation.PUT, data)
        self.last_byte_check_sent = False  # Emulation sends such a check ahead of a put of several frames.
        self.address, self.key = _checked_range(link, address, data, rkey)


class Get(Inbound):
    """The request of a get. It is an `Inbound`, because under emulation its data comes in frames."""

    __slots__ = ("address", "key", "ticket")

    key: PackedKey

    def __init__(self, link: Link, destination: DataIterator, address: int, rkey: RemoteKey) -> None:
        super().__init__(link, Operation.GET, destination)
        self.address, self.key = _checked_range(link, address, destination, rkey)
        self.ticket = 0  # This entry in `Ordering.out_of_order` makes a fence or a flush wait for the data.

    def end(self, error: UcpError | None) -> None:
        super().end(error)
        if self.ticket:
            ticket, self.ticket = self.ticket, 0
            self.link.part(Ordering).out_of_order.retire(ticket)


class Atomic(Transfer):
    """The request of an atomic operation on 4 or 8 bytes. Selection goes by the operand's size.

    As in UCX, a swap or a cswap always uses a fetching protocol. `fetch` says whether the user wants the old value.
    """

    __slots__ = ("address", "compare", "fetch", "key", "op", "size", "ticket", "value")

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
        if op not in OPCODES:
            raise InvalidParam(f"an atomic operation is one of {', '.join(map(repr, OPCODES))}, not {op!r}")
        if (size := _integer(size, "size")) not in ATOMIC_SIZES:
            raise InvalidParam(f"an atomic operand has 4 or 8 bytes, not {size}")
        if (compare is None) == (op == "cswap"):
            raise InvalidParam("'cswap' needs compare=, and no other operation takes it")
        self.address, self.key = _checked_target(link, address, size, rkey)
        if self.address % size:
            raise InvalidParam(f"an atomic of {size} bytes needs an address aligned to {size}, not {self.address:#x}")
        self.op, self.size, self.fetch = op, size, fetch
        self.ticket = 0  # This entry in `Ordering.in_order` stays open until an emulated fetch has its reply.
        self.value = _integer(value, "an atomic's value") % (1 << 8 * size)
        self.compare = 0 if compare is None else _integer(compare, "compare") % (1 << 8 * size)
        super().__init__(link, Operation.AMO_FETCH if fetch or op in ("swap", "cswap") else Operation.AMO_POST, NO_DATA)
        self.length = self.footprint = size

    def on_old_value(self, old: int) -> None:
        """Take the value that the target held before the operation, and release the hold that waited for it."""
        self._value = old if self.fetch else None
        self.release()

    def _describe(self) -> str:
        return f"atomic {self.op} from {self._engine.name} at {self.address:#x} of {self.link.peer}"
