"""Keepalive: how a worker finds out that a live peer has destroyed its end of a link (`ucp_worker.c`).

    EP_CHECK(our id, the peer's id) -->        <-- EP_REMOVED, only if the peer has no link with that id

libucp destroys an endpoint without telling its peer, and on some transports the channel gives no sign of that either.
A device of such a transport says so by `needs_keepalive`. This module sends the checks, and `dispatch.py` answers them.
"""

import math
from collections.abc import Callable

from pyucp.config.settings import Settings
from pyucp.proto.link import Link
from pyucp.transports.base import Device
from pyucp.wireup.wire import ErrorMode


def needs_keepalive(device: Device, error_mode: ErrorMode, settings: Settings) -> bool:
    """Say whether a link whose `am` lane is on `device` should check on its peer. In error mode none it never does.

    A timer that repeats for ever would keep a simulation from falling idle, so simulated devices do not ask for one.
    """
    return device.needs_keepalive and error_mode is not ErrorMode.NONE and settings.keepalive_interval < math.inf


class Keepalive:
    """The timer that calls `send_check` for one link, once in each `UCX_KEEPALIVE_INTERVAL`, until it is stopped."""

    def __init__(self, link: Link, send_check: Callable[[], object]) -> None:
        self._link = link
        self._send_check = send_check
        self._set_timer()

    def stop(self) -> None:
        self._timer.cancel()

    def _set_timer(self) -> None:
        engine = self._link.engine
        self._timer = engine.driver.call_at(engine.driver.now() + engine.settings.keepalive_interval, self._on_timer)

    def _on_timer(self) -> None:
        self._set_timer()
        if not self._link.control:  # Checks must not pile up in the queue for a peer that does not read.
            self._send_check()
