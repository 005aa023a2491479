"""Whose fault a failed job is, for orders of events that real processes give only by chance."""

import signal

import pytest

import pyucp
from pyucp.cluster.control.rank_table import EXIT_TIMEOUT, Failure, RankTable


def joined(size):
    rank_table = RankTable(size)
    for rank in range(size):
        rank_table.join(rank, b"address")
    return rank_table


def test_ranks_that_close_and_exit_are_no_failure_however_far_apart():
    rank_table = joined(2)
    rank_table.leave(0, orderly=True)
    rank_table.exit(0, 0, now=0)
    assert rank_table.failure(now=1000) is None


def test_a_signal_gives_the_status_that_a_shell_would():
    rank_table = joined(2)
    rank_table.exit(1, -signal.SIGTERM, now=0)
    assert rank_table.failure(now=0) == Failure("rank 1 was killed by SIGTERM", 143)


def test_the_first_to_raise_is_the_cause_though_its_victim_exits_sooner():
    rank_table = joined(3)
    rank_table.leave(2, orderly=False)
    rank_table.leave(0, orderly=False)
    rank_table.exit(0, 1, now=0)
    assert rank_table.failure(now=0) is None
    assert rank_table.failure(now=EXIT_TIMEOUT) == Failure("rank 0 exited with status 1", 1)
    rank_table.exit(2, 7, now=1)
    assert rank_table.failure(now=1) == Failure("rank 2 exited with status 7", 7)


def test_an_exit_before_joining_fails_the_job_only_once_another_rank_joins():
    rank_table = RankTable(2)
    rank_table.exit(1, 0, now=0)
    assert rank_table.failure(now=100) is None
    rank_table.join(0, b"address")
    assert rank_table.failure(now=100) == Failure("rank 1 exited without joining, while rank 0 waits in join()", 1)


def test_an_exit_without_closing_fails_the_job_only_if_others_stay():
    rank_table = joined(2)
    rank_table.exit(1, 0, now=0)
    assert rank_table.failure(now=0) is None
    assert "rank 1 exited without closing" in rank_table.failure(now=EXIT_TIMEOUT).reason
    rank_table.exit(0, 0, now=1)
    assert rank_table.failure(now=EXIT_TIMEOUT) is None


def test_a_rank_that_vanished_with_status_0_is_named_before_its_victim():
    rank_table = joined(2)
    rank_table.exit(1, 0, now=0)
    rank_table.leave(0, orderly=False)
    rank_table.exit(0, 5, now=0)
    assert rank_table.failure(now=0) == Failure(
        "rank 1 exited without closing its World, and rank 0 exited with status 5", 5
    )


def test_a_rank_joins_again_only_after_an_orderly_close():
    rank_table = joined(2)
    with pytest.raises(pyucp.Rejected, match="joined already"):
        rank_table.join(0, b"second")
    rank_table.leave(0, orderly=True)
    assert rank_table.join(0, b"second") == {0: b"second"}
    rank_table.leave(1, orderly=False)
    with pytest.raises(pyucp.Rejected, match="by an exception"):
        rank_table.join(1, b"second")
