"""A job of numbered processes that exchange tagged messages.

The World communicates through pyucp's public interface alone.

A rank's World:
    world.py        its public methods
    peers.py        endpoints, and which ranks have gone
    sharing.py      what the Worlds of one worker share
    mailbox.py      receives and probes
    tags.py         source and tag in one UCP tag
    arrays.py       dtype and shape on the wire
    operands.py     what may be given as an array, and how a number comes back
    rounds.py       runs a collective, and spreads its failure
    meeting.py      how every collective starts, and a job ends
    collectives.py  broadcast, allreduce and the rest
    arithmetic.py   the operations of a reduction, and overflow
    patterns.py     how their large arrays move

How a rank joins:
    bootstrap.py    `join`: from the environment to a World
    ticket.py       what `pyucp run` tells a rank
    placement.py    what other launchers tell it
    descent.py      whether it is the rank, or only a child of it
    foreign.py      joining under other launchers
    membership.py   its connection to the coordinator

The coordinator:
    coordinator.py  the job's one port
    messages.py     what is said on it
    network.py      where it listens, and which devices the job uses
    exchange.py     hands out the workers' addresses
    supervisor.py   starts and ends the job, for the launchers
    muster.py       which machines have come
    roster.py       who has joined and exited, and whose fault a failure is

The launcher:
    launcher.py     `pyucp run` on one machine
    node.py         its side of the talk with the supervisor
    line.py         the connection that carries that
    processes.py    starts and stops the ranks
    spares.py       its end of the forker
    forker.py       on Linux, imports pyucp once and forks the ranks
    output.py       forwards their lines
    recordings.py   collects their traces
    runner.py       the first code of a rank's process
    guardian.py     stops the ranks if the launcher is killed
    diagnosis.py    `pyucp doctor`

dask/ is Dask's pyucp:// backend, which needs no World.
"""

from typing import TYPE_CHECKING

from pyucp.base.exports import on_first_use

if TYPE_CHECKING:
    from pyucp.cluster.joining.bootstrap import join
    from pyucp.cluster.messages.receives import ReceivedArray, RecvInfo
    from pyucp.cluster.messages.tags import ANY
    from pyucp.cluster.world import World
else:
    __getattr__, __dir__ = on_first_use(
        globals(),
        {
            "joining.bootstrap": "join",
            "messages.receives": "ReceivedArray RecvInfo",
            "messages.tags": "ANY",
            "world": "World",
        },
    )

__all__ = ["ANY", "ReceivedArray", "RecvInfo", "World", "join"]
