"""Under the libucp profile, `pyucp info -e` prints the tables of the real `ucx_info -e`."""

import os
import random
import re
import subprocess

import pytest
from click.testing import CliRunner

from pyucp.cli import main
from tests.support import TIMEOUT

RELEASE = (1, 22)
PLACEMENTS = {"tcp": "intra", "posix": "intra", "posix,cma": "intra", "self": "self"}


@pytest.fixture(scope="module")
def ucx_info(install):
    if install.release[:2] != RELEASE:
        pytest.skip("the profile is that of libucp 1.22")
    return install.program("ucx_info")


def tables(text):
    """The ranges, descriptions and lanes under each title."""
    found = {}
    for line in text.splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) == 1 and " from " in cells[0]:
            rows = found[cells[0]] = []
        elif len(cells) == 3 and cells[0] != "Range":
            rows.append(cells)
    return found


def lanes(text):
    """libucp names a wireup lane only where it has not the `am` lane to fall back on."""
    found = re.findall(r"lane\[\d+\]: +(?:\d+:)?(\w+/\w+)(?:.* seg \d+)?(.*)", text)
    return {device: set(types.split()) - {"wireup"} for device, types in found}


def random_settings(seed, transports):
    pick = random.Random(f"{seed} {transports}")

    def threshold():
        return pick.choice(["0", "inf", f"{2 ** pick.randrange(10)}k", str(int(2 ** pick.uniform(0, 21)))])

    choices = {
        "RNDV_THRESH": lambda: pick.choice([threshold(), f"intra:{threshold()},inter:{threshold()}"]),
        "ZCOPY_THRESH": threshold,
        "BCOPY_THRESH": threshold,
        "RNDV_SEND_NBR_THRESH": lambda: str(int(2 ** pick.uniform(4, 21))),
        "RNDV_SCHEME": lambda: pick.choice(["am", "get_zcopy", "put_zcopy", "rkey_ptr"]),
        "RNDV_PERF_DIFF": lambda: str(pick.randrange(40)),
        "BCOPY_BW": lambda: f"{pick.randrange(500, 40_000)}MBs",
        "TCP_TX_SEG_SIZE": lambda: f"{pick.randrange(1, 65)}k" if transports == "tcp" else None,
    }
    drawn = {name: draw() for name, draw in choices.items() if pick.random() < 0.4}
    return {name: value for name, value in drawn.items() if value is not None}


def compare(ucx_info, transports, settings, features="t"):
    arguments = ["-e", "-u", features, "-P", PLACEMENTS[transports]]
    variables = {f"UCX_{name}": value for name, value in {"TLS": transports, "NET_DEVICES": "lo", **settings}.items()}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("UCX_")}
    real = subprocess.run(
        [ucx_info, *arguments], env=inherited | variables, capture_output=True, text=True, timeout=TIMEOUT, check=True
    ).stdout
    ours = CliRunner().invoke(
        main, ["info", *arguments], env={**variables, "PYUCP_COST_PROFILE": "libucp"}, catch_exceptions=False
    )
    assert tables(real), real
    assert tables(ours.stdout) == tables(real), settings
    assert lanes(ours.stdout) == lanes(real), settings


@pytest.mark.parametrize("transports", PLACEMENTS)
def test_the_tag_tables_under_seeded_random_settings(ucx_info, transports):
    for seed in range(25):
        compare(ucx_info, transports, random_settings(seed, transports))


@pytest.mark.slow
@pytest.mark.parametrize("transports", PLACEMENTS)
def test_the_tag_tables_under_many_more_settings(ucx_info, transports):
    for seed in range(25, 200):
        compare(ucx_info, transports, random_settings(seed, transports))


@pytest.mark.parametrize("features", ["t", "m"])
@pytest.mark.parametrize("transports", PLACEMENTS)
def test_the_default_tables(ucx_info, transports, features):
    compare(ucx_info, transports, {}, features)


@pytest.mark.parametrize("protocols", ["egr/multi/bcopy", "^*zcopy*", "^egr/short"])
def test_a_choice_of_protocols(ucx_info, protocols):
    compare(ucx_info, "tcp", {"PROTOS": protocols})
