"""The benchmark harness runs, and its arithmetic is right. No figure is judged here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.rank import check, pattern
from benchmarks.summary import Outcome, summarize
from benchmarks.workloads import WORKLOADS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux only")
KEYS = [workload.key for workload in WORKLOADS]


def benchmark(*flags, **settings):
    command = [sys.executable, "-m", "benchmarks", "--quick", *flags]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=os.environ | settings, capture_output=True, text=True, timeout=110
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_quick_run_measures_every_contender():
    summary = json.loads(benchmark("--json"))

    stock = summary["contenders"]["ucx_perftest"]
    assert stock["status"] == "ok" or not os.environ.get("CI"), stock["note"]
    rivals = ["socket", "ucx_perftest"] if stock["status"] == "ok" else ["socket"]
    assert list(summary["ratios"]) == rivals
    for rival in rivals:
        for key in KEYS:
            ours, theirs = summary["medians"]["pyucp"][key], summary["medians"][rival][key]
            assert summary["ratios"][rival][key]["median"] == pytest.approx(ours / theirs)
            assert min(ours, theirs) > 0


def test_missing_contender_is_skipped_with_the_reason(tmp_path):
    table = benchmark("--only", "socket", "--only", "ucx_perftest", UCX_PREFIX=str(tmp_path))

    assert "ucx_perftest: skipped: no ucx_perftest in $UCX_PREFIX/bin" in table
    (row,) = (line.split() for line in table.splitlines() if line.startswith("socket "))
    assert len(row) == 1 + len(WORKLOADS)


def test_ratios_are_taken_within_each_round():
    def outcome(*figures):
        return Outcome(rounds=[dict.fromkeys(KEYS, figure) for figure in figures])

    summary = summarize({"pyucp": outcome(2, 30, 8), "socket": outcome(1, 10, 16), "other": Outcome("failed", "why")})

    assert summary["medians"] == {"pyucp": dict.fromkeys(KEYS, 8), "socket": dict.fromkeys(KEYS, 10)}
    assert summary["ratios"] == {"socket": {key: {"median": 2, "min": 0.5, "max": 3} for key in KEYS}}


def test_one_wrong_byte_fails_a_contender():
    received = pattern(1 << 20)
    check(received)
    received[-1] ^= 1
    with pytest.raises(SystemExit, match="not the bytes sent"):
        check(received)
