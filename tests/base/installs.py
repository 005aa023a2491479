"""The installs of real UCX that settings and addresses are compared with."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

_ON_PATH = shutil.which("ucx_info")
_PREFIXES = [Path(prefix) for prefix in os.environ.get("UCX_PREFIX", "").split(":") if prefix]

each_install = pytest.mark.parametrize("prefix", _PREFIXES or [_ON_PATH and Path(_ON_PATH).parents[1]], ids=str)


def require(prefix):
    if prefix is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("UCX is not installed; UCX_PREFIX names an install")


def output_of(*command, **variables):
    """Run a UCX program with its defaults, on loopback alone."""
    environment = {name: text for name, text in os.environ.items() if not name.startswith("UCX_")}
    environment |= {"UCX_NET_DEVICES": "lo", "UCX_LOG_FILE": "stderr", **variables}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout
