"""What the tests against real libucp share."""

import os
import socket

import pytest

from pyucp.testing.libucp import find_installs

VERSIONS_IN_CI = ("1.13.1", "1.22.0")


def install_params():
    """A parameter for each install, and for each missing one a parameter that is the complaint."""
    installs = find_installs()
    params = [pytest.param(install, id=install.version) for install in installs]
    if os.environ.get("CI"):
        missing = [version for version in VERSIONS_IN_CI if all(install.version != version for install in installs)]
        params += [pytest.param(f"CI needs libucp {version} in UCX_PREFIX", id=version) for version in missing]
    return params or [pytest.param("libucp is not installed, and UCX_PREFIX is not set", id="none")]


def require_ipv6(install):
    if install.release < (1, 22):
        pytest.skip(f"libucp {install.version} does not offer ::1 as a device")
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
