"""The conformance suite for the contract in `pyucp/transports/base.py`.

rig        interfaces and channels that watch every call, in either direction
frames     checks of sending and receiving
lifecycle  checks of addresses, connecting, closing and failing
memory     checks of put and get
tags       checks of a device that matches tags
suite      runs them, bounded in time
"""

from pyucp.testing.conformance.rig import ConformanceError
from pyucp.testing.conformance.suite import check_transport

__all__ = ["ConformanceError", "check_transport"]
