"""From a launcher's environment variables to a World."""

import atexit
import contextlib
import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Self

import attrs

import pyucp
from pyucp.cluster import messages, tags
from pyucp.cluster.messages import COORDINATOR_VARIABLE, JOB_VARIABLE, RANK_VARIABLE, SIZE_VARIABLE, Conversation
from pyucp.cluster.world import World

COORDINATOR_TIMEOUT = 10.0
"""Seconds for what needs the coordinator alone. Waiting for other ranks has no limit."""


def join(*, config: Mapping[str, str] | None = None) -> World:
    """Become a rank of the job that started this process, once all its ranks have joined; alone, a world of one.

    `config` is as for `pyucp.Context`. The World owns its worker, and is closed at exit if the program forgets.
    """
    ticket = Ticket.from_environment(os.environ)
    context = pyucp.Context(config)
    try:
        worker = context.create_worker(name=f"rank {ticket.rank if ticket else 0}")
        if ticket is None:
            return JoinedWorld(context, worker, 0, [worker.address], None)
        membership = Membership(ticket, worker.address)
        return JoinedWorld(context, worker, ticket.rank, membership.addresses, membership)
    except BaseException:
        context.close()
        raise


@attrs.frozen
class Ticket:
    """What `pyucp run` tells a rank."""

    rank: int
    size: int
    host: str
    port: int
    job: str = attrs.field(repr=False)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self | None:
        names = (RANK_VARIABLE, SIZE_VARIABLE, COORDINATOR_VARIABLE, JOB_VARIABLE)
        missing = [name for name in names if name not in environment]
        if len(missing) == len(names):
            return None
        if missing:
            raise pyucp.ConfigError(
                f"the environment has some of a job's variables but not {', '.join(missing)}; "
                "start the script with `pyucp run`, or unset the others to run it alone"
            )
        size = _number(SIZE_VARIABLE, environment[SIZE_VARIABLE], 1, tags.MAX_SIZE)
        rank = _number(RANK_VARIABLE, environment[RANK_VARIABLE], 0, size - 1)
        host, _, port = environment[COORDINATOR_VARIABLE].rpartition(":")
        if not host:
            raise pyucp.ConfigError(f"{COORDINATOR_VARIABLE} is {environment[COORDINATOR_VARIABLE]!r}, not HOST:PORT")
        job = environment[JOB_VARIABLE]
        return cls(rank, size, host, _number(f"the port in {COORDINATOR_VARIABLE}", port, 1, 65535), job)

    def to_environment(self) -> dict[str, str]:
        return {
            RANK_VARIABLE: str(self.rank),
            SIZE_VARIABLE: str(self.size),
            COORDINATOR_VARIABLE: f"{self.host}:{self.port}",
            JOB_VARIABLE: self.job,
        }


def _number(name: str, text: str, lowest: int, highest: int) -> int:
    with contextlib.suppress(ValueError):
        if lowest <= int(text) <= highest:
            return int(text)
    raise pyucp.ConfigError(f"{name} is {text!r}, not a number from {lowest} to {highest}")


class Membership:
    """A rank's connection to the coordinator, from joining to leaving."""

    def __init__(self, ticket: Ticket, address: bytes) -> None:
        failure = f"rank {ticket.rank} could not join the job at {ticket.host}:{ticket.port}"
        try:
            self._conversation = Conversation(socket.create_connection((ticket.host, ticket.port), COORDINATOR_TIMEOUT))
        except OSError as error:
            raise pyucp.Unreachable(f"{failure}: {error}; is its `pyucp run` still running?") from None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._conversation.close)
            try:
                self.addresses = self._exchange(ticket, address)
            except pyucp.UcpError as error:
                raise type(error)(f"{failure}: {error}") from None
            except OSError as error:
                raise pyucp.ConnectionReset(f"{failure}: {error}") from None
            on_failure.pop_all()

    def _exchange(self, ticket: Ticket, address: bytes) -> list[bytes]:
        self._conversation.say("join", job=ticket.job, rank=ticket.rank, address=address.hex())
        self._conversation.connection.settimeout(None)
        welcome = self._conversation.expect("welcome", limit=ticket.size * messages.MAX_MESSAGE)
        addresses = [messages.parse_address(text) for text in messages.field(welcome, "addresses", list)]
        if len(addresses) != ticket.size:
            raise pyucp.ProtocolError(f"the job has {len(addresses)} ranks, but {SIZE_VARIABLE} is {ticket.size}")
        return addresses

    def leave(self, *, orderly: bool) -> None:
        # If the coordinator has gone, the job is being stopped and there is nobody to tell.
        with contextlib.closing(self._conversation), contextlib.suppress(OSError, pyucp.UcpError):
            self._conversation.connection.settimeout(COORDINATOR_TIMEOUT)
            self._conversation.say("leave", orderly=orderly)
            self._conversation.expect("noted")


class JoinedWorld(World):
    """A World that owns its context, and tells the launcher how it ended."""

    def __init__(
        self,
        context: pyucp.Context,
        worker: pyucp.Worker,
        rank: int,
        addresses: Sequence[bytes],
        membership: Membership | None,
    ) -> None:
        super().__init__(worker, rank, addresses)
        self._context = context
        self._membership = membership
        self._pid = os.getpid()
        self._earlier_exception = _uncaught_exception()
        atexit.register(self._close_at_exit)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:  # a forked child inherits the handler, but is not the rank
            exception = _uncaught_exception()
            self.__exit__(None, None if exception is self._earlier_exception else exception, None)

    def _release(self, failure: BaseException | None) -> None:
        atexit.unregister(self._close_at_exit)
        if self._membership is not None:
            self._membership.leave(orderly=failure is None)
        # As if the context's own block had ended: a failure is neither held up nor hidden by what is left over.
        self._context.__exit__(None if failure is None else type(failure), failure, None)


def _uncaught_exception() -> BaseException | None:
    """What ended the main program. Python records all but `SystemExit`, which `runner.py` adds."""
    return getattr(sys, "last_value", None)
