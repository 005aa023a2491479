import contextlib

import pytest

from pyucp.testing import Simulation
from tests.am.routes import join, needs_posix
from tests.field.simulated import NETWORKS
from tests.support import CONFIG

SHARED = [pytest.param(route, marks=needs_posix) for route in ("posix", "posix,cma")]


@pytest.fixture(params=["tcp", *SHARED])
def tls(request):
    """Each value of `UCX_TLS` by which two processes can meet."""
    return request.param


@pytest.fixture(params=["self", "tcp", "listener", *SHARED, *NETWORKS])
def ends(request, make_context):
    """Two connected ends, by each real transport and on each simulated network."""
    route = request.param
    with contextlib.ExitStack() as stack:
        if route in NETWORKS:
            host = stack.enter_context(Simulation(3, CONFIG, devices=NETWORKS[route]))
        else:
            host = make_context(**CONFIG, TLS="tcp" if route == "listener" else route)
        a = host.create_worker(name="a")
        yield join(host, a, a if route == "self" else host.create_worker(name="b"), route)
