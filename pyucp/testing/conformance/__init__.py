"""This package checks a transport against the contract in `pyucp/transports/base.py`.

The protocols assume much of a transport: that frames arrive whole and in order, that a buffer is not read after its
completion, that nothing is called up from inside a call down. A transport that breaks one of these rules fails rarely,
and far from the cause. So `check_transport` tries the transport alone, with no worker above it.

A *rig* takes the place of the layers above. It opens interfaces and channels, and watches every call in either
direction for breaches of the rules that always hold. A *check* is a function that takes a rig and tries one further
rule. Its docstring states that rule, and a failure quotes the docstring. A check of something that the device does not
claim to do raises `NotApplicable`. Every check runs on every device, with a fresh rig and a bound on its time.

Read the modules in this order:

    rig         interfaces and channels that watch every call
    frames      checks of sending and receiving
    lifecycle   checks of addresses, connecting, closing and failing
    memory      checks of put, get and mapping
    tags        checks of a device that matches tags
    suite       `check_transport`, which runs them all
"""

from pyucp.testing.conformance.rig import ConformanceError
from pyucp.testing.conformance.suite import check_transport

__all__ = ["ConformanceError", "check_transport"]
