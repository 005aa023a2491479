"""Tests that need an RDMA device. `test_guest.py` runs them on Soft-RoCE; `VERBS_DEVICE=mlx5_0:1` runs them here."""

import contextlib
import os

import pytest

import pyucp
from pyucp.testing.libucp import LibucpPeer, find_installs
from tests.interop.peers import VERSIONS_IN_CI
from tests.verbs.device.support import DEVICE, SETTINGS

collect_ignore_glob = [] if DEVICE else ["test_*.py"]


def pytest_generate_tests(metafunc):
    if "install" in metafunc.fixturenames:
        installs = find_installs()
        if os.environ.get("CI"):
            assert {install.version for install in installs} >= set(VERSIONS_IN_CI), "UCX_PREFIX lacks a libucp"
        metafunc.parametrize("install", installs, ids=lambda install: install.version)


@pytest.fixture
def start_peer(install):
    """Starts libucp peers. The test fails if one of them crashes, warns or logs an error."""
    peers = []

    def start(**settings):
        env = {f"UCX_{name}": value for name, value in {**SETTINGS, "RC_RETRY_COUNT": "6", **settings}.items()}
        peers.append(stack.enter_context(LibucpPeer(install, env, timeout=120)))
        return peers[-1]

    with contextlib.ExitStack() as stack:
        yield start
    assert [line for peer in peers for line in peer.complaints()] == []


@pytest.fixture
def start_context():
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(pyucp.Context({**SETTINGS, **settings}))
