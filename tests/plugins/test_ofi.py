"""The libfabric plug-in, installed by pip into a folder of its own. It runs in network namespaces that have only lo."""

import ast
import ctypes.util
import importlib
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

PLUGIN = ROOT / "plugins" / "ofi"
PROVIDERS = ["tcp", "udp", "sockets", "shm"]


def providers(*quick):
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in PROVIDERS]


ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def need(condition, what):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    need(sys.platform == "linux" and ctypes.util.find_library("fabric"), "libfabric")
    need(all(map(importlib.util.find_spec, ["pip", "hatchling"])), "pip and hatchling")
    isolates = shutil.which("unshare") and not subprocess.run([*ISOLATED, "true"], capture_output=True).returncode
    need(isolates, "unshare, ip, and the right to make a namespace")
    folder = tmp_path_factory.mktemp("site")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", folder, PLUGIN], check=True)
    return folder


def run(site, *arguments, status=0, **variables):
    env = {**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{site}", "PYTHONFAULTHANDLER": "1", **variables}
    done = subprocess.run(
        [*ISOLATED, sys.executable, *arguments], cwd=ROOT, env=env, capture_output=True, text=True, timeout=110
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def call(site, program, *arguments, **variables):
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        f"from tests.plugins.ofi_programs import {program}; {program}(*{arguments!r})"
    )
    return run(site, "-c", code, **variables)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_provider_passes_check_transport(site, provider):
    report = json.loads(call(site, "conformance", f"Ofi{provider.title()}").stdout)
    passed = {check.rpartition(" ")[2] for check, verdict in report.items() if verdict == "passed"}
    assert passed >= {"ordering", "back_pressure", "flush", "sleeping_and_waking", "lost_peer", "protocol_error"}


@pytest.mark.parametrize(
    "variables",
    [*({"UCX_TLS": f"ofi_{each}"} for each in PROVIDERS), {"UCX_TLS": "ofi", "OFI_PROVIDER": "tcp;ofi_rxm"}],
    ids=[*PROVIDERS, "by name"],
)
def test_the_ring_runs(site, variables):
    done = run(site, "-m", "pyucp", "run", "-n", "2", "examples/ring.py", **variables)
    assert "ring ok" in done.stdout
    assert done.stderr == ""


@pytest.mark.parametrize("provider", providers("tcp", "shm"))
def test_messages_arrive_ctrl_c_stays_pythons_and_no_file_is_left(site, provider):
    code = "import os; print(os.getpid()); from tests.plugins.ofi_programs import operations; operations()"
    done = run(site, "-c", code, UCX_TLS=f"ofi_{provider}")
    assert [name for name in os.listdir("/dev/shm") if name.startswith(f"{int(done.stdout)}:")] == []


@pytest.mark.parametrize("provider", providers("tcp", "shm"))
def test_a_busy_peer_is_waited_for_and_a_killed_one_is_reported(site, provider):
    call(site, "busy_then_killed_peer", UCX_TLS=f"ofi_{provider}")


@pytest.mark.parametrize("provider", providers("tcp")[:-1])
def test_it_binds_to_loopback_until_a_device_is_named_and_then_reaches_another_host(site, provider):
    call(site, "another_host", UCX_TLS=f"ofi_{provider}")


@pytest.mark.parametrize("stride", [19, pytest.param(1, marks=pytest.mark.slow)])
def test_after_an_exception_at_any_place_both_ends_know_and_can_connect_again(site, stride):
    call(site, "interrupted", stride, UCX_TLS="ofi_shm")


def test_tcp_is_taken_under_ofi_rxm_in_whichever_order_libfabric_offers_it(site):
    code = (
        "from pyucp_ofi import libfabric as f; offers = f._all_offers()\n"
        "for order in offers, offers[::-1]: f._all_offers = lambda: order; print(f.find_offers('tcp')['lo'].layers)"
    )
    assert run(site, "-c", code).stdout.split() == ["tcp;ofi_rxm"] * 2


def test_workers_with_different_keys_are_kept_apart(site):
    call(site, "keys", UCX_TLS="ofi_tcp")


def test_forged_repeated_and_malformed_messages(site):
    call(site, "bad_messages")


def test_info_lists_every_provider(site):
    transports = json.loads(run(site, "-m", "pyucp", "info", "-d", "--json").stdout)["transports"]
    devices = {each["name"]: [device["name"] for device in each["devices"]] for each in transports}
    assert [devices[f"ofi_{provider}"] for provider in PROVIDERS] == [["lo"], ["lo"], ["lo"], ["memory"]]


def test_being_installed_changes_no_default_and_loads_no_library(site, tmp_path):
    installed, absent = (json.loads(call(folder, "what_is_used").stdout) for folder in (site, tmp_path))
    assert installed == {"address": absent["address"], "libfabric": False, "modules": ["pyucp_ofi"]}


@pytest.mark.parametrize(("tls", "status"), [("ofi", 1), ("ofi,tcp", 0)], ids=["an error", "a warning"])
def test_a_wrong_provider_lists_the_valid_ones(site, tls, status):
    done = run(site, "-c", "import pyucp; pyucp.Context()", status=status, UCX_TLS=tls, OFI_PROVIDER="tpc")
    listed = re.search("no usable provider 'tpc'. Providers here: (.*)", done.stderr)
    assert set(listed[1].split(", ")) >= set(PROVIDERS)


def test_a_missing_library_is_named(site):
    call(site, "without_the_library", UCX_TLS="ofi_tcp")


def test_a_plug_in_that_fails_to_load_gives_one_warning_and_the_rest_work(site, tmp_path):
    broken = shutil.copytree(site, tmp_path / "site")
    (broken / "pyucp_ofi" / "__init__.py").write_text("raise RuntimeError('half installed')")
    done = call(broken, "what_is_used")
    assert done.stderr.count("ConfigWarning:") == 1
    assert "failed to load: RuntimeError: half installed" in done.stderr


def test_it_imports_only_what_pyucp_exports():
    used = set()
    for path in (PLUGIN / "pyucp_ofi").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert all(alias.name.partition(".")[0] in sys.stdlib_module_names for alias in node.names), path
            elif isinstance(node, ast.ImportFrom):
                if node.module.partition(".")[0] not in (*sys.stdlib_module_names, "pyucp_ofi"):
                    used |= {(node.module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Attribute) and re.fullmatch("_[a-z].*", node.attr):
                assert ast.unparse(node.value) in ("self", "endpoint", "neighbour"), f"{path}: {ast.unparse(node)}"
    packages = "pyucp", "pyucp.transports"
    assert ("pyucp.transports", "Transport") in used
    assert used <= {(package, name) for package in packages for name in importlib.import_module(package).__all__}
