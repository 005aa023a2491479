"""Tells a process that was launched as a rank from that rank's children, which inherit its variables.

`pyucp run` knows which process it started, and `runner.py` records the id. Under other launchers the rank is the
process that claimed it (`base/launchers.py`). A child that calls `join` gets a world of one, as it would under plain
`python`. An error would not do: a `multiprocessing` pool starts a new child for each one that fails, without end.
"""

import logging
import os
import sys
from typing import Final

from pyucp.base import launchers
from pyucp.cluster import ticket
from pyucp.cluster.placement import Placement
from pyucp.cluster.runner import RANK_PID
from pyucp.cluster.ticket import Ticket

logger = logging.getLogger("pyucp")

_JOINED: Final = "_PYUCP_JOINED_PID"


def place_in_job() -> Ticket | Placement | None:
    """The rank that this process was launched as, if any."""
    environment, pid = os.environ, str(os.getpid())
    launchers.claim_ranks()
    ancestor = environment.get(RANK_PID, pid)  # the process that has the rank
    found: Ticket | Placement | None = Ticket.from_environment(environment) if ancestor == pid else None
    if found is None:
        claims = {each: launchers.claimant(each, environment) for each in launchers.LAUNCHERS}
        ours = [each for each in claims if claims[each] == pid]
        if pooled := _started_by_multiprocessing():
            # Such a child finds a rank unclaimed if its parent has not yet imported pyucp. But torch starts real ranks
            # with multiprocessing too, from a parent that is no rank.
            below_a_rank = ancestor != pid or environment.get(_JOINED, pid) != pid
            ours = [each for each in ours if each is launchers.TORCHRUN and not below_a_rank]
        # A job that a rank of `pyucp run` starts must not meet at the outer job's coordinator.
        visible = {name: value for name, value in environment.items() if ancestor == pid or name != ticket.COORDINATOR}
        found = Placement.from_environment(visible, ours)
        if found is None and not pooled:
            _warn_of_a_wrapper(ancestor if ancestor != pid else _claimant_of_a_job(claims))
    if found is not None:
        environment[_JOINED] = pid
    return found


def _started_by_multiprocessing() -> bool:
    process = sys.modules.get("multiprocessing.process")
    if process is None:
        return False
    # While a new child imports its parent's script, only this private flag shows what it is.
    return process.parent_process() is not None or getattr(process.current_process(), "_inheriting", False)


def _claimant_of_a_job(claims: dict[launchers.Launcher, str | None]) -> str | None:
    """The ancestor that has claimed a rank in a job of several, if there is one."""
    several = (each for each in claims if os.environ.get(each.size, "1") != "1")
    return next((claims[each] for each in several if claims[each] not in (None, str(os.getpid()))), None)


def _warn_of_a_wrapper(ancestor: str | None) -> None:
    """An ancestor that has the rank and has not joined may have been meant as a wrapper for this process."""
    if ancestor is not None and os.environ.get(_JOINED) != ancestor:
        logger.warning(
            "this process joins a world of one, because its ancestor, process %s, is the rank that was launched;"
            " a wrapper written in Python hands the rank on with os.execv",
            ancestor,
        )
