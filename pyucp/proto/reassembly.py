"""The table of eager messages whose fragments are still coming.

Only a message's first fragment says what the message is. The later ones carry just a key, such as a message id, by
which this table finds the message's `Assembly`.
"""

from collections.abc import Hashable
from typing import Final

from pyucp.base.errors import ProtocolError, UcpError
from pyucp.proto.assembly import Assembly
from pyucp.proto.engine import Engine
from pyucp.proto.flow.budget import ENTRY_SIZE, Account, OverLimit
from pyucp.proto.request import OnEnd
from pyucp.transports.base import Origin, Payload, Placement

_PARTIAL_SIZE: Final = 4 * ENTRY_SIZE
_LEAST_LIMIT: Final = 32 * 2**20  # One lane can get this far ahead of another in the kernel's buffers alone.


class _Partial:
    """One unfinished message. It is aborted if the connection that it comes on is lost.

    It has no assembly while only later fragments have come, as they can when a peer sends on several lanes.
    """

    def __init__(self, table: "Reassembler", key: Hashable, origin: Origin) -> None:
        self.size = 0  # This is what `Reassembler.size` counts for it.
        self.gaps = 0  # So many out-of-order fragments have been counted in `size`.
        self.assembly: Assembly | None = None
        self.on_end: OnEnd | None = None
        self.before_first: list[tuple[int, Payload]] = []  # These fragments have overtaken the first one.
        self._table = table
        self._key = key
        self._origin = origin
        table.partials[key] = self
        table.engine.depend(self, origin)
        self.grow(_PARTIAL_SIZE)

    def grow(self, size: int) -> None:
        """Count `size` more bytes of bookkeeping, and raise `OverLimit` if the table then holds too much."""
        table = self._table
        self.size += size
        table.size += size
        if size > 0 and table.size > max(table.engine.budget.limit, _LEAST_LIMIT):
            raise OverLimit(f"{table.engine.name} holds {table.size} bytes for messages that stay unfinished")

    def end(self, error: UcpError | None = None) -> None:
        """Tell the family that the message is whole or lost, and take it out of the table."""
        if self.on_end is not None:
            self.on_end(error)
        self.on_end = self.assembly = None
        self._table.partials.pop(self._key, None)
        self._table.size -= self.size
        self.size = 0
        self._table.engine.undepend(self, self._origin)

    def move_to(self, origin: Origin) -> None:
        """Depend on another connection from now on."""
        if origin is not self._origin:
            self._table.engine.undepend(self, self._origin)
            self._origin = origin
            self._table.engine.depend(self, origin)

    def abort(self, error: UcpError) -> None:
        if self.assembly is not None:
            self.assembly.set_destination(None)
        self.end(error)


class Reassembler:
    """Finds the message that each fragment belongs to. Tags and active messages each have one.

    Flow control does not cover this table's own memory, or fragments that have overtaken their first. The program
    cannot take those, so to hold the sender back would never free them. They have a limit of their own instead, which a
    peer that keeps to the protocol does not reach.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.partials: dict[Hashable, _Partial] = {}
        self.size = 0

    def begin(
        self, key: Hashable, length: int, origin: Origin, on_end: OnEnd, account: Account | None = None, extra: int = 0
    ) -> Assembly:
        """Start a message whose first fragment has come, and give its assembly.

        The caller sets the assembly's destination if it has one, and then calls `add` with the payload at offset 0.
        `account` pays for the data until there is a destination. `extra` is how many bytes the family keeps beside the
        data.
        """
        partial = self.partials.get(key) or _Partial(self, key, origin)
        if partial.assembly is not None:
            raise ProtocolError("two unfinished messages have the same id")
        partial.move_to(origin)  # The message is lost if the connection of its first fragment is.
        partial.grow(extra)
        partial.assembly, partial.on_end = Assembly(length, partial.end, account), on_end
        return partial.assembly

    def add(self, key: Hashable, offset: int, payload: memoryview, origin: Origin) -> None:
        """Give a fragment to its message, or keep it if the message's first fragment has yet to come."""
        partial = self.partials.get(key) or _Partial(self, key, origin)
        assembly = partial.assembly
        if assembly is None:
            partial.grow(ENTRY_SIZE + len(payload))
            partial.before_first.append((offset, bytes(payload)))
            return
        assembly.add(offset, payload)
        while partial.before_first:
            start, fragment = partial.before_first.pop()
            if not assembly.whole:
                partial.grow(-ENTRY_SIZE - len(fragment))
                assembly.add(start, fragment)
            elif len(fragment):
                raise ProtocolError(f"a {assembly.length}-byte message has more fragments than it has room for")
        if assembly.gaps != partial.gaps and not assembly.whole:
            more, partial.gaps = assembly.gaps - partial.gaps, assembly.gaps
            partial.grow(ENTRY_SIZE * more)

    def place(self, key: Hashable, offset: int, size: int, header_size: int) -> Placement | None:
        """Say where a fragment that the transport has yet to read should land, if its message has a destination."""
        partial = self.partials.get(key)
        if partial is None or partial.assembly is None:
            return None
        return partial.assembly.place(offset, size, header_size)
