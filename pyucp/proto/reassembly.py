"""The eager messages whose fragments are still coming, by the key that those fragments carry."""

from collections.abc import Callable, Hashable
from typing import Final

from pyucp.base.errors import ProtocolError, UcpError
from pyucp.proto.assembly import Assembly
from pyucp.proto.engine import Engine
from pyucp.proto.flow.budget import ENTRY_SIZE, Account, OverLimit
from pyucp.transports.base import Origin, Payload, Placement

OnEnd = Callable[[UcpError | None], object]
"""Called when the message is whole or lost."""

_PARTIAL_SIZE: Final = 4 * ENTRY_SIZE
_LEAST_LIMIT: Final = 32 * 2**20  # One lane can get this far ahead of another in the kernel's buffers alone.


class _Partial:
    """It has no assembly while only later fragments have come, as they can when a peer sends on several lanes."""

    def __init__(self, table: "Reassembler", key: Hashable, origin: Origin) -> None:
        self.size = 0  # This is what `Reassembler.size` counts for it.
        self.gaps = 0
        self.assembly: Assembly | None = None
        self.on_end: OnEnd | None = None
        self.before_first: list[tuple[int, Payload]] = []
        self._table = table
        self._key = key
        self._origin = origin
        table.partials[key] = self
        table.engine.depend(self, origin)
        self.grow(_PARTIAL_SIZE)

    def grow(self, size: int) -> None:
        table = self._table
        self.size += size
        table.size += size
        if size > 0 and table.size > max(table.engine.budget.limit, _LEAST_LIMIT):
            raise OverLimit(f"{table.engine.name} holds {table.size} bytes for messages that stay unfinished")

    def end(self, error: UcpError | None = None) -> None:
        if self.on_end is not None:
            self.on_end(error)
        self.on_end = self.assembly = None
        self._table.partials.pop(self._key, None)
        self._table.size -= self.size
        self.size = 0
        self._table.engine.undepend(self, self._origin)

    def move_to(self, origin: Origin) -> None:
        if origin is not self._origin:
            self._table.engine.undepend(self, self._origin)
            self._origin = origin
            self._table.engine.depend(self, origin)

    def abort(self, error: UcpError) -> None:
        if self.assembly is not None:
            self.assembly.set_destination(None)
        self.end(error)


class Reassembler:
    """No program can take a message's bookkeeping, or a fragment whose first has not come, so no pause would free them.

    They have a limit of their own instead, which a peer that keeps to the protocol does not reach.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.partials: dict[Hashable, _Partial] = {}
        self.size = 0

    def begin(
        self, key: Hashable, length: int, origin: Origin, on_end: OnEnd, account: Account | None = None, extra: int = 0
    ) -> Assembly:
        """A first fragment has come. Aim the assembly if you can, then `add` its payload at offset 0.

        `account` pays for the data until it is aimed. `extra` is how many bytes the family keeps beside it.
        """
        partial = self.partials.get(key) or _Partial(self, key, origin)
        if partial.assembly is not None:
            raise ProtocolError("two unfinished messages have the same id")
        partial.move_to(origin)  # the message stands or falls with its first fragment's connection
        partial.grow(extra)
        partial.assembly, partial.on_end = Assembly(length, partial.end, account), on_end
        return partial.assembly

    def add(self, key: Hashable, offset: int, payload: memoryview, origin: Origin) -> None:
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
        partial = self.partials.get(key)
        if partial is None or partial.assembly is None:
            return None
        return partial.assembly.place(offset, size, header_size)
