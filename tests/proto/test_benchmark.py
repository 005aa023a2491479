"""The benchmark of forced protocols runs. No figure is judged here."""

import json
import subprocess
import sys

from tests.support import ROOT


def test_each_size_is_timed_with_every_protocol_that_can_send_it():
    flags = ["--tls", "tcp", "--rounds", "1", "--smallest", "4096", "--largest", "8192", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.protocols", *flags], cwd=ROOT, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    small, large = json.loads(done.stdout)["tcp"]
    assert small["microseconds"].keys() - large["microseconds"].keys() == {"short", "bcopy"}
    assert {"default", "multi/zcopy", "rndv/am/zcopy", "rndv/put"} <= large["microseconds"].keys()
    assert "rndv/get" not in large["microseconds"]
