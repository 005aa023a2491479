"""The buffers to which peers may PUT on one interface.

libucp takes a PUT's address as a pointer, and writes there unchecked. Here an address only names a registered buffer.
Addresses count up from a random start and are never used twice. So a PUT that comes after its buffer was deregistered
can be told from a false one, and is read and dropped.
"""

import threading
from collections.abc import Callable
from functools import partial

import attrs

from pyucp.base.errors import ProtocolError, Unsupported
from pyucp.base.ranges import RangeIndex
from pyucp.transports.base import Placement, Region


@attrs.define(eq=False)
class _Target:
    """One registered buffer."""

    address: int
    view: memoryview
    # These are the PUTs that are still arriving, each with its range of the buffer.
    landing: dict[Placement, slice] = attrs.field(factory=dict)

    def move_to(self, view: memoryview) -> None:
        """Send later bytes to another buffer, including those of PUTs that have begun to arrive."""
        self.view = view
        for placement, span in self.landing.items():
            placement.view = view[span]


class PutTargets:
    """The registered buffers of one interface, by address."""

    def __init__(self, random_start: int) -> None:
        # Made-up addresses lie above every real one, by which memory that a user maps is known.
        self._first = self._next = random_start | 1 << 62
        self._live: RangeIndex[_Target] = RangeIndex()
        self._lock = threading.RLock()  # A region may be mapped and unmapped from other threads.

    def register(self, view: memoryview, writable: bool, address: int | None = None) -> Region:
        """Open a buffer to PUTs, at `address` or else at one that is made up. tcp's regions need no key."""
        if not writable:
            raise Unsupported("tcp has no get")
        if address is None:
            address, self._next = self._next, self._next + len(view) + 1
        target = _Target(address, view)
        with self._lock:
            self._live.add(target, address, len(view))
        return Region(address, b"", partial(self._deregister, target), target.move_to)

    def place(self, address: int, length: int, on_landed: Callable[[], object]) -> Placement:
        """Return where a PUT's bytes land, or raise `ProtocolError` if that range was never offered."""
        for target in self._live.near(address):
            if 0 <= (start := address - target.address) <= len(target.view) - length:
                break
            if 0 <= start < len(target.view) and target.address >= self._first:
                raise ProtocolError(f"a PUT of {length} bytes runs past the end of the buffer that was offered")
        else:
            if self._first <= address <= self._next - length:
                return Placement(0, None, on_landed)
            raise ProtocolError(f"a PUT of {length} bytes at {address:#x} is not within memory that was offered")

        def landed() -> None:
            del target.landing[placement]
            placement.view = None
            on_landed()

        placement = Placement(0, target.view[start : start + length], landed)
        target.landing[placement] = slice(start, start + length)
        return placement

    def _deregister(self, target: _Target) -> None:
        """Close a buffer to PUTs. The rest of any PUT that is arriving is dropped."""
        with self._lock:
            self._live.discard(target, target.address, len(target.view))
        target.view = memoryview(b"")
        for placement in target.landing:
            placement.view = None
