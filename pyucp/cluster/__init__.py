"""A job of numbered processes that exchange tagged messages, built on pyucp's public interface alone.

world.py        ranks, send and receive             a rank's side
tags.py         source and tag in one UCP tag
meeting.py      the barrier, which also ends a job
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
from pyucp.cluster.world import ANY, RecvInfo, World

__all__ = ["ANY", "RecvInfo", "World", "join"]
