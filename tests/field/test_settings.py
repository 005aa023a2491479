"""Field case 17, a slip in the settings, as a program meets it; and what a worker listens on."""

import os
import re
import shutil
import subprocess

import pytest

from tests.field import programs
from tests.support import Child

CLUSTER_PROFILE = {
    "UCX_TLS": "rc,ud,sm,self,tcp,cuda_copy",
    "UCX_IB_GID_INDEX": "3",
    "UCX_RC_MLX5_TX_QUEUE_LEN": "256",
    "UCX_CUDA_IPC_CACHE": "n",
    "UCX_MEMTYPE_CACHE": "n",
}


@pytest.mark.parametrize(
    ("env", "conf", "outcome", "warning"),
    [
        ({"UCX_RNDV_TRESH": "8k"}, "", "<Worker", "UCX_RNDV_TRESH.*Did you mean UCX_RNDV_THRESH"),
        ({}, "UCX_RNDV_TRESH=8k", "<Worker", r"ucx\.conf line 1.*Did you mean UCX_RNDV_THRESH"),
        ({"UCX_RNDV_THRESH": "8KiB"}, "", "UCX_RNDV_THRESH=8KiB, from the environment.*It takes.*8k", None),
        ({}, "UCX_RNDV_THRESH=8KiB", r"8KiB, from .*ucx\.conf line 1", None),
        ({"UCX_TLS": "tpc"}, "", "UCX_TLS=tpc.*no transport.*tcp", "Did you mean 'tcp'"),
        ({"UCX_TLS": "tcp,^self"}, "", "<Worker.* on tcp/lo>", r"\^ goes first"),
        ({"UCX_SHM_DEVICES": "posix"}, "", "<Worker", "'posix' is a transport, not a device"),
        ({"UCX_NET_DEVICES": "nosuch0"}, "", "no device is left.*UCX_NET_DEVICES=nosuch0", "'nosuch0'.*Available.*lo"),
        (CLUSTER_PROFILE, "", "<Worker", None),
    ],
)
def test_field_case_17_a_slip_is_named_once_with_its_source(tmp_path, env, conf, outcome, warning):
    (tmp_path / "ucx.conf").write_text(conf)
    with Child(programs.make_a_context, env=env, cwd=tmp_path) as child:
        assert re.search(outcome, child.hear())
        warnings = re.findall("ConfigWarning: (.*)", child.stderr)
    assert len(warnings) == (warning is not None), warnings
    assert warning is None or re.search(warning, warnings[0])


@pytest.fixture(scope="module")
def in_own_network():
    """A command prefix: a new network namespace, with loopback and a device that leads nowhere."""
    setup = (
        "ip link set lo up && ip link add v0 type veth peer name v1 && ip address add 192.0.2.1/24 dev v0"
        " && ip link set v0 up && ip link set v1 up"
        ' && until ip link show v0 | grep -q "state UP"; do sleep 0.01; done && exec "$@"'
    )
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", setup, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs unshare, ip, and the right to make a namespace")
    return prefix


@pytest.mark.parametrize(
    ("devices", "hosts"), [(None, ["127.0.0.1"]), ("v0", ["192.0.2.1"]), ("all", ["127.0.0.1", "192.0.2.1"])]
)
def test_a_worker_listens_on_loopback_alone_until_asked_for_more(in_own_network, devices, hosts):
    with Child(programs.report_listening_hosts, env={"UCX_NET_DEVICES": devices}, prefix=in_own_network) as child:
        assert child.hear() == hosts
        child.finish()
