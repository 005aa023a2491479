"""What the Worlds of one worker share: the tags, the endpoints, and one active message for their notices.

The ranks of a World must agree on its identity, and so on its tags, without exchanging a message:

- `join` makes a new worker, and `World.from_workers` sees every worker. So these take the next tags that are free on
  all of them, in the lower half of the sources.
- `World(worker, rank, addresses)` sees one worker. Its identity is a hash of the addresses, and a count of the Worlds
  that have had them. The hash chooses tags in the upper half, and a World whose tags are taken is refused.

A World does not get the identity of one that has closed, because a late message of that one may still come.
"""

import hashlib
import struct
import weakref
from collections.abc import Sequence
from typing import Final, NamedTuple, Protocol

import pyucp
from pyucp.cluster.messages import tags
from pyucp.cluster.messages.tags import TagSpace

AM_ID: Final = 0xFFF0

_WORLD_ID: Final = struct.Struct("<QQ")  # starts the header of each notice
_HALF: Final = tags.SOURCES // 2
_MOST_EARLY_NOTICES: Final = 1 << 16


class WorldId(NamedTuple):
    """Names a World, in the same way on each of its ranks."""

    group: int  # a hash of the addresses, or 0 for a World of `join` or `from_workers`
    serial: int  # grows, by a World's span, with each World of the group

    def tag_space(self, size: int) -> TagSpace:
        first = (self.group + self.serial) % _HALF & -tags.span(size)
        return TagSpace(first + (_HALF if self.group else 0), size)

    def pack(self) -> bytes:
        return _WORLD_ID.pack(*self)


class Member(Protocol):
    """What is needed here of a World's `Peers`."""

    tag_space: TagSpace

    def on_notice(self, notice: bytes) -> None: ...

    def on_endpoint_error(self, endpoint: pyucp.Endpoint, error: pyucp.UcpError) -> None: ...


class SharedWorker:
    """One worker, as its Worlds see it. The worker keeps this alive, through its handler of notices."""

    def __init__(self, worker: pyucp.Worker) -> None:
        self.worker = worker
        self._members: dict[WorldId, Member] = {}
        self._next_serials: dict[int, int] = {}  # by group
        self._endpoints: dict[bytes, pyucp.Endpoint] = {}  # by address
        self._early: list[tuple[WorldId, bytes]] = []  # notices for Worlds that this rank has not made yet

    @staticmethod
    def of(worker: pyucp.Worker) -> "SharedWorker":
        shared = _by_worker.get(id(worker))
        if shared is None:
            shared = _by_worker[id(worker)] = SharedWorker(worker)
        worker.set_am_handler(AM_ID, shared._on_notice)
        return shared

    def world_id_for(self, addresses: Sequence[bytes]) -> WorldId:
        """The identity that every rank gives to its next World with these addresses."""
        group = int.from_bytes(hashlib.sha256(b"".join(addresses)).digest()[:8], "little") or 1
        world_id = WorldId(group, self._next_serials.get(group, 0))
        if not self._is_free(world_id.tag_space(len(addresses))):
            raise pyucp.InvalidParam(
                "by chance, another World on this worker has the tags that this one would use; close that World,"
                " or give this one workers of its own"
            )
        return world_id

    @staticmethod
    def common_world_id(workers: Sequence["SharedWorker"]) -> WorldId:
        """An identity for a World of all these workers, whose tags are free on each."""
        size, span = len(workers), tags.span(len(workers))
        start = max(each._next_serials.get(0, 0) for each in workers)
        start += -start % span
        for serial in range(start, start + _HALF, span):
            if all(each._is_free(WorldId(0, serial).tag_space(size)) for each in workers):
                return WorldId(0, serial)
        raise pyucp.InvalidParam("the open Worlds of these workers have taken all the tags; close some")

    def add(self, world_id: WorldId, size: int, member: Member) -> None:
        """Pass the World's notices to `member`, beginning with those that came before it was made."""
        self._members[world_id] = member
        self._next_serials[world_id.group] = world_id.serial + tags.span(size)
        early, self._early = self._early, [each for each in self._early if each[0] != world_id]
        for addressee, notice in early:
            if addressee == world_id:
                member.on_notice(notice)

    def remove(self, world_id: WorldId) -> None:
        del self._members[world_id]

    def endpoint(self, address: bytes) -> pyucp.Endpoint:
        """The Worlds share each endpoint, so that a program that makes one World after another gathers none."""
        endpoint = self._endpoints.get(address)
        if endpoint is None or endpoint.closed:
            endpoint = self.worker.connect(address, on_error=lambda failed, error: self._lose(address, failed, error))
            self._endpoints[address] = endpoint
        return endpoint

    def _is_free(self, space: TagSpace) -> bool:
        return not any(space.overlaps(member.tag_space) for member in self._members.values())

    def _lose(self, address: bytes, endpoint: pyucp.Endpoint, error: pyucp.UcpError) -> None:
        if self._endpoints.get(address) is endpoint:
            del self._endpoints[address]  # a World that has not used it yet must find out for itself
        for member in list(self._members.values()):
            member.on_endpoint_error(endpoint, error)

    def _on_notice(self, message: pyucp.ActiveMessage) -> None:
        header = bytes(message.header)
        if message.data is None:
            message.decline()  # the header is all there is
        if len(header) <= _WORLD_ID.size:
            raise not_a_notice()
        world_id, notice = WorldId(*_WORLD_ID.unpack_from(header)), header[_WORLD_ID.size :]
        if (member := self._members.get(world_id)) is not None:
            member.on_notice(notice)
        elif world_id.serial >= self._next_serials.get(world_id.group, 0):  # otherwise its World has closed
            if len(self._early) >= _MOST_EARLY_NOTICES:
                raise pyucp.ProtocolError(f"{len(self._early)} notices have come for Worlds that this rank never made")
            self._early.append((world_id, notice))


def not_a_notice() -> pyucp.ProtocolError:
    return pyucp.ProtocolError(f"active message {AM_ID:#x} is for a World's notices, and this is not one")


_by_worker: Final[weakref.WeakValueDictionary[int, SharedWorker]] = weakref.WeakValueDictionary()  # by the worker's id
