"""Whose fault a failed job is, for orders of events that real processes give only by chance."""

import signal

import pytest

import pyucp
from pyucp.cluster.roster import PATIENCE, Failure, Roster


def joined(size):
    roster = Roster(size)
    for rank in range(size):
        roster.join(rank, b"address")
    return roster


def test_ranks_that_close_and_exit_are_no_failure_however_far_apart():
    roster = joined(2)
    roster.leave(0, orderly=True)
    roster.exit(0, 0, now=0)
    assert roster.failure(now=1000) is None


def test_a_signal_gives_the_status_that_a_shell_would():
    roster = joined(2)
    roster.exit(1, -signal.SIGTERM, now=0)
    assert roster.failure(now=0) == Failure("rank 1 was killed by SIGTERM", 143)


def test_the_first_to_raise_is_the_cause_though_its_victim_exits_sooner():
    roster = joined(3)
    roster.leave(2, orderly=False)
    roster.leave(0, orderly=False)
    roster.exit(0, 1, now=0)
    assert roster.failure(now=0) is None
    assert roster.failure(now=PATIENCE) == Failure("rank 0 exited with status 1", 1)
    roster.exit(2, 7, now=1)
    assert roster.failure(now=1) == Failure("rank 2 exited with status 7", 7)


def test_an_exit_before_joining_fails_the_job_only_once_another_rank_joins():
    roster = Roster(2)
    roster.exit(1, 0, now=0)
    assert roster.failure(now=100) is None
    roster.join(0, b"address")
    assert roster.failure(now=100) == Failure("rank 1 exited without joining, while rank 0 waits in join()", 1)


def test_an_exit_without_closing_fails_the_job_only_if_others_stay():
    roster = joined(2)
    roster.exit(1, 0, now=0)
    assert roster.failure(now=0) is None
    assert "rank 1 exited without closing" in roster.failure(now=PATIENCE).reason
    roster.exit(0, 0, now=1)
    assert roster.failure(now=PATIENCE) is None


def test_a_rank_that_vanished_with_status_0_is_named_before_its_victim():
    roster = joined(2)
    roster.exit(1, 0, now=0)
    roster.leave(0, orderly=False)
    roster.exit(0, 5, now=0)
    assert roster.failure(now=0) == Failure(
        "rank 1 exited without closing its World, and rank 0 exited with status 5", 5
    )


def test_a_rank_joins_again_only_after_an_orderly_close():
    roster = joined(2)
    with pytest.raises(pyucp.Rejected, match="joined already"):
        roster.join(0, b"second")
    roster.leave(0, orderly=True)
    assert roster.join(0, b"second") == {0: b"second"}
    roster.leave(1, orderly=False)
    with pytest.raises(pyucp.Rejected, match="by an exception"):
        roster.join(1, b"second")
