"""Fixtures for the tests against real libucp. `UCX_PREFIX` lists the installs, separated by colons."""

import contextlib
import os

import pytest

import pyucp
from pyucp.testing.libucp import LibucpPeer
from tests.interop.peers import Pair, install_params
from tests.interop.stock import Sandbox


@pytest.fixture(scope="session", params=install_params())
def install(request):
    """Each libucp in turn. A missing one is skipped on a user's machine, and a failure in CI."""
    if isinstance(request.param, str):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(request.param)
    return request.param


@pytest.fixture
def start_peer(install):
    """Starts libucp peers, as `start_peer(TLS="tcp")`. The test fails if one of them crashes, warns or logs an error.

    `tolerate` lists pieces of the complaints that the test provokes.
    """
    started = []

    def start(*, tolerate=(), options=None, **settings):
        env = {f"UCX_{name}": value for name, value in settings.items()}
        peer = stack.enter_context(LibucpPeer(install, env, **(options or {})))
        if install.release < (1, 13):  # it predates CONN_FIN, logs each one, and carries on
            tolerate = [*tolerate, "unknown CM event received 4"]
        started.append((peer, tolerate))
        return peer

    with contextlib.ExitStack() as stack:
        yield start
    for peer, tolerate in started:
        assert [line for line in peer.complaints() if not any(piece in line for piece in tolerate)] == []


@pytest.fixture
def start_worker(start_peer):
    """Starts pyucp workers on loopback tcp. They close before the libucp peers do, whose logs then show the effect."""

    def start(**settings):
        return stack.enter_context(pyucp.Context({"TLS": "tcp", "NET_DEVICES": "lo", **settings})).create_worker()

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def pair(start_worker, start_peer):
    """A worker and a peer with default settings, not yet connected."""
    return Pair(start_worker(), start_peer())


@pytest.fixture
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox
