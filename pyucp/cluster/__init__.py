"""A job of numbered processes that exchange tagged messages, built on pyucp's public interface alone.

world.py        the World's public methods          a rank's side
peers.py        endpoints, and which ranks have gone
mailbox.py      receives and probes
arrays.py       dtype and shape on the wire
rounds.py       runs a collective, and spreads its failure
tags.py         source and tag in one UCP tag
meeting.py      how every collective starts, and a job ends
collectives.py  broadcast, allreduce and the rest
patterns.py     how their large arrays move
dask/           the pyucp:// backend for Dask
bootstrap.py    `join`: from the environment to a World
messages.py     what a rank and the coordinator say to each other
coordinator.py  hands out the workers' addresses    the launcher's side
roster.py       who has joined and exited, and whose fault a failure is
launcher.py     `pyucp run`: starts, watches and stops the ranks
output.py       forwards their lines
runner.py       the first code of a rank's process  programs that the launcher starts
guardian.py     stops the ranks if the launcher is killed
"""

from pyucp.cluster.bootstrap import join
from pyucp.cluster.mailbox import ReceivedArray, RecvInfo
from pyucp.cluster.tags import ANY
from pyucp.cluster.world import World

__all__ = ["ANY", "ReceivedArray", "RecvInfo", "World", "join"]
