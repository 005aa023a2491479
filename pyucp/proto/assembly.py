"""Puts the fragments of one message together. They may come in any order, and before their buffer is known."""

from collections.abc import Callable

from pyucp.base.errors import ProtocolError
from pyucp.dt.iterator import DataIterator
from pyucp.proto.flow.budget import ENTRY_SIZE, Account
from pyucp.transports.base import Placement


class Assembly:
    """Calls `on_whole` when each of `length` bytes has come, once. Nothing is allocated on the peer's word."""

    __slots__ = (
        *("_account", "_charged", "_destination", "_early", "_out_of_order"),
        *("_on_whole", "_placements", "_prefix", "length", "received"),
    )

    def __init__(self, length: int, on_whole: Callable[[], object], account: Account | None = None) -> None:
        self._account = account  # This pays for the fragments that are kept until there is a destination.
        self._charged = 0
        self.length = length
        self.received = 0
        self._on_whole = on_whole
        self._destination: DataIterator | None = None
        self._early: list[tuple[int, bytes]] | None = []  # None once the destination is decided
        self._prefix = 0  # every byte below this has come
        self._out_of_order: dict[int, int] = {}  # start and end of each fragment beyond the prefix
        self._placements: dict[Placement, slice] = {}

    @property
    def whole(self) -> bool:
        return self._prefix == self.length

    @property
    def gaps(self) -> int:
        """How many fragments have come ahead of an earlier one."""
        return len(self._out_of_order)

    def stop_charging(self) -> None:
        """The program has taken the message, so its bytes no longer count against their sender."""
        account, self._account = self._account, None
        if account is not None:
            account.release(self._charged)

    def set_destination(self, destination: DataIterator | None) -> None:
        """Unpack into `destination` from now on, starting with what has come. None drops the data."""
        self.stop_charging()
        early, self._early = self._early, None
        self._destination = destination
        if destination is None:
            for placement in self._placements:
                placement.view = None
        else:
            for offset, payload in early or ():
                destination[offset : offset + len(payload)] = payload

    def move_to(self, view: memoryview) -> None:
        """Let the rest land in `view`, which has a copy of what is in the destination."""
        self._destination = view
        for placement, span in self._placements.items():
            placement.view = view[span]

    def add(self, offset: int, payload: bytes | memoryview) -> None:
        end = self._check(offset, len(payload))
        if self._destination is not None:
            self._destination[offset:end] = payload
        elif self._early is not None:
            if self._account is not None:
                self._account.charge(ENTRY_SIZE + len(payload))
                self._charged += ENTRY_SIZE + len(payload)
            self._early.append((offset, bytes(payload)))
        self._count(offset, end)

    def place(self, offset: int, size: int, header_size: int) -> Placement | None:
        """Let the transport write a fragment straight into the destination, if that is plain memory."""
        destination = self._destination
        if not isinstance(destination, memoryview):
            return None
        end = self._check(offset, size)

        def on_landed() -> None:
            del self._placements[placement]
            # This closure and the placement form a cycle, which must not keep the user's buffer.
            wanted, placement.view = placement.view is not None, None
            if wanted:
                self._count(offset, end)

        placement = Placement(header_size, destination[offset:end], on_landed)
        self._placements[placement] = slice(offset, end)
        return placement

    def _check(self, offset: int, size: int) -> int:
        if offset + size > self.length:
            raise ProtocolError(f"a fragment has bytes {offset} to {offset + size} of a {self.length}-byte message")
        if size and (offset < self._prefix or offset in self._out_of_order):
            raise ProtocolError(f"the fragment at offset {offset} of a message came twice")
        return offset + size

    def _count(self, offset: int, end: int) -> None:
        self.received += end - offset
        if offset == self._prefix:
            while end in self._out_of_order:
                end = self._out_of_order.pop(end)
            self._prefix = end
        elif end > offset:
            self._out_of_order[offset] = end
        if self._prefix == self.length:
            self._on_whole()
        elif self.received >= self.length:
            raise ProtocolError(f"the fragments of a {self.length}-byte message overlap and leave a hole")
