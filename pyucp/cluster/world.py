"""This module holds `World`, the object through which a rank talks to the other ranks of its job.

A World is what MPI calls a communicator. Its methods check their arguments, and hand the work to `messages/` and
`collectives/`. The one procedure that lives here is the orderly close, in `World.leave`, because it needs both.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

import pyucp
from pyucp.cluster.collectives import agreement
from pyucp.cluster.collectives.schedule import CollectiveSequence
from pyucp.cluster.messages import tags
from pyucp.cluster.messages.peers import Peers, disregard
from pyucp.cluster.messages.receives import ReceivedArray, Receives, RecvInfo
from pyucp.cluster.messages.shared_worker import SharedWorker, WorldId
from pyucp.cluster.messages.tags import ANY

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from pyucp.cluster.messages.arrays import Array

P = ParamSpec("P")
T = TypeVar("T")


def _collective(method: Callable[Concatenate[World, P], T]) -> Callable[Concatenate[World, P], T]:
    """Make a call that raises count as a collective, which fails on the other ranks with the same cause.

    A program may catch the exception and go on. Its next call must not be paired with the other ranks' call of this.
    """

    @functools.wraps(method)
    def call(world: World, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        world._check_open()
        sequence = world._sequence
        count = sequence.count
        try:
            return method(world, *arguments, **keywords)
        except BaseException as exception:
            if sequence.count == count:
                record = agreement.failed(exception, pyucp.Status.INVALID_PARAM)
                # If the worker is closed, the other ranks learn of that from their endpoints.
                with contextlib.suppress(pyucp.InvalidParam):
                    sequence.start(f"a refused {method.__name__}", agreement.refuse, record).add_done_callback(
                        disregard
                    )
            raise

    return call


class World:
    """A World passes messages and collectives between the workers at `addresses`, of which `worker` is number `rank`.

    `pyucp.cluster.join` makes one for a launched job. One made directly leaves its worker open when it closes.
    A worker may be in several Worlds, whose messages stay apart. Every rank must call the same collectives in the same
    order; a call that raises counts as one, and fails on every rank. An array is in use until its request is done.
    """

    # The methods that take arrays import what they need, so that a job with none does not wait for numpy to load.

    def __init__(self, worker: pyucp.Worker, rank: int, addresses: Sequence[bytes]) -> None:
        addresses = tuple(addresses)
        self._size = _check_size(len(addresses))
        rank = self._check_rank("rank", rank)
        if addresses[rank] != worker.address:
            raise pyucp.InvalidParam(f"this is rank {rank}, but addresses[{rank}] is not its worker's address")
        shared = SharedWorker.of(worker)
        self._open(shared, shared.world_id_for(addresses), rank, addresses)

    def _open(self, shared: SharedWorker, world_id: WorldId, rank: int, addresses: Sequence[bytes]) -> None:
        """Set up a World whose id is known. `from_workers` and `join` choose the id, so they start here."""
        self._worker = shared.worker
        self._rank, self._size = rank, len(addresses)
        self._peers = Peers(shared, world_id, rank, addresses)
        self._receives = Receives(self._peers)
        self._sequence = CollectiveSequence(self._peers)
        self._departure: pyucp.Promise[None] | None = None  # This is the request of `leave`, once that has been called.
        self._closed = False
        self._peers.open()

    @staticmethod
    def from_workers(workers: Iterable[pyucp.Worker]) -> list[World]:
        """Make a World for each of these workers, real or simulated, so that one process can be every rank."""
        workers = list(workers)
        addresses = tuple(worker.address for worker in workers)
        if len(set(addresses)) < len(addresses):
            raise pyucp.InvalidParam("each rank needs a worker of its own")
        if not workers:
            return []
        shared = [SharedWorker.of(worker) for worker in workers]
        world_id = SharedWorker.common_world_id(shared)
        worlds = [World.__new__(World) for _ in workers]
        for rank, world in enumerate(worlds):
            world._open(shared[rank], world_id, rank, addresses)
        return worlds

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def worker(self) -> pyucp.Worker:
        return self._worker

    def __repr__(self) -> str:
        return f"<World rank {self._rank} of {self.size}{', closed' if self._closed else ''}>"

    def endpoint(self, rank: int) -> pyucp.Endpoint:
        """Return the endpoint to a rank, which may be this one. It is made on first use, and again if it was closed."""
        self._check_open()
        return self._peers.endpoint(self._check_rank("rank", rank))

    # These methods pass messages from one rank to another.

    def send(self, buffer: Any, dest: int, tag: int = 0) -> pyucp.Request[None]:
        """Send to rank `dest`. The request is done when the buffer may be used again."""
        return self._send(buffer, dest, _check_tag(tag))

    def recv(self, buffer: Any, source: int = ANY, tag: int = ANY) -> pyucp.Request[RecvInfo]:
        """Receive the earliest message that matches. Those from one rank match in the order sent.

        It fails with a `ConnectionError` once `source`, or for `ANY` every other rank, has died or closed its World.
        """
        return self._receives.recv(buffer, *self._check_pattern(source, tag))

    def send_array(self, array: ArrayLike, dest: int, tag: int = 0) -> pyucp.Request[None]:
        """Send an array with its shape and dtype, for `recv_array` to receive."""
        from pyucp.cluster.collectives import operands
        from pyucp.cluster.messages import arrays

        return self._send(arrays.pack(operands.checked(array)), dest, _check_tag(tag) | tags.ARRAY)

    def recv_array(self, source: int = ANY, tag: int = ANY) -> pyucp.Request[ReceivedArray]:
        """Receive into a new array of the sender's shape and dtype. What a plain `send` sent comes as uint8."""
        return self._receives.recv_array(*self._check_pattern(source, tag))

    def probe(self, source: int = ANY, tag: int = ANY) -> RecvInfo | None:
        """Describe the message that `recv` would take now, or return None. This makes progress, but does not wait."""
        return self._receives.probe(*self._check_pattern(source, tag))

    # These methods are the collectives.

    @_collective
    def barrier(self) -> pyucp.Request[None]:
        """Start a barrier. The request is done when every rank has entered it."""
        return self._sequence.start("barrier", agreement.barrier)

    @_collective
    def broadcast(self, array: ArrayLike | None, root: int = 0) -> pyucp.Request[Any]:
        """Give every rank the root's array. Another rank passes one like it, to be filled, or None for a new one."""
        from pyucp.cluster.collectives import operations

        return operations.broadcast(self._sequence, array, self._check_rank("root", root))

    @_collective
    def allreduce(self, array: ArrayLike, op: str = "sum", *, out: Array | None = None) -> pyucp.Request[Any]:
        """Combine the ranks' arrays element by element, with "sum", "prod", "min", "max", "and", "or" or "xor".

        The result is a new array, or `out`, which may be `array` itself. It has the same bits on every rank.
        A number gives a number, and Python integers are exact at any size.
        """
        from pyucp.cluster.collectives import operations

        return operations.reduce(self._sequence, array, op, None, out)

    @_collective
    def reduce(self, array: ArrayLike, op: str = "sum", root: int = 0) -> pyucp.Request[Any]:
        """Combine the ranks' arrays as `allreduce` does, but for the root alone. The other ranks get None."""
        from pyucp.cluster.collectives import operations

        return operations.reduce(self._sequence, array, op, self._check_rank("root", root), None)

    @_collective
    def allgather(self, array: ArrayLike) -> pyucp.Request[Array]:
        """Give every rank the arrays of all the ranks, stacked so that `result[r]` is rank r's."""
        from pyucp.cluster.collectives import operations

        return operations.gather(self._sequence, array, None)

    @_collective
    def gather(self, array: ArrayLike, root: int = 0) -> pyucp.Request[Array | None]:
        """Stack the ranks' arrays as `allgather` does, but for the root alone. The other ranks get None."""
        from pyucp.cluster.collectives import operations

        return operations.gather(self._sequence, array, self._check_rank("root", root))

    @_collective
    def scatter(self, array: ArrayLike | None, root: int = 0) -> pyucp.Request[Any]:
        """Give rank r a copy of the root's `array[r]`. What the other ranks pass is not looked at."""
        from pyucp.cluster.collectives import operations

        return operations.scatter(self._sequence, array, self._check_rank("root", root))

    @_collective
    def alltoall(self, array: ArrayLike) -> pyucp.Request[Array]:
        """Exchange rows among all the ranks, so that on rank r, `result[s]` is rank s's `array[r]`."""
        from pyucp.cluster.collectives import operations

        return operations.alltoall(self._sequence, array)

    # These methods close the World.

    def leave(self) -> pyucp.Request[None]:
        """Start the waiting part of `close`, for asyncio or for a thread that runs several ranks.

        The request is done when this rank's sends are out and every rank has left. No operation may be posted
        afterwards.

        The rank flushes its sends and lets its own collectives finish. It then enters one agreement after another,
        until there is one in which every rank is leaving. Each earlier agreement fails a collective that another rank
        has called and this one never will.
        """
        if self._departure is not None:
            return self._departure
        self._check_open()
        sequence = self._sequence
        step: pyucp.Request[Any] = self._worker.flush()

        def explain() -> str:
            return f"closing the World needs every rank: {next(iter(sequence.active), step).explain()}"

        departure: pyucp.Promise[None] = pyucp.Promise(self._worker, explain, name=f"rank {self._rank}'s leave")

        def on_flushed(flush: pyucp.Request[None]) -> None:
            # Ranks that were waiting for this one have been answered meanwhile. Those answers must arrive too, or
            # they would be left over when the other ranks close.
            nonlocal step
            self._peers.all_arrived = flush.status is pyucp.Status.OK
            if not departure.done:
                step = self._worker.flush()
                step.add_done_callback(advance)

        def advance(_: object = None) -> None:
            # A failed flush or collective needs no handling here, because the agreement meets the same failure.
            nonlocal step
            if departure.done:
                return
            if sequence.active:
                # A callback on the collectives' requests would count as taking their errors.
                sequence.on_idle = advance
            else:
                step = sequence.start("close", agreement.leave)
                step.add_done_callback(on_agreed)

        def on_agreed(agreed: pyucp.Request[bool]) -> None:
            try:
                everyone = agreed.result()
            except pyucp.UcpError as error:
                return departure.set_error(error)
            if not everyone:
                return advance()
            self._receives.note_all_left()
            return departure.set_result(None)

        self._departure = departure
        self._receives.start_discarding()
        self._peers.announce_leaving()
        step.add_done_callback(on_flushed)
        return departure

    def close(self, timeout: float | None = None) -> None:
        """Serve the other ranks until all have closed. After an error or a timeout the World is closed all the same."""
        if self._closed:
            return
        try:
            self.leave().wait(timeout)
        except BaseException as exception:
            if self._departure is not None:
                self._departure.add_done_callback(disregard)  # The program gets this exception instead.
            self._end(exception)
            raise
        self._end(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if exception is None or (isinstance(exception, SystemExit) and exception.code in (None, 0)):
            self.close()
        else:
            self._end(exception)  # The other ranks may be waiting for this one, so it must not wait for them.

    def _end(self, failure: BaseException | None) -> None:
        """Mark the World as closed. After a `failure` it keeps its tags until the other ranks have gone too."""
        if self._closed:
            return
        self._closed = True
        self._receives.close(quiet=failure is not None)
        self._release(failure)
        if failure is None:
            self._peers.close()
        else:
            # If the worker is closed, the other ranks learn of that from their endpoints.
            with contextlib.suppress(pyucp.InvalidParam):
                self._peers.announce_leaving()
                self._sequence.abandon(pyucp.ConnectionReset(f"rank {self._rank} closed its World on {failure!r}"))
                self._peers.abandon()

    def _release(self, failure: BaseException | None) -> None:
        """Give up what this World owns. A plain World owns nothing, since the worker is its caller's."""

    def _send(self, buffer: Any, dest: int, number: int) -> pyucp.Request[None]:
        self._check_open()
        endpoint = self._peers.endpoint(self._check_rank("dest", dest))
        return endpoint.tag_send(buffer, tags.pack(tags.MESSAGE, self._peers.source, number))

    def _check_pattern(self, source: int, tag: int) -> tuple[int, int]:
        """Check the source and tag of a receive or probe, either of which may be `ANY`."""
        self._check_open()
        source, tag = _integer("source", source), _integer("tag", tag)
        return ANY if source == ANY else self._check_rank("source", source), ANY if tag == ANY else _check_tag(tag)

    def _check_open(self) -> None:
        if self._closed or self._departure is not None:
            raise pyucp.InvalidParam(f"rank {self._rank} has closed this World")

    def _check_rank(self, name: str, value: int) -> int:
        rank = _integer(name, value)
        if not 0 <= rank < self._size:
            shown = "ANY" if rank == ANY else rank
            raise pyucp.InvalidParam(f"{name} is {shown}, but this World's ranks are 0 to {self.size - 1}")
        return rank


def _check_size(size: int) -> int:
    if not 1 <= size <= tags.MAX_SIZE:
        raise pyucp.InvalidParam(f"a World needs 1 to {tags.MAX_SIZE} addresses, not {size}")
    return size


def _integer(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None


def _check_tag(value: int) -> int:
    tag = _integer("tag", value)
    if not 0 <= tag <= tags.MAX_TAG:
        raise pyucp.InvalidParam(f"tag is {'ANY' if tag == ANY else tag}, but a World's tags are 0 to 2**31 - 1")
    return tag
