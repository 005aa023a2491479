"""What the tests of active messages, streams and RMA against real libucp share."""

import pytest

from tests.interop.peers import LARGEST, TIMEOUT

every_route = pytest.mark.parametrize("route", ["address", "client", "server"])

SWEEP = [0, 1, 8, 8160, 8172, 8173, 8184, 8185, 20_000, 65_520, 65_537, 300_000, (2 << 20) + 1, LARGEST]
"""Sizes on both sides of each release's fragment limits and thresholds."""


def wired(pair, route, error_mode="none"):
    """pyucp's endpoint and libucp's, by worker addresses or with pyucp as the client or the server."""
    if route == "address":
        return pair.connect_ours(error_mode), pair.connect_theirs(error_mode)
    if route == "client":
        listener = pair.peer.listen()
        ours = pair.worker.connect(("127.0.0.1", listener.port), error_mode=error_mode, on_error=pair._record)
        return ours, pair.until(listener.take).accept(error_mode=error_mode)
    listener = pair.worker.listen()
    theirs = pair.peer.connect(("127.0.0.1", listener.port), error_mode=error_mode)
    return listener.accept(pair._record).wait(TIMEOUT), theirs
