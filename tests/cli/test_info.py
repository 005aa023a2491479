import json
import re

import pytest
from click.testing import CliRunner

from pyucp.base.version import __version__
from pyucp.cli import main
from pyucp.config.settings import VARIABLES


def info(*flags, **variables):
    result = CliRunner().invoke(main, ["info", *flags], env=variables, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_version_shows_even_when_a_setting_is_bad():
    assert info("-v", UCX_RNDV_THRESH="8KiB").startswith(f"# Version {__version__}\n")


def test_devices_are_listed_whatever_the_settings_select():
    text = info("-d", UCX_TLS="self", UCX_NET_DEVICES="absent0")
    assert all(line.startswith("#") for line in text.splitlines())
    assert {"self", "tcp"} <= set(re.findall(r"Transport: (\w+)", text))
    assert "reach: this host only" in text


def test_a_devices_limits_follow_the_settings():
    assert "am_bcopy: <= 32K" in info("-d", UCX_TCP_TX_SEG_SIZE="32k")


def test_each_setting_shows_its_value_and_source(tmp_path, monkeypatch):
    """Field case 17: a forgotten ucx.conf in the current directory can be found."""
    (tmp_path / "ucx.conf").write_text("UCX_RNDV_THRESH=8k\nUCX_TLS=self\n")
    monkeypatch.chdir(tmp_path)
    lines = info("-c", UCX_TLS="tcp").splitlines()
    shown = {m[1]: (m[2], m[3]) for line in lines if (m := re.fullmatch(r"(\w+)=(\S*) +# from (.*)", line))}
    assert list(shown) == list(VARIABLES.values())
    assert shown["UCX_TLS"] == ("tcp", "the environment")
    assert shown["UCX_PROTOS"] == ("all", "the default")
    assert shown["UCX_RNDV_THRESH"][0] == "8k"
    assert "ucx.conf" in shown["UCX_RNDV_THRESH"][1]


def test_the_full_form_only_adds_comments():
    full = info("-f").splitlines()
    assert [line for line in full if line and not line.startswith("#")] == info("-c").splitlines()
    assert sum(line.startswith("# syntax: ") for line in full) == len(VARIABLES)


def test_json_holds_the_parts_asked_for():
    assert list(json.loads(info("-d", "--json"))) == ["transports"]
    document = json.loads(info("-vdc", "--json", UCX_RNDV_THRESH="1m"))
    assert document["version"]["pyucp"] == __version__
    (tcp,) = (transport for transport in document["transports"] if transport["name"] == "tcp")
    assert tcp["absent"] is None
    assert any(not device["exposed"] and "am_bcopy" in device["capabilities"] for device in tcp["devices"])
    (setting,) = (setting for setting in document["settings"] if setting["variable"] == "UCX_RNDV_THRESH")
    assert (setting["value"], setting["source"], setting["default"]) == ("1m", "the environment", "auto")


@pytest.mark.parametrize("flags", [[], ["--json"], ["-x"]])
def test_asking_for_nothing_is_wrong_usage(flags):
    result = CliRunner().invoke(main, ["info", *flags])
    assert (result.exit_code, result.stdout) == (2, "")
    assert "Usage:" in result.stderr


@pytest.mark.parametrize(("placement", "device"), [("self", "self/memory"), ("intra", "tcp/lo"), ("inter", "tcp/lo")])
def test_an_endpoint_shows_its_lanes_and_a_table_for_each_feature(placement, device):
    settings = {"UCX_TLS": "self,tcp", "UCX_RNDV_THRESH": "100k"}
    text = info("-e", "-u", "tse", "-P", placement, **settings)
    assert re.search(rf"lane\[0\]: {device} .*am.* keepalive", text)
    assert re.search(r"100K\.\.\w+ \| \(\?\) rendezvous", text)
    tags, streams = json.loads(info("-e", "-u", "ts", "-P", placement, "--json", **settings))["endpoint"]["tables"]
    assert (tags["ranges"][0]["first"], tags["ranges"][-1]["last"]) == (0, None)
    assert "stream" in streams["title"]


@pytest.mark.parametrize("devices", [(), ("--device", "latency=2us")])
@pytest.mark.parametrize(("placement", "threshold"), [("intra", "10K"), ("inter", "20K")])
def test_the_peer_is_on_this_node_or_another_as_asked(placement, threshold, devices):
    flags = "-e", "-u", "t", "-P", placement, *devices
    text = info(*flags, UCX_RNDV_THRESH="intra:10k,inter:20k")
    assert set(re.findall(r"\w+-node", text)) == {f"{placement}-node"}
    assert re.search(rf"{threshold}\.\.\w+ \| \(\?\) rendezvous", text)


@pytest.mark.parametrize(
    ("flags", "settings", "complaint"),
    [
        (["-e", "-u", "tx"], {}, "not 'x'"),
        (["-v", "-P", "self"], {}, "go with -e"),
        (["-e", "-P", "intra"], {"UCX_TLS": "self"}, "no transport reaches"),
    ],
)
def test_an_endpoint_that_cannot_be_shown_is_a_clear_error(flags, settings, complaint):
    result = CliRunner().invoke(main, ["info", *flags], env=settings, catch_exceptions=False)
    assert result.exit_code != 0
    assert complaint in result.output
