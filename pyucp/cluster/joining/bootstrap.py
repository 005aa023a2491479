"""This module holds `join`, which goes from a launcher's environment variables to a World."""

import atexit
import os
import sys
from collections.abc import Mapping, Sequence

import pyucp
from pyucp.cluster.control.rank_assignment import RankAssignment
from pyucp.cluster.control.rank_client import RankClient
from pyucp.cluster.joining.placement import place_in_job
from pyucp.cluster.messages.shared_worker import SharedWorker, WorldId
from pyucp.cluster.world import World
from pyucp.config.reading import read_settings


def join(*, config: Mapping[str, str] | None = None) -> "JoinedWorld":
    """Become a rank of the job that started this process, once all its ranks have joined; alone, a world of one.

    The launcher may be `pyucp run`, `mpirun` or `srun`. `config` is as for `pyucp.Context`.
    A rank's child process is no rank, so it too gets a world of one.
    The World owns its worker, and is closed at exit if the program forgets.
    """
    place = place_in_job()
    if isinstance(place, RankAssignment):
        return _enter(place, config)
    if place is None or place.size == 1:
        return _enter(None, config)

    # This import loads the whole coordinator, which the ranks of `pyucp run` do not need.
    from pyucp.cluster.joining.other_launchers import temporary_coordinator

    with temporary_coordinator(place, read_settings(config)) as (assignment, needed):
        return _enter(assignment, {**(config or {}), **needed}, supervised=False)


def _enter(
    assignment: RankAssignment | None, config: Mapping[str, str] | None, *, supervised: bool = True
) -> "JoinedWorld":
    """Make a worker, exchange addresses with the other ranks, and return the World. No assignment means one rank."""
    context = pyucp.Context(config)
    try:
        worker = context.create_worker(name=f"rank {assignment.rank if assignment else 0}")
        if assignment is None:
            return JoinedWorld(context, worker, 0, [worker.address], None)
        client = RankClient(assignment, worker.address, worker.explain)
        # The other launcher watches the ranks, and the temporary coordinator is about to close.
        if not supervised:
            client.leave(orderly=True)
        return JoinedWorld(context, worker, assignment.rank, client.addresses, client if supervised else None)
    except BaseException:
        context.close()
        raise


class JoinedWorld(World):
    """This is the World that `join` returns. It owns its context, and tells the coordinator how it ended."""

    def __init__(
        self,
        context: pyucp.Context,
        worker: pyucp.Worker,
        rank: int,
        addresses: Sequence[bytes],
        client: RankClient | None,
    ) -> None:
        # The worker is new on every rank, so the first id is free on all of them.
        self._open(SharedWorker.of(worker), WorldId(0, 0), rank, addresses)
        self._context = context
        self._client = client
        self._pid = os.getpid()
        # An exception from before the join is not this World's failure.
        self._earlier_exception = _uncaught_exception()
        atexit.register(self._close_at_exit)

    @property
    def context(self) -> pyucp.Context:
        """This is the World's context, for `mem_map`. Peers reach only the memory that this context has mapped."""
        return self._context

    def _close_at_exit(self) -> None:
        """Close a World that the program left open, as if a `with` block had ended with the script."""
        # A forked child inherits the exit handler, but is not the rank.
        if os.getpid() == self._pid:
            exception = _uncaught_exception()
            self.__exit__(None, None if exception is self._earlier_exception else exception, None)

    def _release(self, failure: BaseException | None) -> None:
        atexit.unregister(self._close_at_exit)
        if self._client is not None:
            self._client.leave(orderly=failure is None)
        # The context closes as at the end of its own `with` block, so that unfinished requests neither delay nor hide a
        # failure.
        self._context.__exit__(None if failure is None else type(failure), failure, None)


def _uncaught_exception() -> BaseException | None:
    """Return what ended the main program. Python records all but `SystemExit`, which `launching/runner.py` adds."""
    return getattr(sys, "last_value", None)
