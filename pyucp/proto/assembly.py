"""Puts the fragments of one message together.

Fragments may come in any order, since a peer may send them on several lanes. They may also come before the program has
posted a receive for the message. Eager messages and the data frames of a rendezvous both use this.
"""

from collections.abc import Callable

from pyucp.base.errors import ProtocolError
from pyucp.dt.iterator import DataIterator
from pyucp.proto.flow.budget import ENTRY_SIZE, Account
from pyucp.transports.base import Placement


class Assembly:
    """Writes fragments into a destination, and calls `on_whole` once each of `length` bytes has come.

    Until the destination is known, fragments are copied and kept. `length` is the peer's claim, so no buffer of that
    size is made. Fragments that overlap or run past the end raise `ProtocolError`.
    """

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
        self._early: list[tuple[int, bytes]] | None = []  # This becomes None once the destination is set.
        self._prefix = 0  # Every byte below this offset has come.
        self._out_of_order: dict[int, int] = {}  # This maps the start of each fragment past the prefix to its end.
        self._placements: dict[Placement, slice] = {}  # A transport is writing these fragments into the destination.

    @property
    def whole(self) -> bool:
        """Whether every byte has come."""
        return self._prefix == self.length

    @property
    def gaps(self) -> int:
        """The number of fragments that have come ahead of an earlier one."""
        return len(self._out_of_order)

    def stop_charging(self) -> None:
        """Stop counting the kept fragments against their sender, because the program has taken the message."""
        account, self._account = self._account, None
        if account is not None:
            account.release(self._charged)

    def set_destination(self, destination: DataIterator | None) -> None:
        """Unpack into `destination` from now on, starting with the fragments that were kept. None discards the data."""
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
        """Write the rest into `view` instead. The caller has copied into it what the old destination had."""
        self._destination = view
        for placement, span in self._placements.items():
            placement.view = view[span]

    def add(self, offset: int, payload: bytes | memoryview) -> None:
        """Take a fragment that the transport has read in full."""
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
        """Refuse a fragment that cannot belong to the message, and give the offset of its end."""
        if offset + size > self.length:
            raise ProtocolError(f"a fragment has bytes {offset} to {offset + size} of a {self.length}-byte message")
        if size and (offset < self._prefix or offset in self._out_of_order):
            raise ProtocolError(f"the fragment at offset {offset} of a message came twice")
        return offset + size

    def _count(self, offset: int, end: int) -> None:
        """Record that a range of bytes has come, and call `on_whole` if it was the last."""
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
