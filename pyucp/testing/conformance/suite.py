"""This module runs the checks on every device of a transport, each with fresh interfaces and a bound on its time."""

import contextlib
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Final

from pyucp.base.errors import InvalidParam
from pyucp.config.reading import read_settings
from pyucp.config.settings import Settings
from pyucp.drivers.driver import Driver
from pyucp.drivers.selector_driver import SelectorDriver
from pyucp.testing.conformance import frames, lifecycle, memory, tags
from pyucp.testing.conformance.rig import ConformanceError, NotApplicable, Rig
from pyucp.transports.base import Transport
from pyucp.transports.registry import choose_devices

Check = Callable[[Rig], None]

CHECKS: Final[tuple[Check, ...]] = (
    *lifecycle.FIRST_CHECKS,
    *frames.CHECKS,
    *memory.CHECKS,
    *tags.CHECKS,
    *lifecycle.LAST_CHECKS,
)
# Only these checks apply to a device that can put or get but carries no frames.
_NEED_NO_FRAMES: Final = (lifecycle.description, lifecycle.addresses, lifecycle.connecting, *memory.CHECKS)


def _real_driver() -> Driver:
    # The driver has no siblings that its waits would also run, so a check can leave one side idle.
    return SelectorDriver([], spin_time=0.0)


def check_transport(
    factory: Callable[[Settings], Transport],
    config: Mapping[str, str] | None = None,
    *,
    timeout: float = 10.0,
    make_driver: Callable[[], Driver] = _real_driver,
) -> dict[str, str]:
    """Hold a transport to its contract, and raise `ConformanceError` at the first breach.

    `factory(settings)` makes it, so a `Transport` subclass will do. `config` is as for `Context`, but files and the
    environment are not read: a device that other hosts can reach is opened only if `config` names it. `timeout`
    bounds each wait. The result says, for each "device: check", either "passed" or why the check does not apply.
    """
    if not callable(factory):
        raise TypeError(f"pass a Transport subclass, or a function of the settings that makes one; got {factory!r}")
    if not 0 < timeout < math.inf:
        raise InvalidParam(f"timeout is a finite number of seconds above 0, not {timeout}")
    settings = read_settings(config, isolated=True)
    transport = factory(settings)
    if not isinstance(transport, Transport):
        raise TypeError(f"the factory gave {transport!r}, which is not a pyucp.transports.Transport")
    if not isinstance(getattr(transport, "name", None), str):
        raise ConformanceError(f"{type(transport).__name__}.name must be a str, by which UCX_TLS selects it")
    # Such a transport offers devices only when `UCX_TLS` names it, so it is named here.
    if transport.on_request and settings.is_default("tls"):
        return check_transport(
            factory, {**(config or {}), "TLS": transport.name}, timeout=timeout, make_driver=make_driver
        )
    report = {}
    for _, device in choose_devices(settings, [transport]):
        for check in CHECKS:
            report[f"{device}: {check.__name__}"] = _run_check(check, Rig(transport, device, make_driver, timeout))
    return report


def _run_check(check: Check, rig: Rig) -> str:
    """Run one check, and give its line of the report. A failure is raised with the device, the check and its rule."""
    heading = f"{rig.device} fails the check {check.__name__!r}"
    rule = f"The rule: {check.__doc__}"
    if rig.is_one_sided and check not in _NEED_NO_FRAMES:
        return "not applicable: it carries no frames"
    try:
        _run_with_watchdog(check, rig)
    except NotApplicable as reason:
        return f"not applicable: {reason}"
    except ConformanceError as error:
        raise ConformanceError(f"{heading}: {error}\n{rule}") from None
    except Exception as error:
        raise ConformanceError(f"{heading}: it raised {type(error).__name__}: {error}\n{rule}") from error
    return "passed"


def _run_with_watchdog(check: Check, rig: Rig) -> None:
    """Run a check in a thread of its own, and raise if a call to the transport blocks.

    Nothing else can bound a call that blocks. Python cannot stop the blocked thread, so it is left behind as a daemon.
    """
    raised: list[BaseException] = []

    def run() -> None:
        try:
            _run(check, rig)
        except BaseException as error:
            raised.append(error)

    thread = threading.Thread(target=run, name=f"check_transport {check.__name__}", daemon=True)
    thread.start()
    limit = 2 * rig.timeout + 1
    while thread.is_alive():
        if time.monotonic() - rig.last_wait > limit and (frame := sys._current_frames().get(thread.ident or 0)):
            where = "".join(traceback.format_stack(frame, limit=4)).rstrip()
            raise ConformanceError(f"a call has not returned in {limit:g} s, and none may block. It is at\n{where}")
        thread.join(0.1)
    if raised:
        raise raised[0]


def _run(check: Check, rig: Rig) -> None:
    """Run a check and close its rig. Closing may itself break a rule, so the violations are looked at last."""
    try:
        check(rig)
    except BaseException:
        # An error from `close` would hide the failure that came first.
        with contextlib.suppress(Exception):
            rig.close()
        raise
    rig.close()
    rig.raise_violations()
