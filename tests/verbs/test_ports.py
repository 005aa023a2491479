"""Discovery, on copies of sysfs. Soft-RoCE has only one port, and no InfiniBand."""

import os
import subprocess
import sys

import pytest

from pyucp import ConfigError, Unsupported
from pyucp.config.reading import read_settings
from pyucp.transports.registry import survey
from pyucp.transports.verbs import transport
from pyucp.transports.verbs.ports import usable_ports

LINK_LOCAL = "fe80:0000:0000:0000:0002:c903:00a1:b2c3"
IPV4 = "0000:0000:0000:0000:0000:ffff:c000:0201"
EMPTY = ":".join(["0000"] * 8)
ROCE_GIDS = [(LINK_LOCAL, "IB/RoCE v1"), (LINK_LOCAL, "RoCE v2"), (IPV4, "IB/RoCE v1"), (IPV4, "RoCE v2"), (EMPTY, "")]


@pytest.fixture
def add_port(tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "SYSFS", str(tmp_path))
    monkeypatch.setattr(transport, "DEVICE_FILES", str(tmp_path))

    def add(device, link_layer="Ethernet", gids=ROCE_GIDS, state="4: ACTIVE", node_type="1: CA", pkeys=("0xffff",)):
        files = {"state": state, "link_layer": link_layer, "rate": "100 Gb/sec (4X EDR)", "lid": "0x1a"}
        files |= {f"pkeys/{index}": key for index, key in enumerate(pkeys)} | {"../../node_type": node_type}
        for index, (gid, kind) in enumerate(gids):
            files |= {f"gids/{index}": gid, f"gid_attrs/types/{index}": kind}
        for name, text in files.items():
            path = (tmp_path / device / "ports/1" / name).resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")

    return add


def attach(mtu=5, routed=False, works=lambda gid: True, **config):
    return usable_ports(transport.SYSFS)[0].attach(read_settings(config), mtu, routed, works)


def why_absent():
    return next(finding.absent for finding in survey(read_settings()) if finding.name == "rc_verbs")


def test_roce_takes_the_ipv4_gid_of_version_2_unless_told(add_port):
    add_port("mlx5_0")
    assert [(port.name, port.bandwidth) for port in usable_ports(transport.SYSFS)] == [("mlx5_0:1", 12.5e9)]
    assert (attach().gid_index, str(attach().address)) == (3, "192.0.2.1 (RoCE v2)")
    assert str(attach(IB_GID_INDEX="0").address) == "fe80::2:c903:a1:b2c3 (RoCE v1)"
    with pytest.raises(ConfigError, match=r"INDEX=4.*no GID of mlx5_0:1. It has 0 .* 3 \(192.0.2.1, RoCE v2\)\.$"):
        attach(IB_GID_INDEX="4")


def test_a_gid_that_does_not_work_is_passed_over_unless_it_is_named(add_port):
    add_port("mlx5_0")
    assert attach(works=lambda gid: gid.index != 3).gid_index == 1
    assert attach(works=lambda gid: gid.index != 3, IB_GID_INDEX="3").gid_index == 3
    assert attach(works=lambda gid: False).gid_index == 3


def test_the_traffic_class_is_chosen_as_libucp_chooses_it(add_port, tmp_path):
    add_port("mlx5_0")
    assert (attach().traffic_class, attach(IB_GID_INDEX="0").traffic_class) == (106, 0)
    (folder := tmp_path / "mlx5_0/tc/1").mkdir(parents=True)
    (folder / "traffic_class").write_text("Global tclass=162\n")
    assert (attach().traffic_class, attach(IB_TRAFFIC_CLASS="0").traffic_class) == (162, 0)


def test_infiniband_goes_by_lid_and_by_gid_where_it_must(add_port):
    add_port("mlx5_0", "InfiniBand", [(LINK_LOCAL, "IB/RoCE v1")], pkeys=["0x7fff", "0x8000", "0x8002"])
    assert (attach().partition_index, attach().address.pack().hex()) == (2, "041a000280")
    assert attach(mtu=4, routed=True).address.pack().hex() == "461a000002c90300a1b2c3040280"


def test_each_unusable_port_gives_its_reason(add_port):
    add_port("a", state="1: DOWN")
    add_port("b", node_type="4: RNIC")
    add_port("c", gids=[(EMPTY, "")])
    with pytest.raises(Unsupported, match="a:1 is down; b:1 is neither InfiniBand nor RoCE; c:1 has no GID"):
        usable_ports(transport.SYSFS)


def test_info_says_what_is_missing(add_port, monkeypatch, tmp_path):
    assert "no RDMA device" in why_absent()
    add_port("mlx5_0")
    monkeypatch.setitem(sys.modules, "pyverbs", None)
    assert "mlx5_0:1 cannot be opened without pyverbs: install your distribution's python3-pyverbs" in why_absent()
    monkeypatch.setattr(transport, "DEVICE_FILES", str(tmp_path / "absent"))
    assert "A container must be given it" in why_absent()


def test_a_worker_that_does_not_ask_for_verbs_imports_next_to_nothing_of_it():
    program = "import sys, pyucp; pyucp.Context().create_worker(); print(*(m for m in sys.modules if 'verbs' in m))"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not [name for name in loaded if name.startswith("pyverbs")]
    if not os.path.isdir(transport.SYSFS):
        assert set(loaded) == {"pyucp.transports.verbs", "pyucp.transports.verbs.transport"}
