"""The eager messages whose fragments are still coming, by the key that those fragments carry."""

from collections.abc import Callable, Hashable
from typing import Final

from pyucp.base.errors import ProtocolError, UcpError
from pyucp.proto.assembly import Assembly
from pyucp.proto.backlog import ENTRY_SIZE
from pyucp.proto.engine import Engine
from pyucp.transports.base import Origin, Payload, Placement

OnEnd = Callable[[UcpError | None], object]
"""Called when the message is whole or lost. If that call is interrupted, another follows with the error."""

_PARTIAL_SIZE: Final = 4 * ENTRY_SIZE


class _Partial:
    """It has no assembly while only later fragments have come, as they can when a peer sends on several lanes."""

    def __init__(self, table: "Reassembler", key: Hashable, origin: Origin) -> None:
        table.engine.backlog.charge(_PARTIAL_SIZE)
        self.extra = 0  # bytes that its family keeps beside it
        self.assembly: Assembly | None = None
        self.on_end: OnEnd | None = None
        self.strays: list[tuple[int, Payload]] = []
        self._table = table
        self._key = key
        self._origin = origin
        table.partials[key] = self
        table.engine.depend(self, origin)

    def end(self, error: UcpError | None = None) -> None:
        # First, so that `abort` still comes if Ctrl-C strikes on the way.
        if self.on_end is not None:
            self.on_end(error)
        self.on_end = self.assembly = None
        self._table.partials.pop(self._key, None)
        self._table.engine.undepend(self, self._origin)

    def move_to(self, origin: Origin) -> None:
        if origin is not self._origin:
            self._table.engine.undepend(self, self._origin)
            self._origin = origin
            self._table.engine.depend(self, origin)

    def abort(self, error: UcpError) -> None:
        if self.assembly is not None:
            self.assembly.aim(None)
        self.end(error)


class Reassembler:
    """With `gathers`, the destinations are the worker's own, and what they hold counts against its limit."""

    def __init__(self, engine: Engine, *, gathers: bool = False) -> None:
        self.engine = engine
        self.partials: dict[Hashable, _Partial] = {}
        self._gathers = gathers
        engine.backlog.include("unfinished " + ("active messages" if gathers else "messages"), self._count_held)

    def begin(self, key: Hashable, length: int, origin: Origin, on_end: OnEnd, extra: int = 0) -> Assembly:
        """A first fragment has come. Aim the assembly if you can, then `add` its payload at offset 0."""
        partial = self.partials.get(key) or _Partial(self, key, origin)
        if partial.assembly is not None:
            raise ProtocolError("two unfinished messages have the same id")
        self.engine.backlog.charge(extra)
        partial.extra = extra
        partial.move_to(origin)  # the message stands or falls with its first fragment's connection
        partial.assembly, partial.on_end = Assembly(length, partial.end), on_end
        return partial.assembly

    def add(self, key: Hashable, offset: int, payload: memoryview, origin: Origin) -> None:
        partial = self.partials.get(key) or _Partial(self, key, origin)
        assembly = partial.assembly
        in_users_buffer = assembly is not None and assembly.aimed and not self._gathers
        if not in_users_buffer:
            self.engine.backlog.charge(ENTRY_SIZE + len(payload))
        if assembly is None:
            partial.strays.append((offset, bytes(payload)))
            return
        assembly.add(offset, payload)
        while partial.strays:
            start, fragment = partial.strays.pop()
            if not assembly.whole:
                assembly.add(start, fragment)
            elif len(fragment):
                raise ProtocolError(f"a {assembly.length}-byte message has more fragments than it has room for")

    def place(self, key: Hashable, offset: int, size: int, header_size: int) -> Placement | None:
        partial = self.partials.get(key)
        if partial is None or partial.assembly is None:
            return None
        return partial.assembly.place(offset, size, header_size)

    def _count_held(self) -> int:
        held = 0
        for partial in self.partials.values():
            held += _PARTIAL_SIZE + partial.extra + sum(ENTRY_SIZE + len(stray) for _, stray in partial.strays)
            if partial.assembly is not None:
                held += partial.assembly.held() + (partial.assembly.received if self._gathers else 0)
        return held
